"""Suites, recordings and simulation, from the settings to the summary."""

import json
import re
from pathlib import Path

import pyarrow.parquet
import pytest

import engine
from engine.tasks.suite import load_suite
from tests.support import scenes
from tests.support.scenes import scene
from tests.support.scripted import Script, answer, call, give_up, reply
from tests.support.tiny import SMALL

API = {"category_name": "Sea", "tool_name": "Tides", "api_name": "High", "method": "GET", "required_parameters": []}


@pytest.fixture
def infer(tmp_path):
    def run(*replies, queries=None, **settings):
        model = Script(*replies)
        defaults = {"backbone_model": lambda: model, "local": True, "num_thread": 1, "overwrite": True}
        result = engine.infer(queries, **defaults | {"output_answer_file": tmp_path / "run"} | settings)
        assert not model.replies
        return result

    return run


def typing(word):
    return [reply(call("type_letter", letter=letter)) for letter in word]


def test_a_suite_is_scored_on_the_state_of_the_answers_path(infer, tmp_path):
    first, second, _ = (case.state for case in load_suite("typewriter-1").cases(3))
    settings = {"task": "typewriter-1", "task_cases": 3, "method": "DFS_woFilter_w2"}
    replies = *typing("#"), give_up(), *typing(first), *typing("#"), give_up(), answer(), *typing(second * 2), answer()
    run = infer(*replies, give_up(), **settings, record=tmp_path / "tape")
    assert [record.solved for record in run.records] == [True, False, False]
    assert run.summary["scores"] == {"answer": None, "state": 0.3333, "steps": 0.3333, "step_ratio": 1.5}
    table = pyarrow.parquet.read_table(tmp_path / "run/summary.parquet")
    assert table["score_step_ratio"].to_pylist() == [1, 2, None]

    more = infer(give_up(), **settings | {"task_cases": 4, "overwrite": False})
    assert (more.summary["resumed"], more.records[:3]) == (3, run.records)
    assert infer(*replies, give_up(), **settings, replay=tmp_path / "tape").summary["scores"] == run.summary["scores"]


def test_a_question_runs_alone_and_prints_its_tree(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    question = scene([("type_letter", {"letter": "q"})])
    flags = "--backbone_model", f"{scenes.__file__}:Actor", "--local", "--question", question
    code, out, err = cli("infer", *flags, "--task", "typewriter-1")
    assert code == 0 and "→ " in out and "1 answered" in err and "solved" not in err
    assert "no --tools are given" in cli("infer", *flags)[2]


def test_a_replay_that_misses_fails_its_query_and_calls_nothing(infer, serve, tmp_path):
    server = serve(lambda body: {"error": "", "response": "06:10"})
    settings = {"queries": [{"query": "q", "api_list": [API, API | {"api_name": "Low"}]}], "service_url": server.url}
    infer(reply(call("high_for_tides")), answer(), **settings, record=tmp_path / "tape")
    run = infer(reply(call("high_for_tides")), reply(call("low_for_tides")), **settings, replay=tmp_path / "tape")
    assert "the recording has no reply to low_for_tides" in run.records[0].error and len(server.bodies) == 1


def test_simulated_replies_are_marked_and_counted_and_python_tools_stay_real(infer, tmp_path):
    def double(number: int):
        return 2 * number

    (tmp_path / "player.py").write_text(
        "from tests.support.scripted import Script, call, reply\n"
        "def make(): return Script(reply(call('respond', response={'high': 'soon'})))\n"
    )
    (tmp_path / "player.yaml").write_text(f"backbone_model: {tmp_path / 'player.py'}:make")
    run = infer(
        reply(call("high_for_tides"), call("double", number=4)),
        answer(),
        queries=[{"query": "q", "api_list": [API], "tools": ["double"]}],
        tools=[double],
        simulate=True,
        simulator=tmp_path / "player.yaml",
    )
    played, real = run.answer(0)["trys"][0]["chain"][1:4:2]
    assert played["simulated"] and "soon" in played["observation"] and run.summary["simulated_replies"] == 1
    assert "simulated" not in real and "8" in real["observation"]


def test_a_reply_that_a_service_simulated_is_counted_too(infer, serve):
    server = serve(lambda body: (200, {"error": "", "response": "x"}, {"X-Toolgrove-Simulated": 1}))
    queries = [{"query": "q", "api_list": [API]}]
    run = infer(reply(call("high_for_tides")), answer(), queries=queries, service_url=server.url)
    assert run.summary["simulated_replies"] == 1


def test_real_queries_run_without_a_key_against_simulated_tools(shared, tmp_path):
    run = engine.infer(
        input_query_file=shared / "data/stabletoolbench/queries/G1_instruction.json",
        output_answer_file=tmp_path,
        model_path=SMALL,
        simulate=True,
        local=True,
        limit=3,
        max_query_count=1,
        max_new_tokens=96,
    )
    assert run.ok and run.summary["simulated_replies"] == run.summary["tool_calls"] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "typewriter"}, "'typewriter' is none of the tasks"),
        ({"task": "maths", "input_query_file": "q.json", "question": "Why?"}, "either queries or a question"),
        ({"task": "maths", "replay": "nowhere"}, "nowhere: not a recording"),
        ({"task": "maths", "simulator": "s.yaml"}, "--simulator needs --simulate"),
        ({"task": "maths", "effects": "ad=read"}, "no tool is named ad"),
        ({"task": "maths", "effects": "add=undo"}, "is not NAME=read"),
        ({"task": "maths", "rate_limit": "5"}, "is not HOST=N/s"),
        ({"queries": [{"query": "q", "api_list": [API]}], "effects": "*=write"}, "cannot be undone"),
        ({"question": "q", "tools": [5]}, "offers nothing"),
    ],
)
def test_bad_settings_are_named_before_anything_is_written(infer, tmp_path, settings, message):
    with pytest.raises(engine.InputError, match=message):
        infer(**settings)
    assert not (tmp_path / "run").exists()


def test_the_manuals_example_is_ten_lines_at_most_and_runs(infer, tmp_path):
    source = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/tools.md").read_text(), re.DOTALL)[1]
    assert len(source.splitlines()) <= 10
    (tmp_path / "letters.py").write_text(source)
    calling = reply(call("count_letter", word="mississippi", letter="s"))
    run = infer(calling, answer(), question="How many?", tools=tmp_path / "letters.py")
    assert json.loads(run.answer("question")["trys"][0]["chain"][1]["observation"])["response"] == 4
