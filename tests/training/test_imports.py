"""Data sets in other people's layouts, as rows."""

import json

import pytest

from engine.core.errors import InputError
from engine.data.declared import read_tool, split_system
from engine.data.imports import DataSet
from engine.data.preprocess import preprocess
from engine.data.rows import read_header, read_pairs, read_rows
from engine.models.settings import ModelSettings
from engine.models.tokenizer import Tokenizer
from engine.training.samples import Encoder
from tests.support import layouts, scripted
from tests.support.layouts import ASK, DEPTH, MESSAGES, PARALLEL, TIDE, TOLD, TOOLS, calls, result, save, says
from tests.support.templates import family

GRANITE = "ibm-granite/granite-4.0-350m"
LAYOUTS = [layouts.openai, layouts.sharegpt, layouts.hermes, layouts.toolace]
SEQUENTIAL = [(layout, MESSAGES) for layout in (*LAYOUTS, layouts.legacy, layouts.glaive)]
AT_ONCE = [(layout, PARALLEL) for layout in LAYOUTS]


@pytest.fixture
def imported(tmp_path):
    """The summary, and each row's texts. Without a model, the format is hermes."""

    def run(*records, name="data.jsonl", **settings):
        out = str(tmp_path / "rows.jsonl")
        summary = preprocess(data_path=save(tmp_path / name, *records), output_file=out, **settings)
        entries = read_pairs(out) if summary.kind == "pairs" else read_rows(out)
        return summary, [tuple(entry.model_dump(exclude={"id", "tree"}).values()) for entry in entries]

    return run


def plain(messages):
    return {"messages": messages, "tools": TOOLS}


@pytest.mark.parametrize(
    "name", [GRANITE, "qwen2_5", "qwen3", "llama3_1", "Mistral-Small-3.2-24B-Instruct-2506", "gptoss", "gemma4"]
)
def test_rows_are_the_model_s_own_template_with_only_the_replies_supervised(name, imported, monkeypatch):
    words = Tokenizer(name) if name == GRANITE else family(name)
    for module in ("models.tokenizer", "training.samples"):
        monkeypatch.setattr(f"engine.{module}.Tokenizer", lambda path: words)
    cases = [*SEQUENTIAL, (layouts.xlam, [ASK, calls(TIDE)])]
    cases += [*AT_ONCE, (layouts.xlam, PARALLEL[:2])] * (name not in ("llama3_1", "gptoss"))
    summary, rows = imported(*(layout(messages) for layout, messages in cases), model_path=name)
    wanted = [each[: n + 1] for _, each in cases for n, message in enumerate(each) if message["role"] == "assistant"]
    assert (summary.format, summary.dropped, summary.dropped_trees) == ("native", {}, {})

    encoder = Encoder(name, "native")
    for (prompt, reply), messages in zip(rows, wanted, strict=True):
        [row] = encoder.encode(prompt, [reply])
        asked, whole = (
            words.hf.apply_chat_template(turns, tools=TOOLS, add_generation_prompt=cue, return_dict=False)
            for turns, cue in ((messages[:-1], True), (messages, False))
        )
        assert row.tokens[: row.start].tolist() == asked
        assert words.decode(row.tokens.tolist()) == words.decode(whole).removesuffix("\n")
        # Llama's template is on a tokenizer that is not its own, and splits the prompt's last line breaks otherwise.
        assert name == "llama3_1" or row.tokens.tolist() == whole[: len(row.tokens)]


@pytest.mark.parametrize("name", ["data.json", "data.parquet"])
@pytest.mark.parametrize("layout", [plain, *LAYOUTS])
def test_the_container_makes_no_difference(imported, layout, name):
    records = layout(MESSAGES), layout(PARALLEL)
    assert imported(*records, name=name)[1] == imported(*map(plain, (MESSAGES, PARALLEL)))[1]


def test_a_row_gains_nothing_from_its_neighbours_in_arrow(imported, tmp_path):
    import pyarrow.parquet

    count = (
        layouts.tool("count", "Count.", n={"type": "integer"}),
        layouts.tool("weigh", "Weigh.", n={"type": "number"}),
    )
    made = TIDE, {"name": "count", "arguments": {"n": 3}}, {"name": "weigh", "arguments": {"n": 0.5}}
    records = [{"messages": [ASK, calls(c)], "tools": [t]} for c, t in zip(made, (TOOLS[0], *count), strict=True)]
    rows = imported(*records)[1]
    assert imported(*records, name="data.parquet")[1] == rows
    padded = pyarrow.parquet.read_table(tmp_path / "data.parquet").to_pylist()
    assert padded[0]["tools"][0]["function"]["parameters"]["properties"]["n"] is None
    assert imported(*padded)[1] == rows


