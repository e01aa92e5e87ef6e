"""Chat endpoints as they really are: their rules, their refusals, and what they leave in the text."""

import asyncio
import json
from itertools import pairwise

import pytest
from jsonschema import Draft202012Validator

import engine
from engine.core.tools import Binding
from engine.data.preprocess import preprocess
from engine.data.rows import read_rows
from engine.inference.plan import Settings
from engine.models.loading import build_model
from engine.models.plan import plan_model
from engine.models.remote.chat import acceptable
from engine.tools.replay import Simulator
from tests.support import scripted
from tests.support.searching import toolbox
from tests.support.servers import chat_reply, error, in_turn, tool_call

DFS = "DFS_woFilter_w2"
BREST = tool_call("tide", '{"port": "Brest"}')
STEP, SAID = chat_reply(tool_calls=[BREST]), chat_reply(content="High tide is at 06:10.")
GIVE_UP = chat_reply(tool_calls=[tool_call("give_up", "{}")])
NO_TEMPERATURE = error(400, "Unsupported value: 'temperature' does not support 0.3. Only the default (1) is supported.")


def roles(body):
    return [message["role"] for message in body["messages"]]


def test_a_call_and_then_prose_is_answered_in_two_requests(ask):
    record, answer, server = ask(STEP, SAID, query={"query": "When?", "expected": "06:10"})
    assert (record.status, record.final_answer, record.solved) == ("answered", "High tide is at 06:10.", True)
    assert list(map(roles, server.bodies)) == [["user"], ["user", "assistant", "tool"]]
    assert server.bodies[1]["messages"][-1]["content"] == "high at Brest"
    assert server.bodies[0].keys() == {"model", "messages", "tools", "max_tokens", "seed"}
    assert answer["win"] and "Finish" not in json.dumps(server.bodies)


@pytest.mark.parametrize(("given", "sent"), [("I look it up.\n", "I look it up."), ("\n\n", None)])
def test_the_line_break_before_a_call_does_not_go_back_as_text(ask, given, sent):
    _, _, server = ask(chat_reply(content=given, tool_calls=[BREST]), SAID)
    assert server.bodies[1]["messages"][1]["content"] == sent


def test_a_providers_own_fields_go_back_unchanged(ask):
    signed = BREST | {"id": "theirs", "extra_content": {"google": {"thought_signature": "s1"}}}
    own = {"reasoning_content": "Look it up.", "reasoning_details": [{"id": "theirs", "data": "x"}]}

    def strict(body):
        if len(body["messages"]) == 1:
            return chat_reply(tool_calls=[signed], **own)
        _, sent, result = body["messages"]
        whole = sent["tool_calls"] == [signed] and own.items() <= sent.items() and result["tool_call_id"] == "theirs"
        return SAID if whole else error(400, "Function call is missing a thought_signature")

    record, _, server = ask(strict)
    assert (record.status, len(server.bodies)) == ("answered", 2)


def test_fields_that_a_server_gives_and_will_not_take_back_are_left_out(ask):
    def strict(body):
        if any("reasoning" in message for message in body["messages"]):
            return error(400, "'messages.1': property 'reasoning' is unsupported")
        return SAID if len(body["messages"]) > 3 else chat_reply(tool_calls=[BREST], reasoning="Look.")

    record, _, server = ask(strict)
    assert (record.status, len(server.bodies)) == ("answered", 4)


@pytest.mark.parametrize(
    "refusal",
    [error(400, "Unexpected role 'user' after role 'tool'"), error(500, "Conversation roles must alternate")],
)
def test_a_hint_is_folded_into_a_turn_that_is_allowed(ask, refusal):
    replies = in_turn(STEP, chat_reply(tool_calls=[tool_call("depth", '{"metres": 1}')]), GIVE_UP, GIVE_UP, SAID)

    def strict(body):
        return refusal if {("tool", "user"), ("user", "user")} & set(pairwise(roles(body))) else replies(body)

    record, _, server = ask(strict, method=DFS)
    assert (record.status, record.counts.model_calls, len(server.bodies)) == ("answered", 5, 6)
    below, at_root = server.bodies[4]["messages"][-1], server.bodies[5]["messages"][-1]
    assert below["role"] == "tool" and below["content"].startswith("high at Brest\n\nEarlier attempts")
    assert at_root["role"] == "user" and at_root["content"].startswith("When?\n\nEarlier attempts")


