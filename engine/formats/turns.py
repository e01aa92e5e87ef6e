"""Rearrange a conversation for a template or a server that is strict about its turns. No text is lost."""

from collections.abc import Sequence
from dataclasses import replace

from engine.core.model import Message


def answered(turns: Sequence[Message]) -> list[Message]:
    """Give every call a result. The Finish that ends an example has none."""
    known = {message.answers.id for message in turns if message.answers}
    result = []
    for message in turns:
        result.append(message)
        result += [Message("tool", "{}", answers=call) for call in message.calls if call.id not in known]
    return result


def alternating(turns: Sequence[Message]) -> list[Message]:
    """Fold a user's turn into a result or a user's turn before it, and a thought into the reply after it."""
    folded: list[Message] = []
    for message in answered(turns):
        last = folded[-1] if folded else None
        if last and message.role == "user" and last.role in ("user", "tool"):
            folded[-1] = replace(last, content=_joined(last, message))
        elif last and message.role == last.role == "assistant":
            folded[-1] = replace(message, content=_joined(last, message))
        else:
            folded.append(message)
    return folded


def without_system(turns: Sequence[Message]) -> list[Message]:
    """Put the system text at the start of the first user's turn."""
    if [message.role for message in turns[:2]] != ["system", "user"]:
        return list(turns)
    return [replace(turns[1], content=_joined(*turns[:2])), *turns[2:]]


def with_system(turns: Sequence[Message], text: str) -> list[Message]:
    """Add to the end of the system text."""
    added = Message("system", text)
    if turns[0].role != "system":
        return [added, *turns]
    return [replace(added, content=_joined(turns[0], added)), *turns[1:]]


def one_call_each(turns: Sequence[Message]) -> list[Message]:
    """Make a turn of each call, directly before its result. The first keeps the reply's text."""
    result: list[Message] = []
    reply, calls = None, {call.id: call for message in turns for call in message.calls}
    for message in answered(turns):
        if message.calls:
            reply = message
            continue
        if message.answers:
            call = calls.get(message.answers.id, message.answers)
            result.append(replace(reply or Message("assistant"), calls=(call,)))
            reply = None
        result.append(message)
    return result


def _joined(first: Message, second: Message) -> str:
    return "\n\n".join(filter(None, ((first.content or "").rstrip("\n"), second.content)))
