"""ToolLLaMA's training file: a JSON array of `{id, conversations: [{from, value}]}`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import ijson

from engine.core.errors import InputError
from engine.core.messages import Message

_ROLES = ("system", "user", "function", "assistant")
_BOM = b"\xef\xbb\xbf"


def stream_records(path: str) -> Iterator[Any]:
    """The items of a JSON array or the lines of a JSON Lines file, with one of them in memory at a time."""
    count = 0
    try:
        with open(path, "rb") as stream:
            head = stream.read(4096)
            start = len(head) - len(head.removeprefix(_BOM).lstrip())
            if not head[start:] and len(head) < 4096:
                return
            stream.seek(start)
            prefix = "item" if head[start:].startswith(b"[") else ""
            for record in ijson.items(stream, prefix, multiple_values=True, use_float=True):
                yield record
                count += 1
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ijson.JSONError, UnicodeDecodeError) as error:
        cause = str(error).splitlines()[0][:120]
        raise InputError(f"{path}: not valid JSON in UTF-8 after {count} entries: {cause}") from None


def split_conversation(turns: Any) -> tuple[str, str, str]:
    """The opening up to the query, the prompt, and the reply. Raises ValueError.

    The newline after the last `Assistant: ` goes to the prompt, which is where inference has it.
    """
    if not isinstance(turns, list) or len(turns) < 2:
        raise ValueError("conversations must be a list of at least two turns")
    texts = []
    for number, turn in enumerate(turns, 1):
        if not (isinstance(turn, dict) and turn.get("from") in _ROLES and isinstance(turn.get("value"), str)):
            raise ValueError(f"turn {number} needs `from` ({', '.join(_ROLES)}) and a text `value`")
        texts.append(f"{turn['from'].title()}: {turn['value']}\n")
    if turns[-1]["from"] != "assistant":
        raise ValueError("the last turn must be the assistant's")
    opening = "".join(texts[: 1 + (turns[0]["from"] == "system")])
    return opening, "".join(texts[:-1]) + "Assistant: \n", turns[-1]["value"].removeprefix("\n")


def conversation(query: str, system: str, history: Sequence[Message]) -> dict[str, Any]:
    """A row for a `history` that starts after the system text and ends in a call.

    As in ToolBench, only replies without a call give thoughts, and they are lost unless a call follows at once.
    """
    turns, thoughts = [{"from": "system", "value": system}], ""
    for message in history:
        if message.role == "assistant" and not message.calls:
            thoughts += f"\nThought: {message.content or ''}"
            continue
        value = message.content or ""
        if message.calls:
            actions = "".join(f"\nAction: {call.name}\nAction Input: {call.arguments}" for call in message.calls)
            value = (thoughts or "\nThought: ") + actions
        turns.append({"from": "function" if message.role == "tool" else message.role, "value": value})
        thoughts = ""
    return {"id": f"Step {len(history)}: {query}", "conversations": turns}


def array_text(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    """The file, piece by piece, laid out as ToolBench lays it out."""
    yield "["
    for index, row in enumerate(rows):
        yield "," * bool(index) + json.dumps([row], indent=4, ensure_ascii=False)[1:-2]
    yield "\n]"
