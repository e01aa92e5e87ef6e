"""Each request to the store fails in turn, or is interrupted. A job ends in an error or whole, and a rerun ends it."""

import _thread
import json
from itertools import count

import pytest

import engine
from engine.core import job_folder as claims
from engine.core.errors import InputError, ToolgroveError
from tests.support import scripted
from tests.support.store import BUCKET
from tests.support.training import save_model, write_paths

QUERIES = [json.dumps({"name": "pay", "to": "ann"}), json.dumps({"name": "tide", "port": "Oban"})]


@pytest.fixture(autouse=True)
def no_renewals(monkeypatch):
    """The requests of a job then come in the same number each time."""
    monkeypatch.setattr(claims, "RENEW_SECONDS", 3600)


def with_each_fault(s3, job, check, kinds=("refused", "interrupted")):
    """`job` returns whether it ended well. An interrupted request has arrived, and the job does not hear of it."""
    assert job()
    check(spoilt=False)
    requests, start = len(s3.requests), {}
    for kind, chosen in ((kind, number) for kind in kinds for number in range(requests)):
        s3.objects, numbers = dict(start), count()

        def fault(*request, kind=kind, chosen=chosen, numbers=numbers):
            if next(numbers) == chosen:
                return 403 if kind == "refused" else _thread.interrupt_main()
            return None

        s3.fault = fault
        try:
            ended = job()
        except (ToolgroveError, KeyboardInterrupt):
            ended = False
        s3.fault = lambda *request: None
        assert ended or job(), (kind, chosen)
        check(spoilt=True)
        assert not s3.uploads
    return requests


def test_a_run_and_its_recording(s3, tmp_path):
    paid, settings = [], {"backbone_model": scripted.Obedient, "local": True, "disable_tqdm": True}

    def pay(to: str) -> str:
        paid.append(to)
        return "paid"

    def infer(folder, **more):
        return engine.infer(QUERIES, tools=[pay, scripted.tide], output_answer_file=folder, **settings, **more)

    def check(spoilt):
        stored = s3.under("run")
        first, second = (json.loads(stored[f"records/{number}.json"]) for number in range(2))
        assert all(json.loads(data) for name, data in s3.objects.items() if name.endswith(".json"))
        assert {"0_CoT@1.json", "1_CoT@1.json", "summary.parquet"} <= stored.keys() and "Oban" in second["final_answer"]
        assert paid == ["ann"] or (spoilt and not paid and first["in_doubt"])
        replayed = infer(tmp_path, replay=f"{BUCKET}/recording", overwrite=True).records
        assert replayed[1].final_answer == second["final_answer"] and (replayed[0].whole or first["in_doubt"])
        paid.clear()
        s3.requests[:] = s3.requests[:made] if not spoilt else []

    def job():
        nonlocal made
        ok = infer(f"{BUCKET}/run", record=f"{BUCKET}/recording", num_thread=1).ok
        made = len(s3.requests)
        return ok

    made = 0
    assert with_each_fault(s3, job, check) > 20


@pytest.fixture
def training(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "num_hidden_layers": 1}
    return {
        "model_name_or_path": save_model(tmp_path / "model", **sizes),
        "data_path": write_paths(tmp_path / "rows.jsonl", trees=2),
        "output_dir": f"{BUCKET}/model",
        "max_steps": 3,
        "save_strategy": "steps",
        "save_steps": 1,
        "save_total_limit": 1,
        "eval_fraction": 0,
        "local": True,
        "device": "cpu",
        "report_to": "none",
        "disable_tqdm": True,
    }


def exported(s3):
    return {
        name: data
        for name, data in s3.under("model").items()
        if "/" not in name and name not in ("training.json", ".writer")
    }


def test_a_training(s3, training):
    whole = {}

    def check(spoilt):
        whole.update({} if spoilt else exported(s3))
        assert exported(s3) == whole and "model.safetensors" in whole
        assert json.loads(s3.objects["model/training.json"])["result"]

    assert with_each_fault(s3, lambda: engine.train(**training | {"max_steps": 2}), check) > 20


def test_a_refused_checkpoint_is_an_error_and_the_last_one_stays(s3, training):
    s3.fault = lambda method, key, query: 403 if method == "PUT" and "/step-2/" in key else None
    with pytest.raises(ToolgroveError, match="403"):
        engine.train(**training)
    assert json.loads(s3.objects["model/training.json"])["checkpoints"] == ["step-1"] and s3.under(
        "model/checkpoints/step-1"
    )


def test_a_model_stays_until_the_next_is_stored_and_is_never_its_own_output(s3, training):
    engine.train(**training)
    first = exported(s3)
    with pytest.raises(InputError, match="folder of the model that is trained"):
        engine.train(**training | {"model_name_or_path": f"{BUCKET}/model/", "overwrite_output_dir": True})
    s3.fault = lambda method, key, query: 403 if method == "PUT" and key.endswith(".safetensors") else None
    again = training | {"overwrite_output_dir": True, "lora": True}
    with pytest.raises(ToolgroveError, match="403"):
        engine.train(**again)
    assert exported(s3)["model.safetensors"] == first["model.safetensors"]
    s3.fault = lambda *request: None
    engine.train(**again)
    assert "adapter_model.safetensors" in exported(s3) and "model.safetensors" not in exported(s3)
