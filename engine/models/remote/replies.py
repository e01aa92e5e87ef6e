"""Read the parts of an OpenAI-style reply, as real servers write them."""

from typing import Any

from engine.core.literals import dump
from engine.core.messages import Call, Message, assistant
from engine.core.model import Usage


def read_message(message: dict[str, Any], names: dict[str, str]) -> Message:
    """Read an assistant message in either style. The server's call ids are not kept: the search gives its own."""
    functions = [entry.get("function") or {} for entry in message.get("tool_calls") or []]
    if not functions and message.get("function_call"):
        functions = [message["function_call"]]
    calls = []
    for function in functions:
        name, arguments = str(function.get("name") or ""), function.get("arguments")
        text = arguments if isinstance(arguments, str) else dump({} if arguments is None else arguments)
        calls.append(Call(names.get(name, name), text if text.strip() else "{}"))
    content = message.get("content") or message.get("refusal")
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    return assistant(content or None, *calls)


def read_usage(reply: dict[str, Any]) -> Usage:
    usage = reply.get("usage") or {}
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return Usage(usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0, cached or 0)
