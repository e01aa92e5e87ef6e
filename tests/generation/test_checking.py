"""Queries for the user's own tools, and `--check`."""

import json
import re
import runpy
from collections import defaultdict
from http import HTTPStatus

import pytest

import engine
from engine import Case, Suite, action, observation
from engine.api import generate
from engine.core.errors import InputError, Outage
from engine.data.preprocess import preprocess
from engine.inference import sources
from engine.inference.reading import StoredRun
from engine.tasks.suite import BUILT_IN, load_suite
from tests.support import harbour
from tests.support.authors import Author, offered, submitted, tool_directory
from tests.support.listed import write_json
from tests.support.processes import ROOT
from tests.support.scripted import Script, answer, call, depth, reply, tide
from tests.support.specs import spec_of

ROOMS = ROOT / "examples/rooms"


@pytest.fixture
def run(tmp_path):
    return lambda model, **settings: generate(
        **{"backbone_model": lambda: model, "output": tmp_path / "out", "local": True, "hold_out": 0} | settings
    )


@pytest.fixture
def read(tmp_path):
    return lambda split="train": json.loads((tmp_path / f"out/{split}.json").read_text())


@pytest.fixture
def service(tmp_path):
    with harbour.serving(runpy.run_path(str(ROOMS / "service.py"))["build"](tmp_path / "rooms.db")) as url:
        (tmp_path / "suite.py").write_text((ROOMS / "suite.py").read_text().replace("http://127.0.0.1:8321", url))
        yield f"{url}/openapi.json"


class Booker:
    """Writes three queries for each sample. It books rightly, guesses the day, or idles."""

    def __init__(self):
        self.searches, self.down = 0, False

    async def complete(self, request):
        if request.tools[0].name == "submit":
            data = request.messages[-1].content.split("from this data: ")[1].split("\n")[0]
            room, number = json.loads(data)["rooms"][3][0], request.session
            texts = (f"{room} {number} for Ops, Monday", f"{room} any day ({number}), Ops", f"Do as you like {number}")
            return submitted(*({"apis": ["book_room"], "query": text} for text in texts))
        query, first = request.messages[1].content, len(request.messages) == 2
        self.searches += first
        if self.down:
            raise Outage("the model is down")
        if first and "like" not in query:
            return reply(call("list_bookings"), call("book_room", room=query.split()[0], day="Monday", person="Ops"))
        return answer()


def test_every_source_is_sampled_and_infer_runs_the_queries(run, read, service, tmp_path):
    given = {"tools": [tide, depth], "openapi": service}
    result = run(Author(), **given, tool_root_dir=tool_directory(tmp_path / "t", 2, 2), num_samples=8, max_apis=4)
    queries = read()
    assert {name for query in queries for name in query.get("tools", ())} >= {"tide", "depth", "book_room"}
    assert any("tools" in query and "api_list" in query for query in queries)
    script = Script(*[answer()] * len(queries))
    flags = {"backbone_model": lambda: script, "service_url": service, "local": True, "concurrency": 1}
    engine.infer(input_query_file=tmp_path / "out/train.json", output=tmp_path / "run", **given, **flags)
    shown = [len(request.tools) - 1 for request in script.requests]
    assert shown == [len(query.get("tools", ())) + len(query.get("api_list", ())) for query in queries] and result.ok


def test_one_service_is_never_held_out_and_a_plain_name_may_stand_in_a_query(run, read):
    class Sailor:
        async def complete(self, request):
            return submitted({"apis": offered(request)[:1], "query": f"{request.session}: tide, depth {request.seed}?"})

    result = run(Sailor(), tools=[tide, depth], num_samples=3, hold_out=0.1)
    assert (result.queries, result.warnings, result.held_out_tools) == ({"G1_instruction": 1, "train": 3}, [], [])
    assert read()[0]["tools"] == ["tide", "depth"]


