import csv
import json

import pyarrow.parquet
import pytest

from engine.evaluation.calls.cases import BUNDLED_CASES, BUNDLED_FUNCTIONS
from tests.support.servers import chat_reply, tool_call

CASES = {
    case["question"]: case["tool_calls"] for case in map(json.loads, BUNDLED_CASES.read_text("utf-8").splitlines())
}


def oracle(change=lambda arguments: arguments):
    """A chat endpoint that makes the expected calls, last first."""

    def handle(body):
        calls = CASES[body["messages"][-1]["content"]][::-1]
        made = [tool_call(call["name"], json.dumps(change(call["arguments"]))) for call in calls]
        return chat_reply(tool_calls=made) if made else chat_reply(content="=1+1")

    return handle


def shouting(arguments):
    return arguments | ({"text": arguments["text"].upper()} if "text" in arguments else {})


def chat(server, **more):
    return {
        "backbone_model": "chatgpt_function",
        "base_url": server.url,
        "chatgpt_model": "m",
        "max_retries": 0,
        **more,
    }


@pytest.fixture
def run(cli, tmp_path):
    def start(models, *flags, judge=None):
        for name, content in {"models": models, "judge": judge}.items():
            if content:
                (tmp_path / name).write_text(json.dumps(content))
                flags += (f"--{name}", tmp_path / name)
        return cli("evaluate", "calls", *flags, *([] if "--ray_address" in flags else ["--local"]))

    return start


def test_endpoints_stand_side_by_side_and_every_reply_is_stored(run, serve, tmp_path):
    right, silent = serve(oracle()), serve(lambda body: chat_reply(content="No."))
    code, out, _ = run({"right": chat(right), "[silent]": chat(silent)}, "--output", tmp_path / "out")
    assert code == 0 and "100.0 (93 to 100)" in out and "20.0 (11 to 33)" in out and "[silent]" in out
    assert right.bodies[0]["messages"][0]["content"].endswith("Today is Wednesday, 2025-03-12.")
    assert right.bodies[0]["temperature"] == 0

    stored = json.loads((tmp_path / "out/calls.json").read_text())
    row = stored["rows"][1]
    assert row["outcomes"] == {"no_call": 40, "exact": 10} and row["kinds"]["none"] == {"right": 10, "cases": 10}
    assert row["difference"]["value"] == pytest.approx(-80) and row["p_value"] < 1e-9
    table = pyarrow.parquet.read_table(tmp_path / "out/calls.parquet")
    assert table["outcome"].to_pylist() == [reply["outcome"] for reply in stored["replies"]]
    sheet = list(csv.DictReader((tmp_path / "out/calls.csv").read_text("utf-8-sig").splitlines()))
    assert len(sheet) == 100 and table["text"][49].as_py() == "=1+1" and not sheet[49]["text"].startswith("=")


def test_one_model_runs_in_each_format(run, serve):
    def complete(body):
        hermes = (
            '<tool_call>{"name": "get_forecast", "arguments": {"city": "Lisbon", "date": "2025-03-12"}}</tool_call>'
        )
        return {"choices": [{"text": hermes, "finish_reason": "stop"}]}

    server = serve(complete)
    flags = ["--backbone_model", "davinci", "--base_url", server.url, "--chatgpt_model", "m", "--limit", 1]
    _, out, _ = run(None, *flags, "--formats", "hermes", "toolllama", "--json")
    rows = {row["name"]: row["outcomes"] for row in json.loads(out)["rows"]}
    assert rows == {"m (hermes)": {"exact": 1}, "m (toolllama)": {"malformed": 1}}
    assert [body["prompt"].count("Today is") for body in server.bodies] == [1, 1]


def test_the_judge_is_asked_once_for_each_inexact_pair(run, serve):
    def same_but_for_case(body):
        shown = json.loads(body["messages"][-1]["content"])
        return chat_reply(content="Yes." if shouting(shown["expected_arguments"]) == shown["given_arguments"] else "no")

    loud, judge = chat(serve(oracle(shouting))), serve(same_but_for_case)
    assert json.loads(run({"a": loud}, "--json")[1])["rows"][0]["outcomes"] == {"exact": 45, "wrong_arguments": 5}
    _, out, _ = run({"a": loud, "b": loud}, "--json", judge=chat(judge))
    assert [row["outcomes"] for row in json.loads(out)["rows"]] == [{"exact": 45, "semantic": 5}] * 2
    assert len(judge.bodies) == 4 + 2 * 2


