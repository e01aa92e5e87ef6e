"""Whole sweeps on one embedded Ray of this machine's few cores."""

import csv
import json
import os
from collections import Counter
from unittest.mock import patch

import pytest
import yaml

import engine
from engine.cluster.session import ray_session
from engine.reinforcement.settings import RlSettings
from tests.support.training import save_model, write_paths

KEY = "key-that-must-not-be-stored"


@pytest.fixture(scope="module", autouse=True)
def log(tmp_path_factory):
    """Where the scripted model notes each load and each request."""
    path = tmp_path_factory.mktemp("log") / "log"
    with patch.dict(os.environ, SWEEP_LOG=str(path)), ray_session("local"):
        yield path


def test_a_search_sweep_stops_weak_trials_and_resumes_after_an_outage(cli, write_sweep, tmp_path, log):
    space = {"temperature": [0.9, 0.0, 0.3], "max_new_tokens": [20]}
    judge = {"evaluator": f"{tmp_path}/judge.py:first"}
    (tmp_path / "judge.py").write_text("def first(question):\n    return question.choices[0]\n")
    sweep = write_sweep({"openai_key": KEY}, space=space, asha={"first": 10}, parallel=1, evaluate=judge)
    log.with_name("outage").touch()
    code, out, err = cli("tune", sweep, "--output_dir", "out", "--json")
    statuses = [trial["status"] for trial in json.loads(out)["trials"]]
    assert (code, statuses) == (1, ["finished", "finished", "stopped", "failed"]), err
    assert "the model is down" in err and log.read_text().count("loaded") == 1
    assert "\nChart: " in err and "View detailed results" not in err

    log.with_name("outage").unlink()
    tuned = engine.tune(sweep, output_dir="out")
    assert tuned.ok and tuned.best.point == {"temperature": 0.9, "max_new_tokens": 20}
    assert [trial.measures[-1].queries for trial in tuned.trials] == [20, 20, 10, 10]
    assert (tuned.best.measures[-1].win_rate, tuned.best.measures[-1].tokens) == (75, 30)
    test = tuned.summary["test"]
    assert (test["defaults"]["pass_rate"]["value"], test["best"]["pass_rate"]["value"]) == (50, 100)
    requests = Counter(line for line in log.read_text().splitlines() if line != "loaded")
    assert set(requests.values()) == {1} and len(requests) == 80

    out = tmp_path / "out"
    rows = list(csv.DictReader((out / "trials.csv").open(encoding="utf-8-sig")))
    assert [row["temperature"] for row in rows] == ["", "0.9", "0.0", "0.3"]
    assert len(list(out.glob("tensorboard/*/events.out.tfevents.*"))) == 4
    assert "Pass rate against tokens" in (out / "tune/report.html").read_text()
    assert not any(KEY.encode() in path.read_bytes() for path in out.rglob("*") if path.is_file())
    run = engine.infer(config=out / "infer.yaml", input_query_file="test.json", output_answer_file="again", local=True)
    assert run.summary["solved"] == 10


def test_a_training_sweep_serves_each_trials_own_adapter(write_sweep, tmp_path):
    train = {
        "model_name_or_path": save_model(tmp_path / "model"),
        "data_path": write_paths(tmp_path / "rows.jsonl"),
        "lora": True,
        "max_steps": 1,
    }
    infer = {"task": "relational", "task_cases": 1, "max_query_count": 1, "max_new_tokens": 4, "grammar": False}
    sweep = {"infer": infer, "train": {key: str(value) for key, value in train.items()}, "space": {"train.lora_r": [2]}}
    (tmp_path / "lora.yaml").write_text(yaml.safe_dump(sweep))
    tuned = engine.tune("lora.yaml", output_dir="out")
    assert [trial.status for trial in tuned.trials] == ["finished"] * 2, tuned.trials
    folders = [tmp_path / f"out/trials/{number}" for number in (0, 1)]
    assert [json.loads((each / "model/adapter_config.json").read_text())["r"] for each in folders] == [8, 2]
    assert len({json.loads((each / "tune/manifest.json").read_text())["settings"]["model"] for each in folders}) == 2
    best = folders[tuned.best.number] / "model"
    assert yaml.safe_load((tmp_path / "out/infer.yaml").read_text())["model_path"] == str(best)
    assert engine.train(config="out/train.yaml", output_dir=best).summary["steps"] == 1

    sweep["train"]["num_workers"] = 4096
    (tmp_path / "lora.yaml").write_text(yaml.safe_dump(sweep))
    with pytest.raises(engine.InputError, match="training needs 4096 x 1 CPU, and there is room for"):
        engine.tune("lora.yaml", output_dir="too-large")


def test_an_rl_sweep_trains_each_trial_apart_from_its_splits_and_resumes(write_rl_sweep, tmp_path):
    tuned = engine.tune(sweep := write_rl_sweep(), output_dir="out")
    assert [trial.status for trial in tuned.trials] == ["finished"] * 2, tuned.trials
    models = [tmp_path / f"out/trials/{number}/model" for number in (0, 1)]
    assert [json.loads((each / "adapter_config.json").read_text())["r"] for each in models] == [16, 2]
    for model in models:
        trees = model.glob("samples/step-1/trajectories/*.json")
        assert {json.loads(tree.read_text())["query"] for tree in trees} == {"40", "41", "42", "43"}
    best = models[tuned.best.number]
    assert yaml.safe_load((tmp_path / "out/infer.yaml").read_text())["model_path"] == str(best)
    assert RlSettings.load({}, "out/rl.yaml").max_steps == 1
    with patch("engine.cluster.reinforcement.rl_group", side_effect=AssertionError):
        assert engine.tune(sweep, output_dir="out").trials == tuned.trials
