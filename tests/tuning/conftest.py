import pytest
import yaml

from tests.support import sweeps
from tests.support.apis import write_json


@pytest.fixture
def write_sweep(tmp_path, monkeypatch):
    """Twenty queries to tune on, ten others to test on, and `sweeps.Guesser`. The keywords replace sections."""
    monkeypatch.chdir(tmp_path)
    for name, numbers in (("tune", range(20)), ("test", range(20, 30))):
        write_json(tmp_path / f"{name}.json", [{"query": str(number), "expected": "right"} for number in numbers])

    def write(infer=(), **sections):
        model = {"backbone_model": f"{sweeps.__file__}:Guesser", "tools": sweeps.__file__, "temperature": 0.4}
        splits = {"tune_on": {"input_query_file": "tune.json"}, "test_on": {"input_query_file": "test.json"}}
        sweep = {"infer": model | dict(infer), **splits, "space": {"temperature": [0.9]}} | sections
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep, sort_keys=False))
        return tmp_path / "sweep.yaml"

    return write


@pytest.fixture
def write_rl_sweep(write_sweep, tmp_path):
    """A tiny model, and six queries to train on, of which two are tuned or tested on."""
    from tests.support.training import save_model

    write_json(tmp_path / "train.json", [{"query": str(n), "expected": "right"} for n in (0, 20, 40, 41, 42, 43)])
    model = {"model_path": save_model(tmp_path / "model"), "tools": sweeps.__file__, "temperature": 0}
    brief = {"max_query_count": 1, "max_new_tokens": 4, "grammar": False}

    def write(infer=(), rl=(), **sections):
        own = {"input_query_file": "train.json", "lora": True, "max_steps": 1, "rollouts": 2, "eval_cases": 0}
        splits = {f"{name}_on": {"input_query_file": f"{name}.json", "limit": 1} for name in ("tune", "test")}
        sweep = {"infer": model | brief | dict(infer), "rl": own | dict(rl), **splits, "space": {"rl.lora_r": [2]}}
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep | sections, sort_keys=False))
        return tmp_path / "sweep.yaml"

    return write
