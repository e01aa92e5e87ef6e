"""Suites whose state is on a service, and scorers."""

import asyncio
import json
import runpy
import sys
import threading

import pytest

import engine
from engine import Case, Suite, Tool, action
from engine.core.errors import Outage
from engine.data.preprocess import preprocess
from tests.support import harbour, talking
from tests.support.processes import ROOT
from tests.support.scripted import Script
from tests.support.talking import Basket, calls, says

ROOMS = ROOT / "examples/rooms"
SCORER = """
class Short:
    def score(self, case, trajectory, state):
        if trajectory.final_answer == "crash":
            raise ValueError("no")
        return 1 if len(state) <= case.setup["most"] else (0.25, f"{case.answer} in {state}")
"""


@pytest.fixture
def rooms(tmp_path, monkeypatch):
    """A copy of the suite's file, since a file is run once in a process and reads the URL then."""
    with harbour.serving(runpy.run_path(str(ROOMS / "service.py"))["build"](tmp_path / "rooms.db")) as url:
        (tmp_path / "suite.py").write_text((ROOMS / "suite.py").read_text().replace("http://127.0.0.1:8321", url))
        monkeypatch.delenv("ROOMS_URL", raising=False)
        yield {"task": f"{tmp_path}/suite.py:ROOMS", "protocol": "own", "output_answer_file": tmp_path / "run"}


@pytest.mark.parametrize(("agent", "solved"), [("Clerk", 30), ("Guesser", 24), ("Idler", 0)])
def test_the_rooms_example_tells_a_perfect_agent_from_others(rooms, agent, solved):
    run = engine.infer(backbone_model=f"{talking.__file__}:{agent}", local=True, num_thread=16, **rooms)
    assert (run.summary["answered"], run.summary["solved"]) == (30, solved)


class Worker:
    """Writes its query, and lets other searches run before it answers."""

    async def complete(self, request):
        await asyncio.sleep(0.02)
        return calls("write", text=request.messages[0].content) if len(request.messages) == 1 else says("Done.")


def cases(dice, split):
    return [Case(f"note {number}", state=[f"note {number}"], setup={"on": number % 2}) for number in range(6)]


def infer(tmp_path, suite, model=Worker, **given):
    place = tmp_path / "run"
    return engine.infer(task=suite, backbone_model=model, protocol="own", output_answer_file=place, local=True, **given)


def test_an_environment_that_resets_its_service_is_not_made_again_for_the_score(tmp_path):
    service = []

    class Notes(Tool):
        def __init__(self):
            service.clear()

        @action
        def write(self, text: str) -> None:
            service.append(text)

        def read_state(self):
            return list(service)

    suite = Suite(draw=cases, environment=lambda case: Notes())
    assert infer(tmp_path, suite).summary["solved"] == 6

    def factory(tools):
        async def agent(question):
            tools.use(tools.find_action("write"), text=question)
            await asyncio.sleep(0.01)

        return agent

    assert engine.score_agent(suite, factory, in_flight=6).summary["solved"] == 1


def live(log, **more):
    def write(text: str) -> None:
        log.append(("write", text))

    def hook(name):
        return lambda case: log.append((name, case.question)) or [case.question]

    hooks = {name: hook(name) for name in ("set_up", "read_state", "tear_down")}
    return Suite(draw=cases, environment=lambda case: [write], **hooks | more)


def test_cases_overlap_only_on_different_services_and_the_state_is_read_once(tmp_path):
    assert infer(tmp_path, live(log := [], service=lambda case: case.setup["on"])).summary["solved"] == 6
    steps = ("set_up", "write", "read_state", "tear_down")
    for numbers in ("024", "135"):
        assert [each for each in log if each[1][-1] in numbers] == [(s, f"note {n}") for n in numbers for s in steps]
    assert [name for name, _ in log[:2]] == ["set_up", "set_up"]


def test_a_case_that_failed_is_torn_down_and_later_starts_afresh(tmp_path):
    suite, write = live(log := []), calls("write", text="note 0")
    assert infer(tmp_path, suite, lambda: Script(write, Outage("down")), limit=1).summary["failed"] == 1
    assert [name for name, _ in log] == ["set_up", "write", "tear_down"]
    run = infer(tmp_path, suite, lambda: Script(write, says("Done.")), limit=1, unchanged=["model"])
    assert run.records[0].solved and [name for name, _ in log[3:]] == ["set_up", "write", "read_state", "tear_down"]


