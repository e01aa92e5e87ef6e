"""BFCL on its real data. `benchmarks/bfcl_checks.py` compares far more verdicts with the official checker's."""

import base64
import gzip
import json
import random
import re
import zipfile
from functools import partial

import pytest

import engine
from benchmarks.bfcl_replies import Solver, reference, reference_turns
from engine.core.tools import Effect
from engine.tasks.bfcl.languages import read_value
from engine.tasks.bfcl.matching import mismatch
from engine.tasks.bfcl.scorers import multi_turn_fault, single_turn_fault
from engine.tasks.bfcl.suites import CATEGORIES, MULTI_TURN
from engine.tools.tool import all_actions
from tests.support.processes import ROOT
from tests.support.servers import chat_reply, error, tool_call

SIZES = (400, 100, 50, 200, 200, 200, 258, 1053, 16, 24, 240, 884, 16, 200, 200, 200, 200)
TEXT, WHOLE, REAL = ({"type": kind} for kind in ("string", "integer", "float"))


def test_every_case_of_every_category_loads(wheel):
    assert tuple(len(engine.bfcl_suite(wheel, name).cases()) for name in CATEGORIES) == SIZES


@pytest.mark.parametrize(
    "category", ["simple_python", "simple_javascript", "multiple", "parallel", "parallel_multiple"]
)
def test_the_reference_answers_are_right_and_one_call_less_is_wrong(wheel, category):
    for case in engine.bfcl_suite(wheel, category).cases():
        calls = reference(case, random.Random(case.id))
        assert single_turn_fault(case.setup, calls) is None and single_turn_fault(case.setup, calls[1:])


@pytest.mark.parametrize(
    ("schema", "accepted", "right", "wrong"),
    [
        (TEXT, ["New York, NY"], ["new_york ny", "NewYork-NY"], ["New York", 1]),
        (WHOLE, [1, ""], [1], [1.0, True, "1", None]),
        (REAL, [1.0], [1, 1.0], ["1", 10**400]),
        (WHOLE, ["my_count"], ["my_count"], ["My_Count", 1]),
        ({"type": "array", "items": REAL}, [[1.0, 2.0]], [[1.0, 2.0]], [[1, 2], [2.0, 1.0], [1.0]]),
        ({"type": "array", "items": REAL}, [[1.0], ""], [[1], []], [[2.0]]),
        (
            {"type": "dict"},
            [{"a": ["X y"], "b": [1, ""]}],
            [{"a": "xy"}, {"a": "XY", "b": 1}],
            [{}, {"a": "xy", "c": 1}],
        ),
        (
            {"type": "array", "items": {"type": "dict"}},
            [[{"a": [1]}, {"a": [2]}]],
            [[{"a": 1}, {"a": 2}]],
            [[{"a": 2}, {"a": 1}]],
        ),
    ],
)
def test_values_are_matched_by_the_leaderboards_rules(schema, accepted, right, wrong):
    function = {"name": "f", "parameters": {"properties": {"x": schema}, "required": []}}
    faults = [mismatch([("f", {"x": each})], [{"f": {"x": accepted}}], [function], "python") for each in right + wrong]
    assert [fault is None for fault in faults] == [True] * len(right) + [False] * len(wrong)


@pytest.mark.parametrize(
    ("text", "about", "value"),
    [
        ("5L", ("java", "long"), 5),
        ("5", ("java", "long"), "5"),
        ("new int[]{1, 2}", ("java", "Array", "integer"), [1, 2]),
        ('new ArrayList<>(Arrays.asList("a", "b"))', ("java", "ArrayList", "String"), ["a", "b"]),
        ('new HashMap<String, Object>() {{ put("a", 2.5f); }}', ("java", "HashMap"), {"a": 2.5}),
        ("'a'", ("javascript", "String"), "a"),
        ("[[1, 'a'], [true]]", ("javascript", "array"), [[1, "a"], [True]]),
        ("{a: [1, 2], 'b': \"x\"}", ("javascript", "dict"), {"a": [1, 2], "b": "x"}),
    ],
)
def test_java_and_javascript_values_are_read(text, about, value):
    assert read_value(text, *about) == value


def test_a_tool_that_is_marked_as_a_read_changes_nothing(wheel):
    """Private state counts too: the random generator, the current folder and a cache of prices."""

    def private(world):
        held = [(name, value) for made in world._objects.values() for name, value in vars(made).items()]
        return repr([v.getstate() if n == "_random" else id(v) if n == "_current_dir" else v for n, v in held])

    suite, read = engine.bfcl_suite(wheel, "multi_turn_long_context"), set()
    for case in suite.cases():
        world = suite.environment(case)
        reads = {each.name for each in all_actions(world) if each.effect == Effect.READ}
        for name, arguments in (call for turn in reference_turns(suite, case) for call in turn):
            before = name in reads and private(world)
            world.call(name, arguments)
            assert not before or private(world) == before, (case.id, name)
            read |= reads & {name}
    assert len(read) >= 30


