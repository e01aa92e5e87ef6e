"""`/chat/completions` with `tools`, or with the older `functions`."""

import hashlib
import json
import re
from collections import Counter
from dataclasses import replace
from typing import Any

from engine.core.errors import ContextOverflow
from engine.core.literals import Json, dump
from engine.core.model import RETRY_TEMPERATURE, Call, Completion, Message, Request
from engine.formats.dialects import parse_calls
from engine.formats.turns import alternating, answered, one_call_each, without_system
from engine.models.remote import replies
from engine.models.remote.endpoint import Endpoint, Refused
from engine.models.remote.replies import Truncation, read_message, read_usage, with_extras, without_reasoning

_MAX_NAME = 64
_NOT_IN_NAME = re.compile(r"[^a-zA-Z0-9_-]")
_UNIONS = ("anyOf", "oneOf")
_NOT_AT_ROOT = (*_UNIONS, "allOf", "enum", "not", "$ref")
_HOLD_SCHEMAS = (*_UNIONS, "allOf", "items", "prefixItems", "additionalProperties", "not")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def _without_extras(turns: list[Message]) -> list[Message]:
    return [replace(m, extra="", calls=tuple(replace(call, extra="") for call in m.calls)) for m in turns]


# What a server may need done to a conversation, each with the words of a refusal that it can answer.
# A rule about the order of turns is worded in too many ways to list.
_REMEDIES = {
    one_call_each: "single tool.call|one tool.call|parallel",
    without_system: "system (role|message|prompt|instruction)|developer instruction",
    alternating: "",
    _without_extras: "reasoning|thinking|extra|unsupported|unknown|unrecognized|not permitted",
}


class RemoteChat:
    """Learns what the server needs from its refusals. `carry_on` is what the user says after a reply without a call."""

    def __init__(self, endpoint: Endpoint, model: str, *, legacy: bool = False, carry_on: str | None = None) -> None:
        self._endpoint = endpoint
        self._model = model
        self._legacy = legacy
        self._carry_on = carry_on
        self._needed: set[Any] = set()
        self._reasons = False
        self._truncation = Truncation()

    async def complete(self, request: Request) -> Completion:
        """A server has one limit for reasoning and reply, so the budget is added once the model is seen to reason."""
        budget = (request.reasoning_tokens or 0) if request.reasoning is not False else 0
        added = budget if self._reasons or request.reasoning else 0
        try:
            body, reply = await self._post(request, request.max_tokens + added)
        except ContextOverflow:
            if not added:
                raise
            body, reply = await self._post(request, request.max_tokens)
        choice, usage = reply["choices"][0], read_usage(reply)
        cut, given = choice.get("finish_reason") == "length", choice.get("message") or {"content": choice["text"]}
        if given.get("tool_calls") and isinstance(given.get("content"), str):
            # llama-server leaves the line break before a call in the text, and the template would add it again.
            given = given | {"content": given["content"].rstrip() or None}
        names = {alias(tool.name): tool.name for tool in request.tools}
        message = without_reasoning(read_message(given, names))
        if message.reasoning or ((reply.get("usage") or {}).get("completion_tokens_details") or {}).get(
            "reasoning_tokens"
        ):
            self._reasons = True
            if cut and budget and not added:
                return await self.complete(request)
        replies.check_not_empty(choice, message.content or message.calls, "--max_new_tokens or --max_reasoning_tokens")
        problem = None
        if request.tools and message.content and not message.calls:
            read = parse_calls(message.content, [replace(tool, name=alias(tool.name)) for tool in request.tools])
            calls = tuple(replace(call, name=names.get(call.name, call.name)) for call in read.message.calls)
            message, problem = replace(message, content=read.message.content, calls=calls), read.problem
        truncated = self._truncation.seen(request.session, [body.get("tools"), *body["messages"]], usage.prompt)
        return Completion(with_extras(message, given), usage, problem, cut=cut, truncated=truncated)

    async def _post(self, request: Request, max_tokens: int) -> tuple[Json, Json]:
        """Returns the body and its reply. A remedy is kept only if the server took the request with it."""
        needed = set(self._needed)
        while True:
            body = self._body(request, max_tokens, needed)
            try:
                reply = await self._endpoint.post("/chat/completions", body)
            except Refused as refusal:
                fitting = (remedy for remedy, words in _REMEDIES.items() if re.search(words, str(refusal), re.I))
                remedy = next((r for r in fitting if self._body(request, max_tokens, needed | {r}) != body), None)
                if remedy is None:
                    raise
                needed.add(remedy)
            else:
                self._needed |= needed
                return body, reply

    def _body(self, request: Request, max_tokens: int, needed: set[Any]) -> Json:
        turns = answered(request.turns())
        if turns[-1].role == "assistant" and self._carry_on:
            turns.append(Message("user", self._carry_on))
        for remedy in _REMEDIES:
            turns = remedy(turns) if remedy in needed else turns
        body: Json = {
            "model": self._model,
            "messages": _legacy_messages(turns) if self._legacy else _messages(turns),
            "max_tokens": max_tokens,
            "seed": request.seed,
            "temperature": RETRY_TEMPERATURE if request.temperature is None and request.retry else request.temperature,
            "top_p": request.top_p,
        }
        if request.reasoning is not None:
            body["chat_template_kwargs"] = {"enable_thinking": request.reasoning, "thinking": request.reasoning}
            body["reasoning_effort"] = "medium" if request.reasoning else "none"
        functions = [
            t.schema() | {"name": alias(t.name), "parameters": acceptable(t.parameters)} for t in request.tools
        ]
        if functions and self._legacy:
            body["functions"] = functions
        elif functions:
            body["tools"] = [{"type": "function", "function": function} for function in functions]
            only = {"type": "function", "function": {"name": functions[0]["name"]}} if len(functions) == 1 else None
            body["tool_choice"] = None if request.calls == "optional" else only or "required"
        return body

    async def aclose(self) -> None:
        await self._endpoint.aclose()


