"""OpenAI's three APIs through the official SDK, with a tiny model on the real runtime."""

import json
import threading
from functools import partial
from itertools import groupby

import jsonschema
import openai
import pydantic
import pytest
import torch
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from engine.models.loading import build_model
from engine.models.local import runtime, scheduler
from engine.models.local.generation import advance_together
from engine.models.local.sampling import Sampler
from engine.models.plan import plan_model
from engine.models.settings import ModelSettings
from tests.support.processes import wait_until
from tests.support.scripted import answer, call, reply
from tests.support.serving import metric, service
from tests.support.tiny import plain_model, save_tiny, tokenizer
from tests.web.test_openai import AGENT, ASKED, TOOLS, complete, official, scripted

# The SDK marks `completions.create` as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
FLAT = [{"type": "function", **tool["function"]} for tool in TOOLS]
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Tromsø 😀 harbour"}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {"port": {"enum": ["Oban", "Brest"]}, "high": {"type": "boolean"}}}
SCHEMA |= {"required": ["port", "high"], "additionalProperties": False}
SHAPE = {"name": "tide", "schema": SCHEMA, "strict": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def client(path):
    settings = {"backbone_model": "toolllama", "model_path": path, "format": "hermes", "max_new_tokens": 1000}
    settings |= {"speculate": False, "cache_gb": 0.01, "max_parallel_calls": 1}
    with service(build_model(plan_model(ModelSettings.load(settings)), 1), model_name="model", **settings) as client:
        yield client


@pytest.fixture(scope="module")
def api(client):
    return official(client)


@pytest.fixture
def wanting(monkeypatch):
    """The model writes this text wherever no grammar holds. With `pause`, it waits before its last token."""

    def want(text, pause=None):
        class Wilful(Sampler):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self.script = [*tokenizer().encode(text), 2]

            def choose(self, logits, tokens, allowed):
                if pause and len(self.script) == 2:
                    assert pause.wait(20)
                return self.script.pop(0) if allowed is None else super().choose(logits, tokens, allowed)

        monkeypatch.setattr(runtime, "Sampler", Wilful)

    return want


def said(choice):
    message = choice.message
    calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
    return getattr(message, "reasoning_content", None), message.content, calls, choice.finish_reason


def events(client, route, **body):
    lines = client.post(route, json={"model": "model", "stream": True, **body}).text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_reasoning_text_and_arguments_come_before_the_reply_ends(api, wanting):
    wanting(f"<think>Tides turn.</think>Let me see.\n{CALL}", pause := threading.Event())
    asked, texts = {"model": "model", "messages": ASKED, "tools": TOOLS}, []
    with api.chat.completions.stream(**asked) as stream:
        for chunk in (event.chunk for event in stream if event.type == "chunk"):
            ChatCompletionChunk.model_validate(chunk.model_dump())
            texts += [each.function.arguments for each in chunk.choices[0].delta.tool_calls or ()]
            if "".join(texts).endswith("}"):
                pause.set()
        streamed = said(stream.get_final_completion().choices[0])
    assert streamed == ("Tides turn.", "Let me see.", [("tide", '{"port": "Tromsø 😀 harbour"}')], "tool_calls")
    assert streamed == said(api.chat.completions.create(**asked).choices[0]) and len(texts) > 4


@pytest.mark.parametrize("streamed", [False, True])
def test_the_grammar_finishes_a_call_that_went_wrong(api, wanting, streamed):
    wanting('Hm.\n<tool_call>\n{"name": "tide", "arguments": {"port": "Oban", "when": 3}}\n</tool_call>')
    made = complete(api, streamed, model="model", messages=ASKED, tools=TOOLS)
    assert said(made.choices[0])[1:3] == ("Hm.", [("tide", '{"port": "Oban"}')])


@pytest.mark.parametrize("streamed", [False, True])
def test_a_stop_ends_the_generation(api, wanting, streamed):
    wanting("One. Two. THE END of it, and much more after that.")
    made = complete(api, streamed, model="model", messages=ASKED, stop=["Three", ". THE END"], logprobs=True)
    assert said(made.choices[0])[1:] == ("One. Two", [], "stop") and made.usage.completion_tokens < 9
    assert "".join(each.token for each in made.choices[0].logprobs.content) == "One. Two"


def test_choices_differ_and_stream_to_what_they_are_whole(api, client):
    asked = {"model": "model", "messages": ASKED, "n": 3, "temperature": 1.5, "seed": 4, "max_tokens": 25}
    whole, streamed = api.chat.completions.create(**asked), ["", "", ""]
    for choice in (chunk["choices"][0] for chunk in events(client, "/v1/chat/completions", **asked)):
        streamed[choice["index"]] += choice["delta"].get("content", "")
    assert streamed == [choice.message.content for choice in whole.choices] and len(set(streamed)) == 3
    alone, greedy, narrow = (
        api.chat.completions.create(**asked | {"n": 1} | more) for more in ({}, {"temperature": 0}, {"top_p": 1e-6})
    )
    assert said(alone.choices[0]) == said(whole.choices[0]) != said(greedy.choices[0]) == said(narrow.choices[0])
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (alone.usage.prompt_tokens, 75)


@pytest.mark.parametrize("advance", [scheduler.advance_all, advance_together])
def test_logprobs_are_the_models_own(api, path, monkeypatch, advance):
    monkeypatch.setattr(scheduler, "advance_all", advance)
    made = api.completions.create(model="model", prompt="The tide", max_tokens=3, logprobs=2, temperature=0).choices[0]
    with torch.no_grad():
        best = plain_model(path)(torch.tensor([tokenizer().encode("The tide")])).logits[0, -1].log_softmax(0).topk(2)
    expected = {tokenizer().decode([token]): float(value) for value, token in zip(*best, strict=True)}
    assert made.logprobs.top_logprobs[0] == pytest.approx(expected, abs=1e-3)
    assert "".join(made.logprobs.tokens) == made.text and made.logprobs.text_offset[0] == len("The tide")


def test_tokens_that_share_a_character_keep_their_names_and_places(api, wanting):
    wanting("𝄞 tide")
    scores = api.completions.create(model="model", prompt="A", logprobs=0).choices[0].logprobs
    assert "".join(scores.tokens) == r"\xf0\x9d\x84\x9e tide"
    assert scores.text_offset == [1] * (len(scores.tokens) - 1) + [2]


def test_completions_go_on_from_each_prompt(api):
    asked = {"model": "model", "prompt": ["The tide", "A ferry"], "n": 2, "temperature": 1, "seed": 1, "echo": True}
    whole, streamed = api.completions.create(**asked), [""] * 4
    for chunk in api.completions.create(**asked, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [choice.text for choice in whole.choices] and len(set(streamed)) == 4
    assert [text[:7] for text in streamed] == ["The tid", "The tid", "A ferry", "A ferry"]
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (64, "length")


@pytest.mark.parametrize("streamed", [False, True])
def test_an_answer_fits_its_schema_and_a_call_comes_first(api, wanting, streamed):
    asked = {"model": "model", "messages": ASKED, "response_format": {"type": "json_schema", "json_schema": SHAPE}}
    wanting("No JSON here.")
    for more in ({}, {"tools": TOOLS}):
        jsonschema.validate(json.loads(complete(api, streamed, **asked, **more).choices[0].message.content), SCHEMA)
    wanting(f"Let me see.\n{CALL}")
    assert said(complete(api, streamed, **asked, tools=TOOLS).choices[0])[1::2] == (None, "tool_calls")


def test_an_object_is_json_even_if_it_is_cut_and_its_tokens_are_scored(api):
    create = partial(api.chat.completions.create, model="model", messages=ASKED, max_tokens=6)
    assert isinstance(json.loads(create(response_format={"type": "json_object"}).choices[0].message.content), dict)
    shaped = {"type": "json_schema", "json_schema": SHAPE}
    made = create(response_format=shaped, logprobs=True, top_logprobs=3).choices[0]
    assert json.loads(made.message.content).keys() == {"port", "high"} and made.finish_reason == "length"
    assert made.message.content.encode().startswith(b"".join(bytes(each.bytes) for each in made.logprobs.content))
    assert [len(each.top_logprobs) for each in made.logprobs.content] == [3] * 6


def test_a_client_that_leaves_cancels_its_generation(client, wanting, monkeypatch):
    wanting("One. Two. Three.", pause := threading.Event())
    made, prepare = [], runtime.LocalRuntime._prepare
    monkeypatch.setattr(runtime.LocalRuntime, "_prepare", lambda *given: made.append(prepare(*given)) or made[-1])
    with client.stream(
        "POST", "/v1/completions", json={"model": "model", "prompt": "Count.", "stream": True}
    ) as stream:
        assert "One" in next(stream.iter_lines())
    wait_until(lambda: made[0].future.cancelled() and metric(client, "queue_running") == 0, 15)
    pause.set()


def respond(api, streamed, **request):
    if not streamed:
        return api.responses.create(**request)
    with api.responses.stream(**request) as stream:
        return stream.get_final_response()


@pytest.mark.parametrize("streamed", [False, True])
def test_an_exchange_in_responses(streamed):
    calls = reply(call("tide", port="Brest"), call("depth", metres=2), thought="Both.")
    with scripted(calls, answer("At noon."), answer("Dusk.")) as (api, requests):
        first = respond(api, streamed, model="model", input=ASKED[0]["content"], tools=FLAT, instructions="Be brief.")
        results = [
            {"type": "function_call_output", "call_id": each.call_id, "output": "12"} for each in first.output[1:]
        ]
        second = respond(api, streamed, model="model", input=[*ASKED, *first.output, *results], tools=FLAT)
        assert respond(api, streamed, model=AGENT, input="And at Oban?").output_text == "Dusk."
    assert [(each.name, each.arguments) for each in first.output[1:]] == [
        ("tide", '{"port": "Brest"}'),
        ("depth", '{"metres": 2}'),
    ]
    assert (first.output_text, second.output_text, second.usage.total_tokens) == ("Both.", "At noon.", 12)
    assert requests[0].messages[0].content.endswith("Be brief.")
    _, _, called, *answered = requests[1].messages
    assert (called.content, tuple(each.answers for each in answered)) == ("Both.", called.calls)


def test_a_response_can_name_the_function_to_call():
    with scripted(reply(call("depth", metres=2))) as (api, requests):
        api.responses.create(model="model", input=ASKED, tools=FLAT, tool_choice={"type": "function", "name": "depth"})
    assert ([tool.name for tool in requests[0].tools], requests[0].calls) == (["depth"], "required")


def test_the_events_of_a_response_are_those_of_the_sdk(client, wanting):
    wanting(f"<think>Tides turn.</think>Let me see.\n{CALL}")
    got = events(client, "/v1/responses", input="When?", tools=FLAT)
    typed = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(got)
    kinds = [kind for kind, _ in groupby(each.type for each in typed)]

    def item(text, *parts):
        return ["output_item.added", *parts[:1], f"{text}.delta", f"{text}.done", *parts[1:], "output_item.done"]

    parts = "content_part.added", "content_part.done"
    items = [*item("reasoning_text", *parts), *item("output_text", *parts), *item("function_call_arguments")]
    assert kinds == [f"response.{name}" for name in ("created", "in_progress", *items, "completed")]
    assert [each["sequence_number"] for each in got] == list(range(len(got)))
    cut = client.post("/v1/responses", json={"model": "model", "input": "When?", "max_output_tokens": 5}).json()
    assert Response.model_validate(cut).incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        (f"Let me see.\n{CALL}\nWait.", ["message", "function_call", "message"]),
        (f"{CALL}\nWait.", ["function_call", "message"]),
        ("Hm. <tool_call>{'arguments':{'metres':2},'name':'depth'}</tool_call> Wait.", ["message", "function_call"]),
    ],
)
def test_text_after_a_call_has_one_place_with_and_without_a_stream(api, wanting, text, kinds):
    wanting(text)
    whole, streamed = (
        [(item.type, item.content[0].text if item.type == "message" else item.arguments) for item in made.output]
        for made in (respond(api, streamed, model="model", input="When?", tools=FLAT) for streamed in (False, True))
    )
    assert whole == streamed and [kind for kind, _ in whole] == kinds


