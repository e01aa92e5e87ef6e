"""Read one record of a data set as a conversation, whichever of the common layouts it has."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from engine.core.chat import MAX_MESSAGES
from engine.core.literals import Json, encodable
from engine.core.model import Message
from engine.core.tools import ToolSpec
from engine.data.declared import asks_for_brackets, is_padded, listed, read_tool, split_system, without_nulls
from engine.data.notations import glaive_turns
from engine.data.turns import Turns, Unreadable, failing, first, objects, role_of, texts_of

#: Glaive has this before its system text.
_LABEL = re.compile(r"\A\s*+SYSTEM:\s*")


@dataclass(frozen=True, slots=True, kw_only=True)
class Chat:
    """`messages` follow the `system` text, and `learned` has the places among them of the replies to train on.

    A preference has one such reply, and a `rejected` one in its place. `later` counts the replies after those two.
    """

    system: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...]
    learned: tuple[int, ...]
    rejected: Message | None = None
    later: int = 0


def read_chat(record: Any, named: Mapping[str, ToolSpec]) -> Chat:
    """A record may pick some of the `named` tools by name, and gets them all if it has none. Raises `Unreadable`."""
    if not isinstance(record, dict):
        raise Unreadable("it is not a JSON object")
    if first(record, "label", "kto_tag") is False:
        raise Unreadable("it is labelled as a bad example")
    if first(record, "images", "videos", "audios"):
        raise Unreadable("it holds more than text")
    with failing("its turns cannot be read"):
        record = record | record["input"] if isinstance(record.get("input"), dict) else record
        record = without_nulls(record) if is_padded(first(record, "tools", "functions")) else record
        turns, given, other = _turns(record)
        if max(len(turns), len(other or ())) > MAX_MESSAGES:
            raise Unreadable(f"it has over {MAX_MESSAGES:,} turns")
        opening = list(takewhile(lambda turn: role_of(turn) == "system", turns))
        texts = [first(record, "system", "system_prompt"), *(first(turn, "content", "value") for turn in opening)]
        system = "\n".join(dict.fromkeys(filter(None, (texts_of(text)[0] for text in texts))))
    with failing("its tools cannot be read"):
        brackets = asks_for_brackets(system)
        system, tools = _tools([record, *opening], _LABEL.sub("", system), named)
    start, by_name = len(opening), {tool.name: tool for tool in tools}
    reader = Turns(by_name, turns, start, given, brackets=brackets)
    chat = Chat(system=system, messages=tuple(reader.messages), tools=tools, learned=tuple(reader.learned))
    if other is not None:
        return _preference(chat, Turns(by_name, other, start, given, brackets=brackets, rejected=True).messages)
    if not chat.learned:
        raise Unreadable("it has no reply to learn from")
    return chat


def _turns(record: Json) -> tuple[list[Any], int, list[Any] | None]:
    """The turns, how many of them are only the prompt, and of a preference the rejected conversation."""

    def turns(role: str, *keys: str) -> list[Any]:
        value = first(record, *keys)
        if isinstance(value, str):
            with suppress(ValueError, Unreadable):
                if (found := listed(value)) and all(map(role_of, found)):
                    return found
            return [{"role": role, "content": value}]
        return objects(value)

    prompt = turns("user", "prompt", "query")
    chosen = turns("assistant", "chosen", "preferred_output")
    rejected = turns("assistant", "rejected", "non_preferred_output")
    whole = objects(first(record, "messages", "conversations", "conversation"))
    if chosen and rejected:
        prompt = (whole or prompt) if role_of(chosen[0]) not in ("system", "user") else []
        return [*prompt, *chosen], len(prompt), [*prompt, *rejected]
    if chosen or rejected:
        raise Unreadable("it has only one of chosen and rejected")
    if completion := turns("assistant", "completion"):
        return [*(prompt or whole), *completion], len(prompt or whole), None
    if whole:
        return whole, 0, None
    if chat := record.get("chat"):
        return glaive_turns(chat) if isinstance(chat, str) else objects(chat), 0, None
    if prompt and record.get("answers") is not None:
        return [*prompt, {"role": "assistant", "tool_calls": record["answers"]}], 0, None
    raise Unreadable("it has no messages, conversations, prompt with completion, or query with answers")


def _tools(holders: list[Json], system: str, named: Mapping[str, ToolSpec]) -> tuple[str, tuple[ToolSpec, ...]]:
    """The `holders` are the record and its system turns."""
    system, declared = split_system(system)
    own = (objects(first(each, "tools", "functions", "available_tools")) for each in holders)
    found: dict[str, ToolSpec] = {}
    for each in next(filter(None, own), None) or listed(declared):
        if isinstance(each, str) and each not in named:
            raise ValueError(f"no source of tools gives {each[:80]}")
        tool = named[each] if isinstance(each, str) else read_tool(each)
        if found.setdefault(tool.name, tool) != tool:
            raise ValueError(f"two of them are named {tool.name}")
    return encodable(system), tuple((found or named).values())


def _preference(chat: Chat, other: Sequence[Message]) -> Chat:
    """The pair is the first two replies in which the chosen and the rejected conversation differ."""

    def meant(message: Message) -> object:
        return message.role, message.content, message.reasoning, [(c.name, c.arguments) for c in message.calls]

    both = zip(chat.messages, other, strict=False)
    place = next((place for place, (one, two) in enumerate(both) if meant(one) != meant(two)), None)
    if place is None or not chat.messages[place].role == other[place].role == "assistant":
        raise Unreadable("chosen and rejected do not differ in a reply")
    later = sum(message.role == "assistant" for message in chat.messages[place + 1 :])
    return replace(chat, learned=(place,), rejected=other[place], later=later)