def test_a_multi_turn_verdict_names_the_turn_and_no_text_is_evaluated(wheel, tmp_path):
    suite = engine.bfcl_suite(wheel, "multi_turn_base")
    (case,) = suite.cases(1)
    turns, fault = reference_turns(suite, case), partial(multi_turn_fault, suite.scorer.sources, case.setup)
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert (
        fault([[*turns[0], [code, {}], ["cat", {"file_name": code}], ["_load_scenario", {"scenario": {}}]], *turns[1:]])
        is None
    )
    assert not (tmp_path / "ran").exists()
    assert fault(turns[:2]) == "Turn 2 of 4 did not come to an end."
    assert fault([turns[0][:2], *turns[1:]]).startswith("Turn 1: GorillaFileSystem.root is not as after cd(")
    assert fault([turns[0], turns[1][:1], *turns[2:]]).startswith("Turn 2: no call gave the result of grep(")
    assert fault([turns[0], [], *turns[2:]]).startswith("Turn 2: it made no call")


@pytest.mark.parametrize("category", MULTI_TURN)
def test_the_reference_solutions_pass_after_a_wrong_write_and_a_backtrack(wheel, tmp_path, category):
    suite, model = engine.bfcl_suite(wheel, category), partial(Solver, str(wheel), category, True)
    given = {"method": "DFS_woFilter_w2", "protocol": "own", "limit": 5, "local": True}
    run = engine.infer(task=suite, backbone_model=model, output_answer_file=tmp_path, **given)
    assert run.summary["solved"] == 5 and "wrong" not in repr(run.trajectory(f"{category}_0").state)


def endpoint(body):
    """It knows the first simple case, calls something in the second, and else only talks."""
    asked, name = body["messages"][0]["content"], body["tools"][0]["function"]["name"]
    if "triangle with a base of 10" in asked and len(body["tools"]) == 1:
        return chat_reply(tool_calls=[tool_call(name, '{"base": 10, "height": 5}')])
    return (
        chat_reply(tool_calls=[tool_call(name, '{"number": 6}')]) if "factorial" in asked else chat_reply(content="No.")
    )


def flags(server, data, output, *more):
    model = "--backbone_model", "chatgpt_function", "--base_url", server.url, "--chatgpt_model", "m", "--max_retries", 0
    return "evaluate", "bfcl", "--data", data, "--output", output, "--json", *model, *more


def test_the_command_runs_on_ray_reports_reasons_and_resumes(cli, serve, wheel, tmp_path):
    server, chosen = serve(endpoint), ("--categories", "simple_python,multi_turn_miss_func", "--limit", 2)
    code, out, _ = cli(*flags(server, wheel, tmp_path / "out", *chosen, "--ray_address", "local"))
    summary, asked = json.loads(out), len(server.bodies)
    assert code == 0 and summary == json.loads((tmp_path / "out/bfcl.json").read_text()) and summary["columns"] == {}
    assert {name: each["accuracy"] for name, each in summary["categories"].items()} == {
        "simple_python": 50,
        "multi_turn_miss_func": 0,
    }
    packed = re.findall(r"H4sI[\w+/=]+", (tmp_path / "out/report.html").read_text())
    page = "".join(gzip.decompress(base64.b64decode(each)).decode() for each in packed)
    assert "number is 6, and the accepted values are [5]" in page and "Turn 1: it made no call" in page
    talk = [body for body in server.bodies if "final_report.pdf" in body["messages"][0]["content"]]
    assert [body["tools"][-1]["function"]["name"] == "sort" for body in talk] == [False] * 3 + [True] * 2
    assert server.bodies[0]["temperature"] == 0 and '"dict"' not in json.dumps(server.bodies)

    zipfile.ZipFile(wheel).extractall(tmp_path / "gorilla/berkeley-function-call-leaderboard")
    for data in ("gorilla", "gorilla/berkeley-function-call-leaderboard/bfcl_eval"):
        assert json.loads(cli(*flags(server, tmp_path / data, tmp_path / "out", *chosen, "--local"))[1]) == summary
    assert len(server.bodies) == asked


def test_a_column_needs_every_case_and_an_outage_is_no_wrong_answer(cli, serve, wheel, tmp_path):
    down = [True]
    server = serve(lambda body: error(503, "busy") if down else chat_reply(tool_calls=[tool_call("x", "{}")]))
    command = flags(server, wheel, tmp_path, "--categories", "live_relevance", "--local")
    code, out, _ = cli(*command)
    assert (code, json.loads(out)["categories"]["live_relevance"]["accuracy"], json.loads(out)["columns"]) == (
        1,
        None,
        {},
    )
    code, _, err = cli(*command, "--categories", "multiple")
    assert code == 1 and "no case of live_relevance could run" in err and not (tmp_path / "multiple").exists()
    down.clear()
    summary = json.loads(cli(*command)[1])
    assert summary["columns"] == {"relevance_detection": 100}
    assert summary | {"folder": "runs/bfcl"} == json.loads((ROOT / "tests/stored/bfcl-1/bfcl.json").read_text())


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (("--categories", "web_search"), "no category 'web_search'"),
        (("--data", __file__), "expected BFCL v4"),
        (("--as_published",), "an endpoint needs JSON Schema"),
        (("--method", "BestFirst_w2", "--guide", "check"), "no test score"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, serve, wheel, tmp_path, more, message):
    code, _, err = cli(*flags(serve(endpoint), wheel, tmp_path / "out", "--local", *more))
    assert code == 2 and message in err and not (tmp_path / "out").exists()