def alias(name: str) -> str:
    """A name that the API accepts. A digest keeps changed names apart."""
    plain = _NOT_IN_NAME.sub("_", name)
    if plain == name and 0 < len(name) <= _MAX_NAME:
        return name
    digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:8]
    return f"{plain[: _MAX_NAME - 9]}_{digest}"


def _call(call: Call) -> dict[str, Any]:
    """Servers parse the arguments in a history, so broken ones go back as an empty object."""
    return {"name": alias(call.name), "arguments": dump(call.values_or_empty())}


def _messages(turns: list[Message]) -> list[Json]:
    """A call that came with a provider's own fields goes back under its own id too, if no other call has that."""
    extras = {call.id: json.loads(call.extra or "{}") for message in turns for call in message.calls}
    uses = Counter(str(extra.get("id")) for extra in extras.values())
    ids = {ours: extra["id"] for ours, extra in extras.items() if "id" in extra and uses[str(extra["id"])] == 1}
    messages = []
    for message in turns:
        turn: Json = {"role": message.role, "content": message.content if message.calls else message.content or ""}
        if message.answers:
            turn["tool_call_id"] = ids.get(message.answers.id, message.answers.id)
        if message.calls:
            turn["tool_calls"] = [
                {**extras[call.id], "id": ids.get(call.id, call.id), "type": "function", "function": _call(call)}
                for call in message.calls
            ]
        messages.append(turn | json.loads(message.extra or "{}"))
    return messages


def _legacy_messages(turns: list[Message]) -> list[Json]:
    """A legacy message holds one call."""
    messages = []
    for message in one_call_each(turns):
        if message.calls:
            messages.append({"role": "assistant", "content": message.content, "function_call": _call(message.calls[0])})
        elif message.answers:
            messages.append({"role": "function", "name": alias(message.answers.name), "content": message.content})
        else:
            messages.append({"role": message.role, "content": message.content or ""})
    return messages


def acceptable(schema: Json) -> Json:
    """The root is one object with properties, and every array has items."""
    properties, required = _members(schema, schema, ())
    root = {key: value for key, value in schema.items() if key not in _NOT_AT_ROOT}
    root |= {"type": "object", "properties": properties} | ({"required": required} if required else {})
    return _with_items(root)


def _members(schema: Any, root: Json, followed: tuple[str, ...]) -> tuple[Json, list[str]]:
    """Every property that any part has, and those that are required whichever part applies."""
    if not isinstance(schema, dict):
        return {}, []
    properties, required = dict(schema.get("properties") or {}), list(schema.get("required") or ())
    parts = [_members(part, root, followed) for part in schema.get("allOf") or ()]
    if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
        target = (root.get("$defs") or root.get("definitions") or {}).get(reference.rpartition("/")[2])
        parts.append(_members(target, root, (*followed, reference)))
    for key in _UNIONS:
        if options := [_members(option, root, followed) for option in schema.get(key) or ()]:
            forms: dict[str, list[Any]] = {}
            for name, form in (pair for offered, _ in options for pair in offered.items()):
                known = forms.setdefault(name, [])
                known += [] if form in known else [form]
            merged = {name: found[0] if len(found) == 1 else {"anyOf": found} for name, found in forms.items()}
            parts.append((merged, [name for name in options[0][1] if all(name in needed for _, needed in options)]))
    for offered, needed in parts:
        properties |= {name: form for name, form in offered.items() if name not in properties}
        required += [name for name in needed if name not in required]
    return properties, required


def _with_items(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_with_items, schema))
    if not isinstance(schema, dict):
        return schema
    result = schema | {key: _with_items(schema[key]) for key in _HOLD_SCHEMAS if key in schema}
    for key in _NAME_SCHEMAS:
        if isinstance(schema.get(key), dict):
            result[key] = {name: _with_items(item) for name, item in schema[key].items()}
    kind = schema.get("type")
    lacks_items = "array" in (kind if isinstance(kind, list) else [kind]) and "items" not in schema
    return result | {"items": {}} if lacks_items else result
