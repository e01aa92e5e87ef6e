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