@pytest.mark.parametrize(
    "record",
    [
        plain([ASK, says("assistant", None, tool_calls=[TIDE, DEPTH]), says("tool", "06:10"), says("tool", "7 m"),
            TOLD]),
        plain([ASK, calls(TIDE, DEPTH | {"arguments": json.dumps('{"berths": [1, 2]}')}), *PARALLEL[2:]]),
        plain([ASK, says("assistant", "", tool_calls=[TIDE | {"id": 7}, DEPTH | {"id": "7"}])] + [
            says("tool", text, tool_call_id=7) for text in ("06:10", "7 m")] + [TOLD]),
        {"messages": json.dumps(PARALLEL), "tools": json.dumps(TOOLS)},
        {"tools": TOOLS, "conversations": [
            {"from": "human", "value": "High tide?"},
            *({"from": "function_call", "value": json.dumps(each)} for each in (TIDE, DEPTH)),
            {"from": "observation", "value": '["06:10", "7 m"]'},
            {"from": "gpt", "value": "At 06:10."},
        ]},
        plain([ASK, says("model", "".join(f"<tool_call>\\n{each}\\n</tool_call>" for each in (TIDE, DEPTH))),
            says("human", "<tool_response>06:10</tool_response>\n<tool_response>7 m</tool_response>"), TOLD]),
        plain([ASK, says("gpt", "".join(f"<tool_call>\\n{each}\\n</tool_call>\\n" for each in (TIDE, DEPTH))),
            *(says("tool", f"<tool_response>\\n{text}\\n</tool_response>\\n") for text in ("06:10", "7 m")), TOLD]),
        *(plain([ASK, says("assistant", text), *PARALLEL[2:]]) for text in (
            json.dumps([TIDE, DEPTH]),
            f"<TOOLCALL>{json.dumps([TIDE, DEPTH])}</TOOLCALL>",
            '[tide(port="Tromsø"), depth(berths=[1, 2])]',
        )),
        plain([*PARALLEL[:2], PARALLEL[3], PARALLEL[2], TOLD]),
        plain([ASK, calls(TIDE), calls(DEPTH, first=2), *PARALLEL[2:]]),
        {"messages": [says("system", "", functions=json.dumps(TOOLS)), *PARALLEL]},
    ],
)  # fmt: skip
def test_other_spellings_of_calls_and_results(imported, record):
    assert imported(record)[1] == imported(plain(PARALLEL))[1]


@pytest.mark.parametrize(("name", "more"), [("data.parquet", {}), ("data.jsonl", {"strict": None})])
def test_arguments_keep_their_required_nulls_and_their_integers_at_any_depth(imported, name, more):
    def record(kind, item):
        tool = layouts.tool("f", "F.", n={"type": "array", "items": {"type": kind}}, to={"type": ["string", "null"]})
        made = {"name": "f", "arguments": {"n": [item], "to": None}}
        return {"messages": [ASK, calls(made)], "tools": [tool["function"] | more]}

    rows = imported(record("integer", 2), record("number", 0.5), name=name)[1]
    assert [reply.partition('"n": ')[2].partition("}")[0] for _, reply in rows] == [
        '[2], "to": null',
        '[0.5], "to": null',
    ]


def test_toolace_s_names_may_have_spaces_and_its_prose_brackets(imported):
    def record(reply):
        text = json.dumps(layouts.toolace([ASK, says("assistant", reply)]))
        return json.loads(text.replace(r"\"tide\"", r"\"Tide Times (UK)\""))

    replies = '[Tide Times (UK)(port="a), b")]', "[Note (1)] Which port?", "[sail()]", "[depth(berths=[1]), 3]"
    summary, [(_, call), (_, prose)] = imported(*map(record, replies))
    assert '{"name": "Tide Times (UK)", "arguments": {"port": "a), b"}}' in call and prose == replies[1]
    assert (list(summary.dropped), list(summary.dropped_trees)) == (
        ["the reply calls a function that is not offered"],
        ["a turn cannot be read"],
    )


