import json
import select
import socket
from contextlib import contextmanager

import openai
import pytest
import transformers

from engine import Call
from engine.core.errors import ContextOverflow, Outage
from engine.formats.dialects import HERMES
from engine.tasks.demo import SETTINGS
from tests.support.scripted import Script, answer, call, give_up, reply
from tests.support.serving import command, metric, service
from tests.support.tiny import plain_model

AGENT = "toolgrove-agent"
ASKED = [{"role": "user", "content": "High tide at Brest?"}]


def tool(name, **properties):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"type": "function", "function": {"name": name, "parameters": parameters | {"required": list(properties)}}}


TOOLS = [tool("tide", port="string"), tool("depth", metres="number")]


def official(client):
    return openai.OpenAI(base_url=f"{str(client.base_url).rstrip('/')}/v1", api_key="none", max_retries=0)


@contextmanager
def scripted(*replies, **settings):
    model = Script(*replies)
    with service(model, **settings) as client:
        yield official(client), model.requests


def complete(api, streamed, **request):
    if not streamed:
        return api.chat.completions.create(**request)
    with api.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        return stream.get_final_completion()


def exchange(api, streamed, model, messages, tools, result):
    """A call, its result, and the answer: what a client does. Returns the two completions."""
    first = complete(api, streamed, model=model, messages=messages, tools=tools, temperature=0)
    message = first.choices[0].message
    results = [{"role": "tool", "tool_call_id": each.id, "content": result} for each in message.tool_calls]
    history = [*messages, message.model_dump(), *results]
    return first, complete(api, streamed, model=model, messages=history, tools=tools, temperature=0)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_calling_exchange(streamed):
    calls = reply(call("tide", port="Brest"), call("depth", metres=2), thought="Both.")
    with scripted(calls, answer("At noon.")) as (api, requests):
        first, second = exchange(api, streamed, "model", ASKED, TOOLS, "noon")
    made = first.choices[0].message.tool_calls
    assert [(each.function.name, each.function.arguments) for each in made] == [
        ("tide", '{"port": "Brest"}'),
        ("depth", '{"metres": 2}'),
    ]
    assert (first.choices[0].finish_reason, first.usage.total_tokens) == ("tool_calls", 12)
    last = second.choices[0]
    assert (last.finish_reason, last.message.content, last.message.tool_calls) == ("stop", "At noon.", None)
    assert [message.answers.name for message in requests[1].messages[3:]] == ["tide", "depth"]
    assert requests[0].session == requests[1].session


@pytest.mark.parametrize("streamed", [False, True])
def test_the_real_model_completes_an_exchange(real, streamed):
    asked = [{"role": "user", "content": "How much is a ladder?"}]
    tools = [tool("get_price", item="string"), tool("get_stock", item="string")]
    first, second = exchange(real, streamed, real.models.list().data[0].id, asked, tools, "87")
    [made] = first.choices[0].message.tool_calls
    assert (made.function.name, json.loads(made.function.arguments)) == ("get_price", {"item": "ladder"})
    assert second.choices[0].finish_reason == "stop" and "87" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > 0.8 * second.usage.prompt_tokens


