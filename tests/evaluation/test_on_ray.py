import os

import pytest

from engine.cluster.session import ray_session
from engine.evaluation.results import Tally
from tests.evaluation import scripted
from tests.evaluation.scripted import echo, save_run


@pytest.fixture(scope="module", autouse=True)
def ray():
    with ray_session("local"):
        yield


def test_actors_give_the_same_results_as_one_process(judged, serve, tmp_path):
    runs = [save_run(tmp_path / name, [f"Solved {name * n}" for n in range(12)]) for name in ("a", "bb")]
    here, there = (
        judged(serve(echo), *runs, local=local, num_actors=2, output=tmp_path / str(local)) for local in (True, False)
    )
    assert here == there and there.judging.asked == 23 + 22


def test_a_dead_actor_loses_no_verdict(judged, tmp_path):
    run = save_run(tmp_path / "m", ["Solved", f"Unsolved {tmp_path}/marker", "Solved"])
    results = judged(None, run, evaluator=f"{scripted.__file__}:dies_once", local=False)
    assert results.rows[0].overall.tally == Tally(solved=2, unsolved=1) and (tmp_path / "marker").exists()
    assert f"process {os.getpid()}" not in {query.reason for query in results.queries}


def test_a_deployed_model_can_give_only_a_verdict(judged, tmp_path):
    from tests.support.tiny import save_tiny

    runs = [save_run(tmp_path / name, [f"{name} {n}" for n in range(4)]) for name in "ab"]
    results = judged(None, *runs, judge_path=save_tiny(tmp_path / "random"), fac=True, local=False)
    assert results.ok and results.judging.asked >= 16 and results.judging.completion_tokens > 0