def test_toolace_s_calls_are_never_learned_as_prose(imported):
    def record(reply):
        made = layouts.toolace([ASK, says("assistant", reply)])
        return made | {"system": made["system"].replace('"tide"', '"[UK] Tide"').replace('"port"', '"Port (name)"')}

    replies = '[[UK] Tide(Port (name)="Oban")]', "Sure. [depth(berths=[1])]", "depth(berths=[1])", "[depth([1])]"
    summary, [(_, call)] = imported(*map(record, replies))
    assert '{"name": "[UK] Tide", "arguments": {"Port (name)": "Oban"}}' in call
    assert summary.dropped_trees == {"a turn cannot be read": 3}


@pytest.mark.parametrize("port", ["L'Orient", r"L\'Orient"])
def test_glaive_s_text_and_its_copies_in_sharegpt(imported, port):
    system = layouts.glaive(MESSAGES)["system"]
    call = f"""{{"name": "tide", "arguments": '{{"port": "{port}"}}'}}"""
    turns = [
        ("USER", "High tide?"),
        ("ASSISTANT", "Wait. <|endoftext|>"),
        ("ASSISTANT", f"<functioncall> {call} <|endoftext|>"),
        ("FUNCTION RESPONSE", "06:10"),
        ("ASSISTANT", "At 06:10. <|endoftext|>"),
    ]
    copy = [says(role.lower().replace(" ", "-"), text) for role, text in turns]
    made = calls(TIDE | {"arguments": {"port": "L'Orient"}}, text="Wait.")
    rows = imported(plain([MESSAGES[0], ASK, made, result(1, TIDE, "06:10"), TOLD]))[1]
    assert imported({"system": system, "chat": "".join(f"{role}: {text}\n\n\n" for role, text in turns)})[1] == rows
    assert imported({"conversations": [says("system", system), *copy]})[1] == rows
    assert imported({"system": system, "messages": [*copy[:2], says("function-call", call), *copy[3:]]})[1] == rows


def test_a_text_just_before_a_call_is_no_answer(imported):
    wait = says("assistant", "Wait.")
    assert imported(plain([ASK, wait, calls(TIDE)]))[1] == imported(plain([ASK, calls(TIDE, text="Wait.")]))[1]
    [row] = imported(plain([ASK, wait | {"weight": 0}, calls(TIDE)]))[1]
    pair = {"prompt": [ASK, wait], "chosen": [calls(TIDE)], "rejected": [calls(DEPTH)], "tools": TOOLS}
    assert "Wait." in row[0] and imported(pair)[1][0][:2] == row


def test_parameters_may_be_a_reference():
    schema = TOOLS[0]["function"]["parameters"]
    assert read_tool({"name": "f", "parameters": {"$ref": "#/$defs/A", "$defs": {"A": schema}}}).parameters == schema


def test_a_result_s_name_is_not_that_of_the_next(imported):
    bodies = '{"name": "tide", "content": "a"}', "b", "c"
    tagged = says("tool", "".join(f"<tool_response>{body}</tool_response>" for body in bodies))
    start = ASK, calls(TIDE, DEPTH, TIDE)
    apart = plain([*start, *(says("tool", text) for text in "abc"), TOLD])
    assert imported(plain([*start, tagged, TOLD]))[1] == imported(apart)[1]


def test_calls_and_parameters_under_other_keys_are_not_lost(imported):
    tools = [{"inputSchema" if key == "parameters" else key: value for key, value in TOOLS[0]["function"].items()}]
    record = {"messages": [ASK, says("assistant", "Wait.", function_calls=[TIDE])], "tools": tools}
    assert imported(record)[1] == imported({"messages": [ASK, calls(TIDE, text="Wait.")], "tools": TOOLS[:1]})[1]


def test_a_prompt_and_a_reply_of_weight_0_are_shown_and_not_learned(imported):
    rows = imported(plain(MESSAGES))[1]
    assert imported({"prompt": MESSAGES[:6], "completion": MESSAGES[6:], "tools": TOOLS})[1] == rows[2:]
    for mark in ({"weight": 0}, {"training": False}, {"masked": True}):
        assert imported(plain([*MESSAGES[:2], MESSAGES[2] | mark, *MESSAGES[3:]]))[1] == rows[1:]