@pytest.mark.parametrize("verdict", [chat_reply(content="Yes and no"), (500, {}, {})])
def test_a_judge_without_a_verdict_gives_errors_and_no_score(run, serve, verdict):
    code, out, _ = run({"a": chat(serve(oracle(shouting)))}, "--json", judge=chat(serve(lambda body: verdict)))
    row = json.loads(out)["rows"][0]
    assert code == 1 and row["outcomes"] == {"exact": 45, "judge_error": 5}
    assert (row["accuracy"]["value"], row["accuracy"]["high"]) == pytest.approx((90, 100))


def test_an_endpoint_that_is_down_has_no_accuracy_and_its_key_stays_secret(run, serve, tmp_path):
    down = serve(lambda body: (500, {"error": {"message": "no luck with sk-0123456789"}}, {}))
    models = {"up": chat(serve(oracle())), "down": chat(down, openai_key="sk-0123456789")}
    code, out, err = run(models, "--json", "--limit", 3, "--output", tmp_path)
    up, down = json.loads(out)["rows"]
    assert code == 1 and up["right"] == 3 and (down["accuracy"], down["difference"]) == (None, None)
    assert "down: 3 undecided" in err and "sk-0123456789" not in out + err + (tmp_path / "calls.json").read_text()


def test_cases_of_the_users_have_their_own_day(run, serve, tmp_path):
    server = serve(lambda body: chat_reply(tool_calls=[tool_call("start_timer", {"seconds": 3})]))
    case = {"question": "Count to three.", "tool_calls": [{"name": "start_timer", "arguments": {"seconds": 3}}]}
    (tmp_path / "cases.jsonl").write_text(json.dumps(case))
    flags = ["--cases", tmp_path / "cases.jsonl", "--functions", BUNDLED_FUNCTIONS, "--today", "2024-02-29"]
    assert json.loads(run({"a": chat(server)}, *flags, "--json")[1])["rows"][0]["right"] == 1
    assert "Thursday, 2024-02-29" in server.bodies[0]["messages"][0]["content"]


def test_python_tools_can_give_the_functions(run, serve, tmp_path):
    server = serve(lambda body: chat_reply(tool_calls=[tool_call("depth", {"metres": 3, "exact": False})]))
    case = {"question": "How deep?", "tool_calls": [{"name": "depth", "arguments": {"metres": 3.0}}]}
    (tmp_path / "cases.jsonl").write_text(json.dumps(case))
    flags = ["--cases", tmp_path / "cases.jsonl", "--tools", "tests.support.scripted", "--json"]
    assert json.loads(run({"a": chat(server)}, *flags)[1])["rows"][0]["outcomes"] == {"exact": 1}


@pytest.mark.parametrize(
    ("entry", "flags", "cause"),
    [
        ({"model_pth": "x"}, [], "b: model_pth is not a setting; did you mean model_path?"),
        ("x", [], "b: expected a model's settings"),
        ({"format": "hermes"}, [], "b: --model is needed"),
        ({}, ["--today", "2026-01-01"], "--today need --cases"),
        ({}, ["--today", "soon"], "today: Input should be a valid date"),
        ({}, ["--cases", BUNDLED_CASES], "case 1: it has no `tools`, and no functions are given"),
    ],
)
def test_bad_input_gives_one_line_before_any_request(run, serve, entry, flags, cause):
    server = serve(oracle())
    code, _, err = run({"a": chat(server), "b": entry}, *flags)
    assert code == 2 and cause in err and err.count("\n") == 1 and not server.bodies


def test_it_runs_on_ray_and_a_rerun_asks_only_for_what_is_missing(cli, serve, tmp_path):
    down = {"Start"}

    def handle(body):
        refused = body["messages"][-1]["content"].split()[0] in down
        return (400, {"error": {"message": "no"}}, {}) if refused else chat_reply(content="No.")

    cases = [{"question": text, "tool_calls": [], "tools": [{"name": "f"}]} for text in ("Why?", "Start it.")]
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    first, other = serve(handle), serve(handle)

    def right(server, *flags):
        flags += "--backbone_model", "chatgpt_function", "--base_url", server.url, "--cases", tmp_path / "cases.json"
        return json.loads(cli("evaluate", "calls", *flags, "--output", tmp_path / "out", "--json")[1])["rows"][0][
            "right"
        ]

    assert right(first, "--ray_address", "local") == 1
    down.clear()
    assert (right(first, "--local"), len(first.bodies)) == (2, 3)
    assert (right(other, "--local"), len(other.bodies)) == (2, 2)