@pytest.mark.parametrize("text", ["Hello!", "What is the weather in Oban?"])
def test_the_real_model_replies_as_plain_generate_does(real, text):
    asked, tools = [{"role": "user", "content": text}], [tool("weather", city="string")]
    function = {"name": "weather", "description": "The weather now.", "parameters": tools[0]["function"]["parameters"]}
    tools[0]["function"] = function
    words = transformers.AutoTokenizer.from_pretrained(SETTINGS["model_path"])
    prompt = words.apply_chat_template(asked, tools=tools, add_generation_prompt=True, return_tensors="pt")
    output = plain_model(SETTINGS["model_path"]).generate(**prompt, max_new_tokens=60)
    plain = words.decode(output[0, prompt.input_ids.shape[1] : -1])
    made = real.chat.completions.create(model=real.models.list().data[0].id, messages=asked, tools=tools)
    message = made.choices[0].message
    calls = [Call(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
    assert (message.content or HERMES.write(calls)) == plain
    assert (made.usage.prompt_tokens, bool(calls)) == (prompt.input_ids.shape[1], "Oban" in text)


def test_the_real_model_never_fetches_a_schemas_reference(real):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        tools = [tool("get_price", item="string")]
        reference = f"http://127.0.0.1:{listener.getsockname()[1]}/item.json"
        tools[0]["function"]["parameters"]["properties"]["item"] = {"$ref": reference}
        with pytest.raises(openai.BadRequestError, match="has no grammar"):
            real.chat.completions.create(
                model=real.models.list().data[0].id, messages=ASKED, tools=tools, tool_choice="required"
            )
        assert select.select([listener], [], [], 0)[0] == []


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    flags = "--model_path", SETTINGS["model_path"]
    with command(tmp_path_factory.mktemp("real"), "serve", "--local", *flags, seconds=900) as client:
        yield official(client)


@pytest.mark.parametrize(
    ("choice", "offered"),
    [
        ("auto", ["tide", "depth", "Finish"]),
        ("required", ["tide", "depth"]),
        ({"type": "function", "function": {"name": "depth"}}, ["depth"]),
        ("none", []),
    ],
)
def test_tool_choice_decides_what_the_model_can_call(choice, offered):
    with scripted(reply(call("depth", metres=1), call("depth", metres=2), thought="Hm.")) as (api, requests):
        made = api.chat.completions.create(
            model="model", messages=ASKED, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False
        )
    assert [each.name for each in requests[0].tools] == offered
    assert len(made.choices[0].message.tool_calls or ()) == bool(offered)


def test_a_client_with_its_own_finish_gets_it_back_and_keeps_its_wording():
    with scripted(give_up()) as (api, requests):
        made = api.chat.completions.create(model="model", messages=ASKED, tools=[*TOOLS, tool("Finish")])
    assert made.choices[0].message.tool_calls[0].function.name == "Finish"
    assert [message.content for message in requests[0].messages] == ["High tide at Brest?"]


def test_plain_text_with_stops_limits_and_seeds():
    replies = reply(thought="one. two"), reply(thought="one", cut=True)
    with scripted(*replies, max_new_tokens=64) as (api, requests):
        parts = [{"role": "user", "content": [{"type": "text", "text": "Count"}, {"type": "text", "text": "."}]}]
        stopped = api.chat.completions.create(model="model", messages=parts, stop=".", max_tokens=9999, seed=3)
        cut = api.chat.completions.create(model="model", messages=parts, max_completion_tokens=1, seed=3, top_p=1)
    assert [(r.choices[0].message.content, r.choices[0].finish_reason) for r in (stopped, cut)] == [
        ("one", "stop"),
        ("one", "length"),
    ]
    assert [(request.max_tokens, request.messages[0].content) for request in requests] == [
        (64, "Count."),
        (1, "Count."),
    ]
    assert requests[0].seed == requests[1].seed


def test_what_cannot_be_served_is_refused_in_openais_shape():
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///picture.png"}}]}]
    broken = {"type": "function", "function": {"name": "f", "parameters": {"properties": 3}}}
    cases = {
        "messages.0.content": {"messages": image},
        "no earlier call": {"messages": [*ASKED, {"role": "tool", "tool_call_id": "x", "content": ""}]},
        "must be the user's": {"messages": [{"role": "assistant", "content": "Hi."}]},
        "not a JSON Schema": {"tools": [broken]},
        "same name": {"tools": TOOLS * 2},
        "not among the tools": {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}},
        "n: ": {"n": 33},
        "response_format: only a local": {"response_format": {"type": "json_object"}},
        "logprobs: only a local": {"logprobs": True},
        "top_logprobs: ": {"top_logprobs": 2},
        "frequency_penalty: ": {"frequency_penalty": 0.5},
        "logit_bias.7: ": {"logit_bias": {"7": -100}},
        "store: ": {"store": True},
        "prediction: ": {"prediction": {"type": "content", "content": "Noon."}},
        "top_k: ": {"extra_body": {"top_k": 3}},
        "search: ": {"extra_body": {"search": {"top_k": 3}}},
        "function_call: ": {"messages": [*ASKED, {"role": "assistant", "function_call": {"name": "f"}}]},
        "top_p: the agent": {"model": AGENT, "top_p": 0.5},
        "its own tools": {"model": AGENT, "tools": TOOLS},
        "method: ": {"model": AGENT, "extra_body": {"search": {"method": "CoT@99"}}},
    }
    with scripted() as (api, _):
        for cause, fields in cases.items():
            with pytest.raises(openai.BadRequestError) as refused:
                api.chat.completions.create(**{"model": "model", "messages": ASKED} | fields)
            assert cause in refused.value.body["message"]
        with pytest.raises(openai.NotFoundError, match="use model or toolgrove-agent"):
            api.chat.completions.create(model="../other/weights", messages=ASKED)


def test_the_models_errors_keep_their_status_even_in_a_stream():
    with scripted(ContextOverflow("too long"), Outage("down"), reply(thought="No.")) as (api, _):
        for status, code in [(400, "context_length_exceeded"), (502, None), (502, None)]:
            with pytest.raises(openai.APIStatusError) as failed:
                api.chat.completions.create(
                    model="model", messages=ASKED, tools=TOOLS, tool_choice="required", stream=True
                )
            assert (failed.value.status_code, failed.value.code) == (status, code)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agent_is_a_model_over_several_turns(streamed):
    messages = [*ASKED, {"role": "assistant", "content": "Noon."}, {"role": "user", "content": "And at Oban?"}]
    with scripted(reply(call("tide", port="Oban")), answer("Dusk."), model_name="org/tuned") as (api, requests):
        assert [model.id for model in api.models.list()] == ["org/tuned", AGENT]
        assert api.models.retrieve("org/tuned").id == "org/tuned"
        made = complete(api, streamed, model=AGENT, messages=messages)
    message = made.choices[0].message
    assert (message.content, made.choices[0].finish_reason, made.usage.prompt_tokens) == ("Dusk.", "stop", 20)
    assert "high at Oban" in message.reasoning_content
    assert [turn.content for turn in requests[0].turns() if turn.role == "user"] == [
        m["content"] for m in messages[::2]
    ]


def test_a_failed_search_is_an_error_that_the_client_does_not_repeat():
    with service() as client:
        api = official(client).with_options(max_retries=2)
        for streamed in (False, True):
            with pytest.raises(openai.APIError, match="the endpoint refused"):
                complete(api, streamed, model=AGENT, messages=[{"role": "user", "content": "outage"}])
        assert metric(client, 'searches_total{stop="failed"}') == 2
