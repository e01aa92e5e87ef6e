import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.core.errors import InputError
from engine.core.model import Call, Completion, Message
from engine.core.tools import ToolSpec
from engine.evaluation.calls.cases import BUNDLED_CASES, BUNDLED_FUNCTIONS, CallCase, match, read_cases, read_functions
from engine.formats.dialects import HERMES, parse_calls
from tests.support.scripted import answer, call, reply

PROPERTIES = {"port": {"type": "string"}, "days": {"type": "number", "default": 1}, "extra": {}}
TIDE = ToolSpec("tide", "", {"type": "object", "properties": PROPERTIES, "required": ["port"]})
WIND = ToolSpec("wind", "", {"type": "object", "properties": {}})
BREST, OBAN = call("tide", port="Brest"), call("tide", port="Oban")


def outcome(expected, completion, equivalent=None):
    return match(CallCase("1", "?", tuple(expected), (TIDE, WIND)), completion, equivalent)


def said(text, **flags):
    return Completion(Message("assistant", text), **flags)


@pytest.mark.parametrize(
    ("expected", "completion", "right"),
    [
        ([BREST], reply(BREST, thought="Look."), "exact"),
        ([BREST], reply(call("tide", days=1.0, port="Brest")), "exact"),
        ([BREST], reply(call("tide", port="Brest", days=None)), "exact"),
        ([BREST], reply(BREST, *answer().message.calls), "exact"),
        ([call("tide", port="S\xe8te")], reply(call("tide", port="Se\u0300te")), "exact"),
        ([BREST], reply(call("tide", port="Brest", days=2)), "wrong_arguments"),
        ([BREST], reply(call("tide", port="brest")), "wrong_arguments"),
        ([call("tide", port="", extra=[1])], reply(call("tide", port="", extra=[True])), "wrong_arguments"),
        ([call("tide", port="", extra=[1, 2])], reply(call("tide", port="", extra=[2, 1])), "wrong_arguments"),
        ([BREST, OBAN], reply(BREST, BREST), "wrong_arguments"),
        ([BREST], reply(call("tide", port="Brest", moon=1)), "invalid_arguments"),
        ([BREST], reply(call("tide")), "invalid_arguments"),
        ([BREST], reply(BREST, BREST), "wrong_tools"),
        ([BREST, OBAN], reply(BREST), "wrong_tools"),
        ([BREST], reply(call("wind")), "wrong_tools"),
        ([BREST], reply(call("Tide", port="Brest")), "invented_tool"),
        ([BREST], reply(Call("tide", '{"port": ')), "malformed"),
        ([BREST], reply(BREST, cut=True), "cut"),
        ([BREST], answer(), "no_call"),
        ([], answer(), "exact"),
        ([], said("My name: none. I take no arguments."), "exact"),
        ([], reply(BREST), "unwanted_call"),
        ([], said(" "), "malformed"),
        ([], said("First I will", cut=True), "cut"),
    ],
)
def test_outcomes(expected, completion, right):
    assert outcome(expected, completion) == right


def test_a_broken_call_does_not_pass_for_no_call():
    assert outcome([], parse_calls("<tool_call>tide Brest</tool_call>", (), HERMES)) == "malformed"


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>tide Brest</tool_call>",
        'Sure: {"name": "tide", "parameters": {"port": "Brest"}}',
        "Action: tide\nAction Input: Brest",
        '<function=tide>{"port": "Brest"}</function>',
        "[TOOL_CALLS] tide",
    ],
)
def test_nor_does_a_call_that_the_server_left_in_the_text(text):
    assert outcome([], said(text)) == "malformed"


@given(st.lists(st.sampled_from([BREST, OBAN, call("wind")]), min_size=1, max_size=4), st.data())
def test_calls_match_exactly_when_they_are_the_same_in_some_order(expected, data):
    made = data.draw(st.permutations(expected) | st.lists(st.sampled_from([BREST, OBAN]), min_size=1, max_size=4))
    assert (outcome(expected, reply(*made)) == "exact") == (Counter(made) == Counter(expected))


