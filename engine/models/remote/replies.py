"""Read the parts of an OpenAI-style reply, as real servers write them."""

from dataclasses import replace
from typing import Any

from engine.core.errors import Outage
from engine.core.literals import Json, dump
from engine.core.model import Call, Message, Usage
from engine.formats.base import THINK, split_reasoning

_STANDARD = {"role", "content", "tool_calls", "function_call", "refusal", "annotations", "audio", "name", "index"}
_STANDARD_IN_CALL = {"id", "type", "function", "index"}
_MAX_SESSIONS = 4096


def read_message(message: Json, names: dict[str, str]) -> Message:
    """Read an assistant message in either style. `names` gives the tool for each alias."""
    entries = message.get("tool_calls") or [{"function": f} for f in [message.get("function_call")] if f]
    calls = []
    for entry in entries:
        function = entry.get("function") or {}
        name, arguments = str(function.get("name") or ""), function.get("arguments")
        text = arguments if isinstance(arguments, str) else dump({} if arguments is None else arguments)
        calls.append(Call(names.get(name, name), text if text.strip() else "{}"))
    content = message.get("content") or message.get("refusal")
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if isinstance(content, list):
        reasoning = reasoning or "".join(_text(part.get("thinking")) for part in content)
        content = _text(content)
    return Message("assistant", content or None, tuple(calls), reasoning=_text(reasoning) or None)


def _text(parts: Any) -> str:
    if isinstance(parts, list):
        return "".join(part.get("text", "") for part in parts)
    return parts if isinstance(parts, str) else ""


def without_reasoning(message: Message) -> Message:
    """Move reasoning that a server left in the text to its field. The server's prompt may have opened it."""
    text = message.content or ""
    reasoning, rest = split_reasoning(THINK.open + text if THINK.close in text.partition(THINK.open)[0] else text)
    if rest == text:
        return message
    return replace(message, content=(rest or "").strip() or None, reasoning=message.reasoning or reasoning)


def with_extras(read: Message, message: Json) -> Message:
    """Keep a provider's own fields, such as signed reasoning. They may name a call by its id, so that is kept too."""
    own = {key: value for key, value in message.items() if key not in _STANDARD and value}
    entries = message.get("tool_calls") or []
    if entries and message.get("content") and message["content"] != read.content:
        own["content"] = message["content"]
    extras = [{key: value for key, value in each.items() if key not in _STANDARD_IN_CALL and value} for each in entries]
    if not (own or any(extras)):
        return read
    calls = (
        replace(call, extra=dump(extra | ({"id": entry["id"]} if entry.get("id") else {})))
        for call, entry, extra in zip(read.calls, entries, extras, strict=False)
    )
    return replace(read, calls=tuple(calls) or read.calls, extra=dump(own) if own else "")


def check_not_empty(choice: Json, reply: object, flag: str = "--max_new_tokens") -> None:
    """Raises `Outage` if a limit or a filter left nothing of the reply. Asking again would give the same."""
    if not reply and choice.get("finish_reason") == "length":
        raise Outage(f"the model used up its tokens before it replied; raise {flag}")
    if not reply and choice.get("finish_reason") == "content_filter":
        raise Outage("the model endpoint's content filter withheld the reply")


def read_usage(reply: dict[str, Any]) -> Usage:
    usage = reply.get("usage") or {}
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return Usage(usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0, cached or 0)


class Truncation:
    """A conversation that has only grown since its last request must have more prompt tokens."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[list[int], int]] = {}

    def seen(self, session: str, parts: list[Any], tokens: int) -> bool:
        """`parts` are the request's tools and then its messages."""
        marks = [hash(repr(part)) for part in parts]
        earlier, before = self._last.pop(session, ([], 0))
        self._last[session] = marks, tokens
        if len(self._last) > _MAX_SESSIONS:
            del self._last[next(iter(self._last))]
        # Templates drop earlier reasoning once the user has spoken again, and the prompt may then shrink.
        grown = len(marks) > len(earlier) and marks[: len(earlier)] == earlier and parts[-1]["role"] != "user"
        return grown and 0 < tokens <= before
