"""Read the conversations that an answer file holds under `train_messages`."""

from dataclasses import dataclass, replace
from typing import Any

from engine.core.errors import InputError, one_line
from engine.core.files import read_object
from engine.core.messages import Message
from engine.core.model import Request
from engine.core.tools import ToolSpec
from engine.models.remote.replies import read_message


@dataclass(frozen=True, slots=True)
class Step:
    request: Request
    reply: Message


def read_steps(path: str, *, compat: bool = False) -> list[Step]:
    """One step for each reply on the answer's path.

    With `compat`, text that came with a call is dropped, as ToolBench's preprocessing drops it.
    """
    answer = read_object(path)
    try:
        generation = answer["answer_generation"]
        functions = [entry.get("function", entry) for entry in generation["function"]]
        tools = tuple(ToolSpec(f["name"], f["description"], f["parameters"]) for f in functions)
        histories = [read_history(history, compat=compat) for history in generation.get("train_messages", [])]
        return [Step(Request(tuple(history[:-1]), tools), history[-1]) for history in histories]
    except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{path}: not a ToolBench answer file ({one_line(error)})") from None


def read_history(history: list[dict[str, Any]], *, compat: bool = False) -> list[Message]:
    """Results pair with calls by their order, since stored call ids may repeat."""
    messages: list[Message] = []
    unanswered = []
    for entry in history:
        if entry["role"] == "assistant":
            message = read_message(entry, {})
            unanswered = [replace(c, id=f"c{len(messages):05}{i:03}") for i, c in enumerate(message.calls)]
            content = None if compat and message.calls else message.content
            messages.append(replace(message, content=content, calls=tuple(unanswered)))
        elif entry["role"] in ("function", "tool"):
            messages.append(Message("tool", str(entry["content"]), answers=unanswered.pop(0)))
        elif entry["role"] in ("system", "user"):
            messages.append(Message(entry["role"], str(entry["content"])))
        else:
            raise ValueError(f"unknown role {entry['role']!r}")
    if len(messages) < 2 or all(message.role != "user" for message in messages):
        raise ValueError("a history has no query")
    return messages
