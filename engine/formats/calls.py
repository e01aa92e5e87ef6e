"""Calls written as JSON objects, as in Hermes, xLAM and most chat templates."""

import re
from typing import Any

from engine.core.literals import dump, read_literal
from engine.core.messages import Call, Message, assistant
from engine.core.model import Completion
from engine.formats.base import malformed

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_OTHER_KEYS = {"name", "id", "type"}
_FENCE = re.compile(r"```\w*")
_OPENS_CALLS = re.compile(r"""\[\s*+(?:[{\]]|\Z)|\{\s*+(?:["']|\Z)""")


def call_object(call: Call, key: str = "arguments") -> dict[str, Any]:
    return {"name": call.name, key: call.values_or_empty()}


def read_call(value: Any) -> Call:
    """Raises ValueError for anything that is not plainly one call: arguments are never dropped."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict):
        raise ValueError("a call must be a JSON object")
    name = value.get("name")
    if not isinstance(name, str) or not name.strip():
        raise ValueError("the call has no function name")
    given = [value[key] for key in _ARGUMENT_KEYS if value.get(key) not in (None, "", {})]
    if len(given) > 1 or (not given and set(value) - _OTHER_KEYS - set(_ARGUMENT_KEYS)):
        raise ValueError('the arguments must be in one object under "arguments"')
    arguments = given[0] if given else {}
    if isinstance(arguments, str):
        arguments = read_literal(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments must be a JSON object")
    return Call(name.strip(), dump(arguments))


def unfenced(text: str) -> str:
    """A reply without the code fence that is around all of it."""
    fence = _FENCE.match(text := text.strip())
    return text[fence.end() :].removesuffix("```").strip() if fence else text


def parse_json_calls(text: str) -> Completion:
    """Read a reply that is one call, a list of calls, or `{thought, tool_calls}`. Anything else is prose."""
    body = unfenced(text)
    if not _OPENS_CALLS.match(body):
        if '"tool_calls"' in body:
            return malformed(text, "the reply must be the JSON alone")
        return Completion(Message("assistant", text.strip()))
    try:
        value, thought = read_literal(body), ""
        if isinstance(value, dict) and ("tool_calls" in value or "thought" in value):
            thought = str(value.get("thought") or "")
            value = value.get("tool_calls") or []
        calls = [read_call(item) for item in (value if isinstance(value, list) else [value])]
    except ValueError as error:
        return malformed(text, error)
    return Completion(assistant(thought or None, *calls))