def test_a_check_keeps_what_was_solved_as_tasks_that_can_be_scored_and_learned(run, read, service, tmp_path):
    task, model = f"{tmp_path}/suite.py:ROOMS", Booker()
    result = run(model, task=task, check=True, num_samples=2, hold_out=0.1)
    assert result.ok and result.queries == {"G1_instruction": 1, "train": 2}
    assert result.dropped_queries == {"it was not solved": 6}
    details = {json.loads(line)["detail"] for line in (tmp_path / "out/dropped.jsonl").read_text().splitlines()}
    assert details == {"No call of book_room succeeded.", "The day of book_room is a guess."}
    first, second = read()
    booking = {"room": first["setup"]["rooms"][3][0], "day": "Monday", "person": "Ops"}
    assert first["expected_calls"] == [{"name": "book_room", "arguments": booking}]

    rows = preprocess(runs=tmp_path / "out/checked/train", dry_run=True)
    assert (rows.trees, sum(rows.dropped_trees.values())) == (6, 4)
    second["expected_calls"][0]["arguments"]["day"] = "Friday"
    again = engine.infer([first, second], task=task, backbone_model=Booker, local=True, output=tmp_path / "run")
    assert [record.solved for record in again.records] == [True, False]


def test_a_check_resumes_takes_more_samples_and_forgets_other_queries(run, service, tmp_path):
    settings, model = {"task": f"{tmp_path}/suite.py:ROOMS", "check": True}, Booker()
    model.down = True
    result = run(model, num_samples=1, **settings)
    assert not result.ok and result.failed == {"the model is down": 3} and not (tmp_path / "out/train.json").exists()
    model.down = False
    assert run(model, num_samples=1, **settings).queries == {"train": 1} and model.searches == 6
    assert run(model, num_samples=2, **settings).queries == {"train": 2} and model.searches == 9
    assert run(model, num_samples=1, **settings).queries == {"train": 1}
    assert len(list(tmp_path.glob("out/checked/train/trajectories/*"))) == 3


def test_a_check_lists_the_tools_once_and_reads_each_tree_once(run, read, service, tmp_path, monkeypatch):
    seen, listing, reading = [], sources._list, StoredRun.trajectory
    monkeypatch.setattr(sources, "_list", lambda kind, *rest: seen.append(kind) or listing(kind, *rest))
    monkeypatch.setattr(StoredRun, "trajectory", lambda stored, key: seen.append(key) or reading(stored, key))
    settings = {"task": f"{tmp_path}/suite.py:ROOMS", "check": True, "num_samples": 1, "hold_out": 0.1}
    assert run(Booker(), **settings).ok and len(seen) == len(set(seen)) == 3
    first = read()
    seen.clear()
    assert run(Booker(), **settings).ok and len(seen) == len(set(seen)) == 7 and read() == first


def test_a_check_never_writes_to_a_service_that_nothing_resets(run, service, tmp_path, monkeypatch):
    monkeypatch.delattr(sources, "build_sources")
    with pytest.raises(InputError, match="--check would call book_room, which cannot be undone"):
        run(Author(), openapi=service, check=True)
    assert not (tmp_path / "out").exists()


def test_a_collection_may_name_a_service_by_its_title(run, read, tmp_path):
    spec = write_json(tmp_path / "spec.json", spec_of({}))
    collections = write_json(tmp_path / "c.json", {"Port": ["Yard", "tools"]})
    assert run(Author(), tools=[tide], openapi=spec, groups="G3", collections=collections, num_samples=1).ok
    assert read()[0]["tools"] == ["tide", "x"]


@pytest.mark.parametrize("result", ["Ports:\nOban", {"ports": "Mull\tOban"}])
def test_a_value_at_the_start_of_a_line_is_no_guess_and_an_empty_setup_is_kept(run, read, result):
    class Ports:
        @observation
        def ports(self, near: str = ""):
            return result

    suite = Suite(draw=lambda dice, split: [Case("Own.")], environment=lambda case: Ports())
    query = submitted({"apis": ["ports"], "query": "Which harbours are near the last one?"})
    script = Script(query, reply(call("ports")), reply(call("ports", near="Oban")), answer())
    assert run(script, task=suite, check=True, num_samples=1).queries == {"train": 1}
    assert read()[0]["setup"] == {}


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("setup", "change"),
    [
        ({"rooms": [{7: "Oak"}]}, "setup['rooms'][0] has the key 7"),
        ({"at": (1, 2)}, "setup['at'] is of type tuple"),
        ({"days": {"Monday"}}, "setup['days'] is of type set"),
        ({"status": HTTPStatus.OK}, "setup['status'] is of type HTTPStatus"),
        (defaultdict(list), "setup is of type defaultdict"),
        (None, "setup is of type NoneType"),
        ({"loop": LOOP}, "it is nested more than 64 levels deep"),
    ],
)
def test_a_setup_that_a_query_file_would_change_is_refused(run, tmp_path, setup, change):
    suite = Suite(draw=lambda dice, split: [Case("Own.", setup=setup)], environment=lambda case: Till())
    with pytest.raises(InputError, match=f"case train-0-0: .*{re.escape(change)}"):
        run(Author(), task=suite)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_query_has_the_very_setup_that_a_built_in_suite_drew(run, read, name):
    assert run(Author(), task=name, num_samples=5).ok
    assert {repr(query["setup"]) for query in read()} == {repr(c.setup) for c in load_suite(name).cases(5, "train")}