def test_the_judge_sees_only_inexact_calls_and_each_may_stand_for_one():
    asked = []

    def contains(expected, made):
        asked.append((expected, made))
        return expected.values()["port"] in made.values()["port"]

    both, cork = call("tide", port="Brest or Oban"), call("tide", port="Cork")
    assert outcome([BREST, OBAN, cork], reply(cork, both, call("tide", port="Brest, FR")), contains) == "semantic"
    assert len(asked) == 4 and not any(cork in pair for pair in asked)
    assert outcome([BREST, OBAN], reply(both, cork), contains) == "wrong_arguments"


def test_the_bundled_suite_covers_every_tool_and_kind():
    tools = read_functions(BUNDLED_FUNCTIONS)
    cases = read_cases(BUNDLED_CASES, tools)
    assert Counter(case.kind for case in cases) == {"single": 30, "parallel": 10, "none": 10}
    assert {c.name for case in cases for c in case.calls} == {tool.name for tool in tools}
    assert len(tools) == 7 and len({case.question for case in cases}) == 50


def test_cases_as_people_save_them(tmp_path):
    wrapped = {"type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
    records = [{"id": 7, "question": "?", "tool_calls": [wrapped], "tools": [TIDE.wrapped()]}]
    path = tmp_path / "cases.json"
    path.write_text("\ufeff" + json.dumps(records, indent=1).replace("\n", "\r\n"))
    assert read_cases(path, [WIND]) == [CallCase("7", "?", (BREST,), (TIDE,))]


def own(parameters):
    return {
        "question": "?",
        "tool_calls": [{"name": "f", "arguments": {"a": 1}}],
        "tools": [{"name": "f", "parameters": parameters}],
    }


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ("text", "expected an object with a `question`"),
        ({"question": "?"}, "`tool_calls` must be a list"),
        ({"question": "?", "tool_calls": [{"name": "tides"}]}, "it expects tides, which is not among"),
        ({"question": "?", "tool_calls": [{"name": "tide"}]}, "does not fit its schema: 'port' is a required"),
        ({"question": "?", "tool_calls": [], "id": 1}, "an earlier case has the id 1"),
        ({"question": "?", "tool_calls": [], "tools": [{"name": "Finish"}]}, "the name Finish is taken"),
        (own({"a": {"type": "string"}}), "must be a JSON Schema of type object"),
        (own({"type": "object", "properties": {"a": {"type": "int"}}}), "not a valid schema at $.properties.a.type"),
        (own({"type": "object", "properties": {"a": {"$ref": "#/$defs/x"}}}), "refers to /$defs/x"),
    ],
)
def test_a_faulty_case_is_named(tmp_path, record, cause):
    path = tmp_path / "cases.jsonl"
    path.write_text(json.dumps({"question": "?", "tool_calls": []}) + "\n" + json.dumps(record))
    with pytest.raises(InputError) as raised:
        read_cases(path, [TIDE])
    assert str(raised.value).startswith(f"{path}: case 2: ") and cause in str(raised.value)


def test_a_call_in_python_syntax_does_not_pass_for_no_call():
    assert outcome([], Completion(Message("assistant", "[tide(port='Brest')]"))) == "malformed"
    assert outcome([], parse_calls("[tide(port='Brest')]", (), HERMES)) == "unwanted_call"


def test_a_case_may_accept_several_values_and_use_bfcls_type_names(tmp_path):
    properties = {"port": {"type": "any"}, "at": {"type": "tuple", "items": {"type": "float"}}}
    tool = {"name": "tide", "parameters": {"type": "dict", "properties": properties, "required": ["port"]}}
    first = {"name": "tide", "arguments": {"port": "Brest", "at": [1]}, "accepted": {"port": ["Oban", 7], "at": [None]}}
    case = {"question": "?", "tools": [tool], "tool_calls": [first, {"name": "tide", "arguments": {"port": "Oban"}}]}
    (file := tmp_path / "cases.jsonl").write_text(json.dumps(case))
    (read,) = read_cases(file, ())
    given = [OBAN, BREST, call("tide", port=7, at=[1.0]), call("tide", port="Hull"), call("tide", port=7, at=[2])]
    assert [match(read, reply(OBAN, each)) for each in given] == ["exact"] * 3 + ["wrong_arguments"] * 2
    file.write_text(json.dumps(case).replace("[null]", '["x"]'))
    with pytest.raises(InputError, match="case 1: the expected call of tide does not fit its schema: at"):
        read_cases(file, ())
