"""`messages` with `tools`, for other trainers."""

import json

import pytest

from engine import infer
from engine.core.model import Completion, Message
from engine.core.tables import stream_rows
from engine.data.preprocess import preprocess
from tests.support import layouts, scripted
from tests.support.layouts import ASK, MESSAGES, PARALLEL, TIDE, TOLD, TOOLS, calls, result, save
from tests.support.scripted import Script, answer, call, give_up, reply

OBAN, SAIL = call("tide", port="Oban"), call("sail")
MALFORMED = Completion(Message("assistant", "<tool_call>tide"), problem="no JSON")


@pytest.fixture
def written(tmp_path):
    """The summary, and the records of the file."""

    def write(name="out.jsonl", **settings):
        summary = preprocess(output_file=tmp_path / name, **settings)
        return summary, list(stream_rows(str(tmp_path / name)))

    return write


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A search in the Finish protocol, with three invalid steps."""
    script = Script(reply(SAIL), MALFORMED, reply(SAIL, OBAN, thought="Both."), answer("At six."))
    settings = {"tools": scripted.tide, "single_chain_max_step": 30, "local": True}
    folder = tmp_path_factory.mktemp("run")
    assert infer(["When?"], backbone_model=lambda: script, output_answer_file=folder, **settings).ok
    return folder


def test_a_conversation_has_no_invalid_step_and_ends_in_plain_text(written, run):
    summary, [record] = written(tool_data_dir=run, layout="messages")
    made = {"name": "tide", "arguments": {"port": "Oban"}}
    assert record["messages"] == [
        {"role": "user", "content": "When?"},
        calls(made, first=3, text="Both."),
        result(3, made, "high at Oban"),
        {"role": "assistant", "content": "At six."},
    ]
    assert [tool["function"]["name"] for tool in record["tools"]] == ["tide"]
    assert summary.dropped == {"the reply calls a function that is not offered": 2, "the reply makes no call": 1}


def test_steps_keep_the_invalid_ones_in_the_prompt(written, run):
    [record] = written(tool_data_dir=run, layout="steps")[1]
    assert record["completion"] == [{"role": "assistant", "content": "At six."}]
    assert json.dumps(record["prompt"]).count('"name": "sail", "arguments"') == 2


def test_a_conversation_ends_before_an_invalid_call_that_gave_a_result(written, tmp_path):
    unfit = TIDE | {"arguments": {"port": 3}}
    record = {"messages": [ASK, TOLD, ASK, calls(unfit), result(1, unfit, "06:10"), TOLD], "tools": TOOLS}
    summary, [kept] = written(data_path=save(tmp_path / "in.json", record), layout="messages")
    assert (kept["messages"], sum(summary.dropped.values())) == ([ASK, TOLD], 2)


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_imported_conversations_come_out_as_messages(written, tmp_path, name):
    weighted = {"messages": [ASK, TOLD | {"weight": 0}, ASK, TOLD], "tools": TOOLS}
    data = save(tmp_path / "in.json", layouts.hermes(MESSAGES), layouts.sharegpt(PARALLEL), weighted)
    summary, records = written(name, data_path=data, layout="messages")
    assert records == [{"messages": MESSAGES, "tools": TOOLS}, {"messages": PARALLEL, "tools": TOOLS}, weighted]
    assert "TRL ignores" in next(iter(summary.remarks))


@pytest.mark.parametrize("protocol", ["own", "finish"])
@pytest.mark.parametrize(("layout", "name"), [("messages", "a.jsonl"), ("steps", "a.parquet")])
@pytest.mark.parametrize("task", ["desks", "relational"])
def test_an_export_imports_back_unchanged(written, tmp_path, task, layout, name, protocol):
    source = {"task": task, "task_cases": 2, "protocol": protocol}
    exported = written(name, **source, layout=layout)[1]
    assert written(data_path=tmp_path / name, layout=layout)[1] == exported

    (first, *direct), (second, *back) = (
        written(**each, format="hermes")[1] for each in (source, {"data_path": tmp_path / name})
    )
    assert [(row["prompt"], row["reply"]) for row in back] == [(row["prompt"], row["reply"]) for row in direct]
    assert [len({row["tree"] for row in rows}) for rows in (direct, back)] == [2, 2]
    assert second["pack"]["system"] == first["pack"]["system"].replace("${tools}", "")


def test_pairs_import_back_unchanged(written, tmp_path):
    script = Script(reply(SAIL), give_up(), reply(OBAN), answer("At six."))
    settings = {"tools": scripted.tide, "method": "DFS_woFilter_w2", "local": True}
    infer(["When?"], backbone_model=lambda: script, output_answer_file=tmp_path / "run", **settings)
    [pair] = written("pairs.parquet", tool_data_dir=tmp_path / "run", pairs=True, layout="messages")[1]
    assert list(pair) == ["prompt", "chosen", "rejected", "tools"]
    assert [layouts.functions(pair[side][0])[0]["name"] for side in ("chosen", "rejected")] == ["tide", "sail"]
    assert written(data_path=tmp_path / "pairs.parquet", layout="messages")[1] == [pair]