def test_a_response_is_held_to_its_format_and_shortened_only_if_asked(api):
    made = api.responses.create(model="model", input="When?", text={"format": {"type": "json_schema", **SHAPE}})
    jsonschema.validate(json.loads(made.output_text), SCHEMA)
    long = [{"role": "user", "content": "tide " * 3000}, {"role": "assistant", "content": "Yes."}, *ASKED]
    assert api.responses.create(model="model", input=long, truncation="auto", max_output_tokens=1).dropped_turns == 1
    with pytest.raises(openai.BadRequestError, match="the context is 2048"):
        api.responses.create(model="model", input=long)


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"store": True}, "store"),
        ("responses", {"tools": [{"type": "web_search"}]}, "tools.0"),
        ("responses", {"input": [{"type": "item_reference", "id": "msg_1"}]}, "input.0"),
        ("responses", {"input": [{"type": "function_call_output", "call_id": "x", "output": ""}]}, "input"),
        (
            "responses",
            {"text": {"format": {"type": "json_object"}}, "reasoning": {"effort": "low"}},
            "reasoning.effort",
        ),
        ("responses", {"text": {"format": SHAPE | {"type": "json_schema", "schema": {"not": SCHEMA}}}}, "text.format"),
        ("completions", {"prompt": [1, 2]}, "prompt"),
        ("completions", {"suffix": "."}, "suffix"),
        ("completions", {"best_of": 3}, "best_of"),
        ("completions", {"echo": True, "logprobs": 1}, "echo"),
        ("completions", {"model": AGENT}, "model"),
    ],
)
def test_a_parameter_that_cannot_be_honoured_is_refused_by_name(client, route, body, named):
    asked = {"model": "model", "input" if route == "responses" else "prompt": "When?"}
    refusal = client.post(f"/v1/{route}", json=asked | body)
    assert refusal.status_code == 400 and refusal.json()["error"]["message"].startswith(named)


def test_a_function_may_repeat_its_type():
    tools = [{"type": "function", "function": FLAT[0]}]
    with scripted(reply(call("tide", port="Oban"))) as (api, _):
        assert api.chat.completions.create(model="model", messages=ASKED, tools=tools).choices[0].message.tool_calls


def test_a_strict_function_never_gets_an_invalid_call():
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    with scripted(reply(call("tide", port=3))) as (api, _), pytest.raises(openai.InternalServerError, match="strict"):
        api.chat.completions.create(model="model", messages=ASKED, tools=strict)