def test_several_calls_become_turns_for_a_server_that_takes_one(ask):
    def strict(body):
        if any(len(message.get("tool_calls", ())) > 1 for message in body["messages"]):
            return error(400, "This model only supports single tool-calls at once!")
        return SAID if len(body["messages"]) > 1 else chat_reply(tool_calls=[BREST, BREST])

    record, _, server = ask(strict)
    assert record.status == "answered" and roles(server.bodies[-1]) == ["user", *["assistant", "tool"] * 2]


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call><function=tide><parameter=port>Brest</parameter></function></tool_call>",
        '<|python_tag|>{"name": "tide", "parameters": {"port": "Brest"}}',
        '<tool_call>[{"name": "tide", "arguments": {"port": "Brest"}}]</tool_call>',
        "[tide(port='Brest')]",
        '```json\n{"name": "tide", "arguments": {"port": "Brest"}}\n```',
        '<think>Or <tool_call>{"name": "depth"}</tool_call>?</think>[TOOL_CALLS]tide[ARGS]{"port": "Brest"}',
    ],
)
def test_a_call_left_in_the_text_is_run(ask, text):
    record, _, server = ask(chat_reply(content=text), SAID)
    assert (record.final_answer, record.counts.tool_calls) == ("High tide is at 06:10.", 1)
    _, sent, result = server.bodies[1]["messages"]
    assert (sent["content"], sent["tool_calls"][0]["function"], result["content"]) == (
        None,
        BREST["function"],
        "high at Brest",
    )


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call><function=tide><parameter=port>Brest",
        "<function=tide>{}</function>",
        "[tide('Brest')]",
        'I will call {"name": "tide", "arguments": {"port": "Brest"}} now.',
        "",
    ],
)
def test_a_call_that_cannot_be_read_is_never_the_answer(ask, text):
    record, _, server = ask(chat_reply(content=text), SAID)
    assert (record.final_answer, record.counts.malformed, record.counts.tool_calls) == ("High tide is at 06:10.", 1, 0)
    assert roles(server.bodies[1])[-1] == "user"


@pytest.mark.parametrize("text", ['{"name": "Tern", "parameters": {"length": 14}}', "[max(a=1)]", "Since 3 < 4, [1]."])
def test_text_that_names_no_tool_is_the_answer(ask, text):
    assert ask(chat_reply(content=text))[0].final_answer == text


@pytest.mark.parametrize(
    "message",
    [
        {"content": "<think>I know this.</think>06:10"},
        {"content": "I know this.\n</think>\n\n06:10"},
        {"content": "06:10", "reasoning_content": "I know this."},
        {"content": [{"type": "thinking", "thinking": [{"text": "I know this."}]}, {"type": "text", "text": "06:10"}]},
    ],
)
def test_reasoning_is_not_the_answer_in_records_or_rows(ask, message, tmp_path):
    record, answer, _ = ask(chat_reply(**message))
    assert record.final_answer == "06:10" and answer["trys"][0]["chain"][0]["reasoning"] == "I know this."
    preprocess(tool_data_dir=tmp_path / "run", output_file=tmp_path / "rows.jsonl")
    assert [row.reply for row in read_rows(str(tmp_path / "rows.jsonl"))] == ["06:10"]


def test_a_model_that_reasons_gets_its_budget(ask):
    spent = chat_reply("length", content=None, reasoning_content="Hm, hm")
    record, _, server = ask(spent, STEP, SAID, max_reasoning_tokens=3000)
    assert record.status == "answered" and [body["max_tokens"] for body in server.bodies] == [1024, 4024, 4024]


def test_the_switch_is_sent_in_each_form_that_the_server_takes(ask):
    refusal = error(400, "Unrecognized request argument supplied: chat_template_kwargs")
    _, _, server = ask(refusal, SAID, reasoning=False)
    assert server.bodies[0]["chat_template_kwargs"]["enable_thinking"] is False
    assert "chat_template_kwargs" not in server.bodies[1] and server.bodies[1]["reasoning_effort"] == "none"


def picky(reply):
    return lambda body: NO_TEMPERATURE if "temperature" in body else reply(body)


def test_a_refused_temperature_is_left_out_from_then_on(ask, serve, tmp_path):
    record, _, server = ask(picky(in_turn(STEP, SAID)), temperature=0.3)
    assert record.status == "answered" and ["temperature" in body for body in server.bodies] == [True, False, False]

    def verdict(body):
        function = body["tools"][0]["function"]
        field = next(name for name, schema in function["parameters"]["properties"].items() if "enum" in schema)
        return chat_reply(tool_calls=[tool_call(function["name"], json.dumps({field: "Solved", "reason": "Yes."}))])

    judge = {"judge_model": "judge", "base_url": serve(picky(verdict)).url, "local": True}
    assert engine.evaluate([tmp_path / "run"], output=tmp_path / "scores", **judge).queries[0].outcome == "solved"

    player = serve(picky(lambda body: chat_reply(tool_calls=[tool_call("respond", '{"response": {"at": "noon"}}')])))
    settings = Settings.load({"backbone_model": "chatgpt_function", "base_url": player.url})
    simulator = Simulator(build_model(plan_model(settings)))
    played = asyncio.run(simulator.reply(Binding(toolbox().tools[0], "python", ("tide",)), {}, [], "key"))
    assert json.loads(played.text)["response"] == {"at": "noon"}