def test_a_query_keeps_its_setup_though_the_tools_change_it_in_the_check(run, read):
    class Queue:
        def __init__(self, case):
            self.waiting = case.setup["waiting"]

        @action(irreversible=False)
        def admit(self) -> str:
            return self.waiting.pop()

    suite = Suite(draw=lambda dice, split: [Case("Own.", setup={"waiting": ["Ann"]})], environment=Queue)
    texts = "Let the next person come in.", "Who is first in line? Open the door."
    script = Script(submitted(*({"apis": ["admit"], "query": t} for t in texts)), *[reply(call("admit")), answer()] * 2)
    assert run(script, task=suite, check=True, num_samples=1, concurrency=1).ok
    assert [query["setup"] for query in read()] == [{"waiting": ["Ann"]}] * 2


def test_a_run_is_stored_under_the_method_that_its_suite_chooses(tmp_path):
    suite = Suite(
        draw=lambda dice, split: [Case("Own.")], environment=lambda case: Till(), defaults={"method": "CoT@2"}
    )
    done = engine.infer(task=suite, backbone_model=lambda: Script(answer()), local=True, output=tmp_path)
    assert done.answer("test-0-0") and (tmp_path / "test-0-0_CoT@2.json").exists()


class Till:
    @action(irreversible=False)
    def pay(self, who: str, amount: float = 1) -> str:
        return "paid"


ANN, BOB = call("pay", who=" ann", amount=2), call("pay", who="Bob")
TO_ANN = {"name": "pay", "arguments": {"who": "Ann", "amount": 2.0}}


@pytest.mark.parametrize(
    ("expected", "made", "reason"),
    [
        ([TO_ANN], [call("tide", port="Oban"), ANN], None),
        ([{"name": "pay", "arguments": {}}, TO_ANN], [ANN, BOB], None),
        ([{"name": "pay"}], [ANN, BOB], None),
        ([{"name": "pay"}] * 2, [ANN, BOB], None),
        ([{"name": "pay", "arguments": {"who": "Bob", "amount": 1}}], [BOB], None),
        (
            [{"name": "pay", "arguments": a} for a in ({"amount": 2}, {"who": "Ann"})],
            [ANN, call("pay", who="Ann")],
            None,
        ),
        ([{"name": "pay"}], [], "No call of pay succeeded."),
        ([TO_ANN], [BOB], 'No call of pay with {"who": "Ann", "amount": 2.0} succeeded.'),
        ([TO_ANN], [ANN, ANN], "It also called pay, which makes a change."),
        ([], [BOB], "It also called pay, which makes a change."),
        ([{"name": "tide"}], [call("tide", port="Atlantis")], "No call of tide succeeded."),
    ],
)
def test_expected_calls_must_succeed_and_be_the_only_changes(tmp_path, expected, made, reason):
    script = Script(*map(reply, made), answer())
    flags = {"tools": [tide, Till], "backbone_model": lambda: script, "local": True, "output": tmp_path}
    (record,) = engine.infer([{"query": "Pay.", "expected_calls": expected}], **flags).records
    assert (record.solved, record.score.reason) == (reason is None, reason)


def test_a_suites_scorer_leaves_other_queries_alone_and_each_query_is_part_of_the_run(tmp_path):
    class Strict:
        def score(self, case, trajectory, state):
            return 0

    suite = Suite(draw=lambda dice, split: [Case("Own.")], environment=lambda case: Till(), scorer=Strict())
    flags = {"task": suite, "backbone_model": lambda: Script(answer(), answer()), "local": True, "output": tmp_path}
    assert engine.infer(["One.", {"query": "Two.", "expected": "done"}], **flags).summary["solved"] == 1
    with pytest.raises(InputError, match="queries_and_api_docs was"):
        engine.infer(["One.", "Three."], **flags)
    with pytest.raises(InputError, match="query 0: expected_calls: no tool is named buy"):
        engine.infer([{"query": "One.", "expected_calls": [{"name": "buy"}]}], **flags)