@pytest.mark.parametrize("hook", ["set_up", "read_state", "tear_down"])
def test_a_hook_that_fails_is_an_outage_and_no_wrong_answer(tmp_path, hook):
    (record,) = infer(tmp_path, live([], **{hook: lambda case: 1 / 0}), limit=1).records
    assert (record.status, record.stop, record.solved) == ("failed", "outage", None)
    assert record.error == f"the suite's {hook} failed: ZeroDivisionError: division by zero"


def test_an_mcp_server_is_an_environment(tmp_path):
    command = f"{sys.executable} {harbour.__file__}"
    suite = Suite(draw=lambda dice, split: [Case("Tide?", "Brest")], mcp=command)
    model = Script(calls("tide", port="Brest"), says("Brest."))
    assert infer(tmp_path, suite, lambda: model).records[0].solved and "Brest" in model.requests[1].messages[-1].content


def test_one_scorer_gives_the_same_marks_in_a_run_and_on_a_stored_one(tmp_path):
    (tmp_path / "scorer.py").write_text(SCORER)
    scorer = f"{tmp_path}/scorer.py:Short"
    drawn = [Case(f"Add {most}.", "figs", state=["figs"], setup={"most": most}) for most in (0, 1, 2)]
    suite = Suite(draw=lambda dice, split: drawn, environment=lambda case: Basket())

    def model():
        return Script(calls("add", item="figs"), says("figs"), calls("add", item="x"), says("x"), says("crash"))

    assert [each.solved for each in infer(tmp_path, suite, model, num_thread=1).records] == [True, False, False]
    stored = (tmp_path / "run/trajectories/test-0-0.json").read_bytes()
    again = engine.evaluate(tmp_path / "run", scorer=scorer, output=tmp_path / "scores", local=True).queries
    marks = [("unsolved", "figs in ['figs']"), ("solved", None), ("failed", "the scorer failed: ValueError: no")]
    assert [(each.outcome, each.reason) for each in again] == marks
    assert (tmp_path / "run/trajectories/test-0-0.json").read_bytes() == stored
    summary = preprocess(tool_data_dir=tmp_path / "run", output_file=tmp_path / "rows.jsonl", scorer=scorer)
    assert summary.dropped_trees == {"the answer did not pass": 1, "the scorer failed": 1}
    assert json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[-1])["reply"] == "x"
    first, second, third = infer(tmp_path, suite, model, num_thread=1, scorer=scorer, overwrite=True).records
    assert (first.score.value, first.score.reason, second.solved, third.status) == (0.25, marks[0][1], True, "failed")


def test_a_scorer_gets_the_state_of_an_in_memory_environment_that_nothing_expects(tmp_path):
    (tmp_path / "scorer.py").write_text(SCORER)
    suite = Suite(draw=lambda dice, split: [Case("Add.", setup={"most": 0})], environment=lambda case: Basket())
    infer(tmp_path, suite, lambda: Script(calls("add", item="a"), says("Done.")))
    results = engine.evaluate(tmp_path / "run", scorer=f"{tmp_path}/scorer.py:Short", output=tmp_path / "e", local=True)
    assert results.queries[0].reason == "None in ['a']"


def test_a_resumed_case_makes_the_suites_calls_again_and_no_other(tmp_path):
    suite, mailed = live(log := []), []

    def mail() -> None:
        mailed.append(1)

    def resumed(*replies):
        return infer(tmp_path, suite, lambda: Script(*replies), tools=[mail], limit=1)

    assert not resumed(calls("write", text="note 0"), calls("mail"), Outage("down")).ok
    assert resumed(says("Done.")).records[0].solved and mailed == [1]
    assert [name for name, _ in log[3:]] == ["set_up", "write", "read_state", "tear_down"]


def test_no_case_runs_beside_a_set_up_that_ran_out_of_time(tmp_path):
    release = threading.Event()
    run = infer(tmp_path, live(log := [], set_up=lambda case: release.wait()), tool_timeout=0.2)
    release.set()
    assert (run.summary["failed"], log) == (6, [("tear_down", "note 0")])
