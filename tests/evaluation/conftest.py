import json

import pytest


@pytest.fixture(autouse=True)
def no_judge_in_the_environment(monkeypatch):
    monkeypatch.delenv("EVAL_MODEL", raising=False)


@pytest.fixture
def judged(tmp_path):
    """`judged(server, *runs, **settings)` evaluates in this process, into `tmp_path/out`."""
    from engine.api import evaluate

    def run(server, *runs, **settings):
        judge = {"judge_model": "judge", "base_url": server.url, "max_retries": 0} if server else {}
        return evaluate(runs, **{"output": tmp_path / "out", "local": True} | judge | settings)

    return run


@pytest.fixture
def score(cli):
    def run(path, *flags):
        code, out, err = cli("evaluate", "score", path, "--json", *flags)
        assert code == 0, err
        return json.loads(out)

    return run