@pytest.mark.parametrize(
    "reply",
    [
        TOLD | {"reasoning_content": "Hm."},
        says("assistant", "<think>\nHm.\n</think>\n\nAt 06:10."),
        says("assistant", [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "At 06:10."}]),
    ],
)
def test_reasoning_is_kept_apart_and_its_loss_is_told(imported, reply, tmp_path):
    summary, [(_, text)] = imported(plain([ASK, reply]))
    assert (text, summary.remarks) == ("At 06:10.", {"the format has no place for the reply's reasoning": 1})
    preprocess(data_path=tmp_path / "data.jsonl", layout="messages", output_file=tmp_path / "out")
    assert json.loads((tmp_path / "out").read_text())["messages"][1] == TOLD | {"reasoning_content": "Hm."}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [ASK], "chosen": [calls(TIDE)], "rejected": [TOLD]},
        {"prompt": "High tide?", "chosen": [ASK, calls(TIDE)], "rejected": [ASK, TOLD]},
        {"prompt": "High tide?", "chosen": calls(TIDE), "rejected": "At 06:10."},
        {"input": {"messages": [ASK]}, "preferred_output": [calls(TIDE)], "non_preferred_output": [TOLD]},
        {
            "conversations": [{"from": "human", "value": "High tide?"}],
            "chosen": {"from": "function_call", "value": json.dumps(TIDE)},
            "rejected": {"from": "gpt", "value": "At 06:10."},
        },
    ],
)
def test_preferences_give_pairs(imported, record):
    [row] = imported(plain([ASK, calls(TIDE)]))[1]
    assert imported(record | {"tools": TOOLS})[1] == [(*row, "At 06:10.")]


def test_all_that_is_left_out_is_counted_and_has_a_place(imported, tmp_path):
    sail = {"name": "sail", "arguments": {}}
    records = {
        "it is not a JSON object": "text",
        "it has no messages, conversations, prompt with completion, or query with answers": {"text": "Hi"},
        "it is labelled as a bad example": {"prompt": [ASK], "completion": [TOLD], "label": False},
        "it holds more than text": plain([says("user", [{"type": "image_url", "image_url": {}}]), TOLD]),
        "a turn has no known role": plain([says("narrator", "Hi"), TOLD]),
        "a turn cannot be read": plain([ASK, says("assistant", "<tool_call>tide Brest</tool_call>")]),
        "a result answers no call": plain([ASK, calls(TIDE), result(2, TIDE, "06:10"), TOLD]),
        "its tools cannot be read": {"messages": [ASK, TOLD], "tools": "[{"},
        "a user's turn is empty": plain([says("user", None), TOLD]),
        "it has no reply to learn from": plain([ASK]),
        "it has over 2,048 turns": plain([ASK, TOLD] * 1025),
        "it is a preference among rows": {"prompt": "Hi", "chosen": "Hello", "rejected": "No"},
        "the reply is empty": plain([ASK, says("assistant", None)]),
        "the reply comes before the user's first turn": plain([TOLD, ASK, TOLD]),
        "the reply calls a function that is not offered": plain([ASK, calls(sail), result(1, sail, "No."), TOLD]),
        "the arguments are not a JSON object": plain([ASK, calls(TIDE | {"arguments": '{"port": '})]),
        "the arguments do not fit the function's schema": plain([ASK, calls(TIDE | {"arguments": {"port": 3}})]),
    }
    summary, rows = imported(plain([ASK, TOLD]), *records.values())
    assert summary.dropped_trees + summary.dropped == dict.fromkeys(records, 1)
    assert [reply for _, reply in rows] == ["At 06:10."] * 3
    for number, reason in enumerate(records, 2):
        assert summary.first[reason].startswith(f"{tmp_path}/data.jsonl: entry {number}")


def test_sources_give_the_tools_of_rows_that_have_none_and_join_a_suite_s(imported, tmp_path):
    spec = {"openapi": "3.0.0", "servers": [{"url": "http://127.0.0.1:9"}]}
    spec["paths"] = {"/boats": {"get": {"operationId": "list_boats"}}}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    bare, sources = {"messages": [ASK, calls(TIDE)]}, {"tools": scripted.tide, "openapi": tmp_path / "spec.json"}
    rows = imported(bare, bare | {"tools": ["tide"]}, bare | {"tools": TOOLS}, **sources)[1]
    assert ["list_boats" in prompt for prompt, _ in rows] == [True, False, False]
    preprocess(task="maths", task_cases=1, output_file=tmp_path / "suite.jsonl", **sources)
    assert all(name in next(read_rows(str(tmp_path / "suite.jsonl"))).prompt for name in ("list_boats", "tide", "add"))


