"""`/chat/completions` with `tools`, or with the older `functions`."""

import hashlib
import re
from typing import Any

from engine.core.literals import dump
from engine.core.messages import Call, Message
from engine.core.model import Completion, Request
from engine.core.tools import ToolSpec
from engine.models.remote.endpoint import Endpoint
from engine.models.remote.replies import read_message, read_usage

MAX_TOOLS = 128
_MAX_NAME = 64
_NOT_IN_NAME = re.compile(r"[^a-zA-Z0-9_-]")


class RemoteChat:
    def __init__(self, endpoint: Endpoint, model: str, *, legacy: bool = False) -> None:
        self._endpoint = endpoint
        self._model = model
        self._legacy = legacy

    async def complete(self, request: Request) -> Completion:
        turns = _answered(request.turns())
        body: dict[str, Any] = {
            "model": self._model,
            "messages": _legacy_messages(turns) if self._legacy else list(map(_message, turns)),
            "max_tokens": request.max_tokens,
            "seed": request.seed,
        }
        if request.temperature is not None:
            body["temperature"] = request.temperature
        functions = list(map(_function, request.tools))
        if functions and self._legacy:
            body["functions"] = functions
        elif functions:
            body["tools"] = [{"type": "function", "function": function} for function in functions]
        reply = await self._endpoint.post("/chat/completions", body)
        choice = reply["choices"][0]
        names = {alias(tool.name): tool.name for tool in request.tools}
        message = read_message(choice.get("message") or {}, names)
        return Completion(message, read_usage(reply), cut=choice.get("finish_reason") == "length")

    async def aclose(self) -> None:
        await self._endpoint.aclose()


def alias(name: str) -> str:
    """A name that the API accepts. A digest keeps changed names apart."""
    plain = _NOT_IN_NAME.sub("_", name)
    if plain == name and 0 < len(name) <= _MAX_NAME:
        return name
    digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:8]
    return f"{plain[: _MAX_NAME - 9]}_{digest}"


def _function(tool: ToolSpec) -> dict[str, Any]:
    return {**tool.schema(), "name": alias(tool.name)}


def _call(call: Call) -> dict[str, Any]:
    """Servers parse the arguments in a history, so broken ones go back as an empty object."""
    return {"name": alias(call.name), "arguments": dump(call.values_or_empty())}


def _answered(turns: list[Message]) -> list[Message]:
    """The API wants a result for every call, and the Finish that ends an example has none."""
    answered = {message.answers.id for message in turns if message.answers}
    result = []
    for message in turns:
        result.append(message)
        result += [Message("tool", "{}", answers=call) for call in message.calls if call.id not in answered]
    return result


def _message(message: Message) -> dict[str, Any]:
    if message.answers:
        return {"role": "tool", "tool_call_id": message.answers.id, "content": message.content}
    if message.calls:
        calls = [{"id": call.id, "type": "function", "function": _call(call)} for call in message.calls]
        return {"role": "assistant", "content": message.content, "tool_calls": calls}
    return {"role": message.role, "content": message.content or ""}


def _legacy_messages(turns: list[Message]) -> list[dict[str, Any]]:
    """A legacy message holds one call, so each call goes directly before its result."""
    messages: list[dict[str, Any]] = []
    thought = None
    for message in turns:
        if message.calls:
            thought = message.content
        elif call := message.answers:
            messages.append({"role": "assistant", "content": thought, "function_call": _call(call)})
            messages.append({"role": "function", "name": alias(call.name), "content": message.content})
            thought = None
        else:
            messages.append(_message(message))
    return messages