def test_a_temperature_out_of_range_is_the_users_to_correct(ask):
    record, _, _ = ask(error(400, "temperature must be between 0 and 2"), SAID, temperature=3)
    assert record.status == "failed" and "between 0 and 2" in record.error


@pytest.mark.parametrize(
    "message", [{"content": ""}, {"content": None, "reasoning_content": "Hm"}, {"content": "<think>Hm"}]
)
def test_an_empty_reply_at_the_limit_fails_and_advises_more_tokens(ask, message):
    record, _, _ = ask(chat_reply("length", **message))
    assert record.status == "failed" and "raise --max_new_tokens" in record.error


@pytest.mark.parametrize(
    "broken",
    [
        chat_reply("error", content="Half an ans"),
        {"choices": [{"message": None, "finish_reason": "stop"}]},
        {"error": {"message": "upstream is down", "code": 502}},
    ],
)
def test_an_error_inside_a_200_is_an_outage(ask, pauses, broken):
    record, _, server = ask(broken, max_retries=2)
    assert (record.status, len(server.bodies)) == ("failed", 3)
    assert ask(broken, SAID)[0].status == "answered"


def test_a_403_fails_only_its_own_query(serve, tmp_path):
    server = serve(lambda body: error(403, "flagged") if "bad" in body["messages"][0]["content"] else SAID)
    settings = {"backbone_model": "chatgpt_function", "base_url": server.url, "tools": [scripted.tide], "num_thread": 1}
    run = engine.infer(["One.", "A bad one.", "Three."], output_answer_file=tmp_path, local=True, **settings)
    assert [record.status for record in run.records] == ["answered", "failed", "answered"]
    assert "flagged" in run.records[1].error and len(server.bodies) == 3


def test_googles_words_for_an_overflow(ask):
    full = error(400, "The input token count (9000) exceeds the maximum number of tokens allowed (8192).")
    record, _, _ = ask(STEP, STEP, full, SAID)
    assert (record.status, record.counts.trimmed_prompts) == ("answered", 1)


@pytest.mark.parametrize(("context", "truncated"), [(250, 2), (9000, 0)])
def test_a_prompt_that_stops_growing_is_reported_as_truncated(cli, serve, tmp_path, context, truncated):
    def shortening(body):
        reply = STEP if len(body["messages"]) < 7 else SAID
        return reply | {"usage": {"prompt_tokens": min(100 * len(body["messages"]), context)}}

    flags = "--backbone_model", "chatgpt_function", "--base_url", serve(shortening).url, "--tools", scripted.__file__
    _, out, err = cli("infer", "--question", "When?", *flags, "--output_answer_file", tmp_path, "--local", "--json")
    assert json.loads(out)["truncated_prompts"] == truncated
    assert ("The server truncated 2 prompts" in err) == bool(truncated)


def test_a_schema_is_sent_in_a_form_that_openai_accepts(ask):
    def stops(ports: list) -> int:
        return len(ports)

    _, _, server = ask(SAID, tools=[stops])
    assert server.bodies[0]["tools"][0]["function"]["parameters"]["properties"]["ports"]["items"] == {}
    by_name = {"properties": {"day": {"type": "string"}, "port": {"type": "string"}}, "required": ["day", "port"]}
    by_place = {"properties": {"day": {"type": "integer"}, "at": {"type": "array"}}, "required": ["at", "day"]}
    sent = acceptable({"anyOf": [by_name, {"$ref": "#/$defs/place"}], "$defs": {"place": by_place}})
    assert (sent["type"], sent["required"], "anyOf" in sent) == ("object", ["day"], False)
    assert sent["properties"]["at"] == sent["$defs"]["place"]["properties"]["at"] == {"type": "array", "items": {}}
    assert all(map(Draft202012Validator(sent).is_valid, [{"day": "Monday", "port": "Oban"}, {"day": 1, "at": [5, 6]}]))
    plain = {"properties": {"type": {"type": "string", "default": {"type": "array"}}}, "type": "object"}
    assert json.dumps(acceptable(plain)) == json.dumps(plain)