def test_the_pack_has_the_system_text_that_all_conversations_share(imported, tmp_path):
    def opening(*records, system=""):
        imported(*records)
        return read_header(str(tmp_path / "rows.jsonl")).pack.opening("Hi", "", system)[0].content

    shared = MESSAGES[0]["content"]
    assert opening(plain(MESSAGES)) == opening(plain(MESSAGES), system=shared) == shared
    assert opening(plain(MESSAGES), plain(PARALLEL)) == "Hi"


def test_a_shared_system_text_may_have_half_a_character(tmp_path):
    data = DataSet([save(tmp_path / "data.json", plain([says("system", "Ahoy \ud83d"), ASK, TOLD]))])
    assert "Ahoy ?" in data.plan(ModelSettings(), own_wording=False).pack.identity()


def test_nothing_past_the_limit_is_read(tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps(plain(MESSAGES)) + "\nbroken")
    assert preprocess(data_path=tmp_path / "data.jsonl", limit=1, dry_run=True).written == 4


def test_the_toolllama_format_gets_finish_and_the_envelope(imported):
    *_, (prompt, reply) = imported(plain(MESSAGES[:5]), format="toolllama")[1]
    assert prompt.count("Be a pilot") == 1 and 'Function: {"error": "", "response": {"high": "06:10"}}' in prompt
    assert reply.endswith('Action: Finish\nAction Input: {"return_type": "give_answer", "final_answer": "At 06:10."}')


@pytest.mark.parametrize(
    ("given", "schema", "required"),
    [
        ({"type": "str"}, {"type": "string"}, True),
        ({"type": "str", "default": "Oban"}, {"type": "string", "default": "Oban"}, False),
        ({"type": "bool, optional"}, {"type": "boolean"}, False),
        ({"type": "int, optional, default=100"}, {"type": "integer", "default": 100}, False),
        ({"type": "string", "required": False}, {"type": "string"}, False),
        ({"type": "List[Union[int, float]]"}, {"type": "array", "items": {"type": "number"}}, True),
        ({"type": "Tuple[float, float]"}, {"type": "array", "items": {"type": "number"}}, True),
        ({"type": "Optional[Dict[str, Any]]"}, {"type": "object"}, False),
        ({"type": "int | str"}, {"anyOf": [{"type": "integer"}, {"type": "string"}]}, True),
        ({"type": "Callable[[float], float]"}, {"type": "string"}, True),
        ({"type": "exit()"}, {}, True),
    ],
)
@pytest.mark.parametrize("name", ["type", "properties"])
def test_xlam_s_parameters_become_json_schema(given, schema, required, name):
    wanted = {"type": "object", "properties": {name: schema}, "required": [name] * required}
    assert read_tool({"name": "f", "parameters": {name: given}}).parameters == wanted


def test_a_system_text_keeps_all_but_its_tools_and_what_it_says_about_tags():
    lines = "\n".join(map(json.dumps, TOOLS))
    text = f"Be brief.\n\n# Tools\n\nSee the <tools></tools> tags:\n<tools>\n{lines}\n</tools>\n\nNever guess."
    assert split_system(text) == ("Be brief.\nNever guess.", lines + "\n")
    assert split_system("<tools>[]</tools> Call within <tool_call></tool_call> tags. Be kind.") == ("Be kind.", "[]")
    assert split_system("Say <tools> twice.") == ("Say <tools> twice.", "")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"task": "maths"}, "cannot be given with"),
        ({"only_passed": True}, "is for searched trees"),
        ({"pairs": True}, "1 dropped: it has no rejected reply, as in .*entry 1"),
        ({"layout": "messages", "format": "xlam"}, "leaves the format to the trainer"),
    ],
)
def test_bad_settings_are_refused(imported, settings, cause):
    with pytest.raises(InputError, match=cause):
        imported(plain(MESSAGES), **settings)
