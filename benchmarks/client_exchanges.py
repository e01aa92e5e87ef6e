"""The exchanges of `clients.py`, which gives this the server's address and the model's name."""

import json
import sys
import tempfile
import time
from functools import partial, reduce
from importlib.metadata import version
from operator import add
from statistics import median

import inspect_ai
import openai
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolDef
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

URL, MODEL = sys.argv[1:]
QUESTION, PRICE = "Look up the price of the item 'ladder'.", "87"
ITEM = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
FUNCTION = {"name": "get_price", "description": "The price of an item in dollars.", "parameters": ITEM}
TOOLS = [{"type": "function", "function": FUNCTION}]
ROUNDS = 5
client = openai.OpenAI(base_url=URL, api_key="none", max_retries=0)


def get_price(item: str) -> str:
    """The price of an item in dollars.

    Args:
        item: The name of the item.
    """
    return PRICE if "ladder" in item.lower() else "unknown"


class Offer(BaseModel):
    item: str
    dollars: int


def chat(streamed: bool) -> str:
    def ask(messages: list):
        request = {"model": MODEL, "messages": messages, "tools": TOOLS, "temperature": 0}
        if not streamed:
            return client.chat.completions.create(**request).choices[0].message
        with client.chat.completions.stream(**request) as stream:
            return stream.get_final_completion().choices[0].message

    first = ask(asked := [{"role": "user", "content": QUESTION}])
    (call,) = first.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": get_price(**json.loads(call.function.arguments))}
    return ask([*asked, first, result]).content


def responses(streamed: bool) -> str:
    def ask(items: list):
        request = {"model": MODEL, "input": items, "tools": [{"type": "function", **FUNCTION}], "temperature": 0}
        if not streamed:
            return client.responses.create(**request)
        with client.responses.stream(**request) as stream:
            return stream.get_final_response()

    first = ask(asked := [{"role": "user", "content": QUESTION}])
    call = first.output[-1]
    result = {
        "type": "function_call_output",
        "call_id": call.call_id,
        "output": get_price(**json.loads(call.arguments)),
    }
    return ask([*asked, *first.output, result]).output_text


def langchain_model(**options) -> ChatOpenAI:
    return ChatOpenAI(base_url=URL, api_key="none", model=MODEL, temperature=0, max_retries=0, **options)


def langchain(streamed: bool, **options) -> str:
    model = langchain_model(**options).bind_tools([priced := tool(get_price, parse_docstring=True)])
    ask = (lambda messages: reduce(add, model.stream(messages))) if streamed else model.invoke
    first = ask([QUESTION])
    return ask([QUESTION, first, *map(priced.invoke, first.tool_calls)]).text


def structured(method: str) -> str:
    model = langchain_model().with_structured_output(Offer, method=method)
    return repr(model.invoke(f"Note this offer: a ladder costs {PRICE} dollars."))


def inspect() -> str:
    async def priced(item: str) -> str:
        return get_price(item)

    offered = ToolDef(priced, "get_price", FUNCTION["description"], {"item": "The name of the item."})
    solver = [use_tools(offered), generate()]
    task = inspect_ai.Task([Sample(QUESTION, target=PRICE)], solver=solver, scorer=includes(), message_limit=8)
    config = GenerateConfig(temperature=0, max_retries=0)
    model = get_model(f"openai-api/toolgrove/{MODEL}", base_url=URL, api_key="none", config=config)
    with tempfile.TemporaryDirectory() as logs:
        (log,) = inspect_ai.eval(task, model=model, log_dir=logs, display="none")
        if log.error:
            raise SystemExit(log.error.message)
        return log.samples[0].output.completion


def timed(text: str, **fields) -> str:
    """Each round's prompt begins differently, so the cache holds only the template's opening and any tools."""
    create = partial(client.chat.completions.create, model=MODEL, temperature=0, **fields)
    rounds = []
    for number in range(ROUNDS):
        asked, started, times = [{"role": "user", "content": f"{number}. {text}"}], time.perf_counter(), []
        for chunk in create(messages=asked, stream=True, stream_options={"include_usage": True}):
            if chunk.choices and (chunk.choices[0].delta.content or chunk.choices[0].delta.tool_calls):
                times.append(time.perf_counter() - started)
        rounds.append((times[0], time.perf_counter() - started, chunk.usage.completion_tokens, len(times)))
    first, whole, tokens, pieces = map(median, zip(*rounds, strict=True))
    return f"first piece {first:.2f} s, whole reply {whole:.2f} s, {tokens} tokens in {pieces} pieces"


EXCHANGES = {
    "SDK, chat": lambda: chat(False),
    "SDK, chat, streamed": lambda: chat(True),
    "SDK, responses": lambda: responses(False),
    "SDK, responses, streamed": lambda: responses(True),
    "LangChain, bind_tools": lambda: langchain(False),
    "LangChain, bind_tools, streamed": lambda: langchain(True),
    "LangChain, bind_tools, responses, streamed": lambda: langchain(True, use_responses_api=True),
    "LangChain, with_structured_output, json_schema": lambda: structured("json_schema"),
    "LangChain, with_structured_output, function_calling": lambda: structured("function_calling"),
    "inspect_ai": inspect,
}

if __name__ == "__main__":
    print(", ".join(f"{name} {version(name)}" for name in ("openai", "langchain-openai", "inspect_ai")))
    for name, exchange in EXCHANGES.items():
        print(f"{name}: {(answer := exchange())}", flush=True)
        if PRICE not in answer:
            raise SystemExit("the answer does not have the price")
    print(f"Medians of {ROUNDS} streams")
    print("text:", timed("Explain what causes the tides.", max_tokens=100))
    print("call:", timed(QUESTION, tools=TOOLS))
