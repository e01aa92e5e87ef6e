import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.core.literals import dump
from engine.core.model import Call, assistant
from engine.formats.base import FormatOptions, read_reply
from engine.formats.hermes import Hermes
from engine.formats.toolllama import ToolLlama
from engine.formats.xlam import Xlam
from tests.support.searching import PACK

FORMATS = {cls.__name__.lower(): cls(PACK, FormatOptions()) for cls in (ToolLlama, Hermes, Xlam)}


def calls_in(name, text):
    completion = read_reply(FORMATS[name], text)
    return None if completion.problem else [(call.name, call.values()) for call in completion.message.calls]


def test_the_shared_cases_through_the_command(shared, cli, monkeypatch):
    cases = [json.loads(line) for line in (shared / "cases/parse.jsonl").read_text().splitlines()]
    assert len(cases) > 30
    for case in cases:
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(case["text"].encode())))
        code, out, _ = cli("format", "parse", case["dialect"])
        printed = json.loads(out)
        assert (code, printed["calls"]) == (0, case["calls"]), case["id"]
        assert bool(printed.get("reason")) == (case["calls"] is None)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "hermes",
            '<tool_call>{"name":"tide","parameters":{"port":"Brest"}}</tool_call>',
            [("tide", {"port": "Brest"})],
        ),
        ("hermes", '<tool_call>{"name":"tide","port":"Brest"}</tool_call>', None),
        ("hermes", "<tool_call>tide Brest</tool_call>", None),
        ("hermes", '<tool_call>{"name":"a"}', [("a", {})]),
        ("hermes", '<tool_call>{"name":"a"} {"name":"b"}</tool_call>', None),
        ("hermes", '{"name":"a"}</tool_call>', None),
        ("hermes", '<think><tool_call>{"name":"a"}</tool_call></think>No.', []),
        ("hermes", "<think>Maybe", None),
        ("xlam", '{"name": "a", "arguments": {"x": 1}}', [("a", {"x": 1})]),
        ("xlam", 'Sure: {"tool_calls": [{"name": "a"}]}', None),
        ("xlam", "[1] is the source.", []),
        ("xlam", '```json\n[{"name": "a", "argu', None),
        ("toolllama", 'Thought: x\r\nAction: a\r\nAction Input: {"x": 1}\r\n', [("a", {"x": 1})]),
        ("toolllama", "Thought: x\nAction: a\nAction Input: ", None),
        ("toolllama", "Thought: x\nAction: a\nAction Input: [1]", None),
        ("toolllama", "Thought: x\nAction: a", None),
        ("toolllama", "Thought: I am not sure.", []),
    ],
)
def test_edge_cases(name, text, expected):
    assert calls_in(name, text) == expected


@pytest.mark.parametrize("name", FORMATS)
@given(arguments=st.dictionaries(st.text(), st.text() | st.integers() | st.just("</tool_call>\nAction: x"), max_size=3))
def test_a_reply_parses_to_what_was_supervised(name, arguments):
    reply = assistant("Look it up.", Call("tide", dump(arguments)))
    assert FORMATS[name].parse(FORMATS[name].supervise(reply)).message == reply


@pytest.mark.parametrize("name", FORMATS)
@given(
    st.lists(
        st.sampled_from([*"{}[]\"':,\\\n x", "<tool_call>", "</tool_call>", "Action: a\n", "Action Input: ", "name"])
    )
)
def test_any_text_gives_calls_no_call_or_a_problem(name, pieces):
    completion = FORMATS[name].parse("".join(pieces))
    assert completion.problem or all(isinstance(call.values(), dict) for call in completion.message.calls)
