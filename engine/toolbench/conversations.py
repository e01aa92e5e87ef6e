"""ToolLLaMA's training file: a JSON array of `{id, conversations: [{from, value}]}`."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from engine.core.model import Message

_ROLES = ("system", "user", "function", "assistant")
_STEP = re.compile(r"\s*+Thought:|.*?^Action Input:", re.DOTALL | re.MULTILINE)


def is_toolllama(record: dict[str, Any]) -> bool:
    """ShareGPT's rows have the same keys, but not ToolLLaMA's names for the roles together with its replies."""
    turns = record.get("conversations")
    if record.get("tools") or not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        return False
    replies = (
        turn["value"] for turn in turns if turn.get("from") == "assistant" and isinstance(turn.get("value"), str)
    )
    return all(turn.get("from") in _ROLES for turn in turns) and any(map(_STEP.match, replies))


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
