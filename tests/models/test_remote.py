import json
import re

import pytest

import engine
from engine.models.remote.chat import alias
from engine.models.remote.replies import read_message
from tests.support.servers import KEY, chat_reply, error, tool_call

FINISH = '{"return_type": "give_answer", "final_answer": "06:10"}'
DONE = chat_reply(tool_calls=[tool_call("Finish", FINISH)])
STEP = chat_reply(tool_calls=[tool_call("tide", '{"port": "Brest"}')])


def test_chat_sends_tools_and_counts_tokens(ask):
    record, answer, server = ask(chat_reply(tool_calls=[tool_call("tide", '{"port": "6\\" nail"}')]), DONE)
    assert server.paths[0] == "/v1/chat/completions"
    assert server.headers[0]["Authorization"] == f"Bearer {KEY}"
    assert [tool["function"]["name"] for tool in server.bodies[0]["tools"]] == ["tide", "depth"]
    assert "temperature" not in server.bodies[0]
    assert server.bodies[1]["messages"][-1]["content"] == 'high at 6" nail'
    counts = record.counts
    assert (counts.prompt_tokens, counts.cached_tokens, counts.completion_tokens) == (60, 40, 10)
    assert answer["win"] and answer["answer_generation"]["total_tokens"] == 70


def test_odd_arguments_and_ids_give_a_valid_history(ask):
    calls = [
        tool_call("tide", {"port": "Brest"}, id=""),
        tool_call("tide", "", id="a"),
        tool_call("tide", '{"port": "Ob', id="a"),
        {"function": {"name": "no such.tool", "arguments": None}},
    ]
    replies = chat_reply(tool_calls=calls), chat_reply(content="Hm.", tool_calls=None), DONE
    record, _, server = ask(*replies, protocol="finish")
    _, _, sent, *results, thought, nudge = server.bodies[2]["messages"]
    assert [json.loads(c["function"]["arguments"]) for c in sent["tool_calls"]] == [{"port": "Brest"}, {}, {}, {}]
    ids = [c["id"] for c in sent["tool_calls"]]
    assert len(set(ids)) == 4 and [r["tool_call_id"] for r in results] == ids
    assert re.fullmatch(r"[\w-]+", sent["tool_calls"][3]["function"]["name"])
    for result, text in zip(results, ["high at Brest", "required", "parse error", "No such function"], strict=True):
        assert text in result["content"]
    assert thought == {"role": "assistant", "content": "Hm."} and nudge["role"] == "user"
    assert (record.counts.malformed, record.counts.invalid_calls, record.counts.invented_calls) == (1, 1, 1)


def test_names_that_the_api_refuses_get_reversible_aliases(ask):
    def named(name):
        def function() -> str:
            return name[-1]

        function.__name__ = name
        return function

    def call_all(body):
        names = [tool["function"]["name"] for tool in body["tools"]]
        assert len(set(names)) == 3 and all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name) for name in names)
        return DONE if len(body["messages"]) > 1 else chat_reply(tool_calls=[tool_call(n, "{}") for n in names[:3]])

    names = ["x" * 70 + "1", "x" * 70 + "2", "marée"]
    _, answer, server = ask(call_all, tools=list(map(named, names)))
    assert [m["content"] for m in server.bodies[1]["messages"][2:]] == ["1", "2", "e"]
    assert [node["description"] for node in answer["trys"][0]["chain"][:6:2]] == names


def test_a_dotted_name_is_aliased_apart_from_its_look_alike():
    assert alias("a_b") == "a_b" != alias("a.b")
    message = read_message({"tool_calls": [tool_call(alias("a.b"), "{}")]}, {alias("a.b"): "a.b"})
    assert message.calls[0].name == "a.b"


def test_too_many_tools_are_refused_before_any_request(ask):
    apis = [
        {"category_name": "C", "tool_name": "t", "api_name": f"a{i}", "required_parameters": []} for i in range(129)
    ]
    with pytest.raises(engine.InputError, match=r"query 0: .*128.*retriever"):
        ask(DONE, query={"query": "q", "api_list": apis})


def test_legacy_functions(ask):
    call = chat_reply(content="Look.", function_call={"name": "tide", "arguments": '{"port": "Brest"}'})
    record, _, server = ask(
        call, chat_reply(function_call={"name": "Finish", "arguments": FINISH}), legacy_functions=True
    )
    assert "tools" not in server.bodies[0] and server.bodies[0]["functions"][0]["name"] == "tide"
    sent, result = server.bodies[1]["messages"][1:]
    assert (sent["content"], sent["function_call"]["name"], result["role"]) == ("Look.", "tide", "function")
    assert record.final_answer == "06:10"


def test_completions_with_a_format(ask):
    def text(reply):
        return {"choices": [{"text": reply, "finish_reason": "stop"}]}

    first = 'Thought: Look.\nAction: tide\nAction Input: {"port": "Brest"}'
    replies = text(first), text(f"Thought: \nAction: Finish\nAction Input: {FINISH}")
    record, _, server = ask(*replies, backbone_model="davinci", chatgpt_model="served")
    assert server.paths[0] == "/v1/completions" and server.bodies[0]["model"] == "served"
    assert server.bodies[1]["prompt"].startswith(server.bodies[0]["prompt"] + first)
    assert record.final_answer == "06:10"


def test_max_completion_tokens_from_then_on(ask):
    refusal = error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    _, _, server = ask(refusal, STEP, DONE)
    assert [("max_tokens" in body, "max_completion_tokens" in body) for body in server.bodies] == [
        (True, False),
        (False, True),
        (False, True),
    ]


def test_passing_failures_are_retried_with_backoff(ask, pauses):
    busy = error(429, "slow down", {"Retry-After": "9"})
    record, _, _ = ask(busy, error(503, "busy"), (200, b"<html>", {}), DONE)
    assert record.status == "answered"
    assert pauses[0] == 9 and 0.75 <= pauses[1] <= 1 and 1.5 <= pauses[2] <= 2


def test_an_outage_fails_the_query_and_keeps_the_key_out(ask, pauses, tmp_path):
    record, _, server = ask(error(500, f"bad day for {KEY}"), max_retries=2)
    assert (record.status, len(server.bodies)) == ("failed", 3)
    assert "HTTP 500" in record.error
    assert not any(KEY.encode() in file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())


def test_a_refused_request_is_not_retried(ask):
    record, _, server = ask(error(404, "no such model"))
    assert "no such model" in record.error and len(server.bodies) == 1


def test_the_pool_passes_over_limited_and_dead_keys(ask, tmp_path):
    (tmp_path / "pool.json").write_text(json.dumps([{"api_key": k, "organization": "org"} for k in "abcd"]))
    replies = error(429, "limit", {"Retry-After": "100"}), error(401, "revoked"), *[STEP] * 3, DONE
    record, _, server = ask(*replies, api_pool_file=tmp_path / "pool.json", openai_key=None)
    assert record.status == "answered"
    assert "".join(headers["Authorization"][-1] for headers in server.headers) == "abcdcd"
    assert server.headers[0]["OpenAI-Organization"] == "org"


def test_a_server_side_overflow_drops_old_steps(ask):
    def narrow(body):
        if len(body["messages"]) > 4:
            return error(400, "too long", code="context_length_exceeded")
        return (
            DONE if "left out" in body["messages"][0]["content"] else chat_reply(tool_calls=[tool_call("tide", "{}")])
        )

    record, _, server = ask(narrow)
    assert (record.status, record.counts.trimmed_prompts) == ("answered", 1)
    assert server.bodies[-1]["messages"][0]["content"].startswith("When?")
