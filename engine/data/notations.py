"""Read the calls that a data set writes within a reply's text: as Glaive, ToolACE or any model family does."""

import re
from collections.abc import Collection, Mapping

from engine.core.literals import Json, dump, read_literal
from engine.core.model import Call, Message, assistant
from engine.core.tools import ToolSpec
from engine.formats.arguments import Cursor, Keywords
from engine.formats.base import read_call
from engine.formats.dialects import HERMES, parse_calls

# Hermes's own data has a backslash and an n where it means a line break. Within a JSON string, they stay.
_SPELT_BREAK = re.compile(r"""("(?:[^"\\\n]|\\.)*+")|(?:\\n)?(</?tool_(?:call|response)>)(?:\\n)?""")
_GLAIVE_CALL, GLAIVE_END = "<functioncall>", "<|endoftext|>"
_GLAIVE_TURN = re.compile(r"(?:^|<\|endoftext\|> *+)(USER|ASSISTANT|FUNCTION RESPONSE):", re.MULTILINE)
_GLAIVE_ARGUMENTS = re.compile(r"""(\s*+\{[^{]*?"arguments":\s*+)'(\{.*\})'(\s*+\}\s*+)""", re.DOTALL)
# ToolACE's names may have spaces, and brackets of their own.
_CALLED = re.compile(r"""[^\n="\[\]]{1,200}?(?=\((?:\)|[^\s=()]{1,200}+\s*+=))""")
_PARAMETER = re.compile(r"""["']?([^\n="',]{1,200}+)["']?\s*+=""")


def glaive_turns(chat: str) -> list[Json]:
    """Glaive has a whole conversation in one text. Raises ValueError."""
    before, *parts = _GLAIVE_TURN.split(chat)
    if before.strip():
        raise ValueError("chat: expected USER: at its start")
    return [{"role": role, "content": text.strip()} for role, text in zip(parts[::2], parts[1::2], strict=True)]


def unquoted_arguments(call: str) -> str:
    """Glaive puts the arguments' JSON in single quotes, with or without escaping those inside."""
    found = _GLAIVE_ARGUMENTS.fullmatch(call)
    return found[1] + found[2].replace("\\'", "'") + found[3] if found else call


def with_breaks(text: str) -> str:
    return _SPELT_BREAK.sub(r"\1\2", text)


def read_text_calls(text: str, tools: Mapping[str, ToolSpec], *, brackets: bool) -> Message | None:
    """The reply, if its text has calls. Raises ValueError for one that cannot be read, which is no prose to learn."""
    if brackets and (calls := _bracketed(text, tools)):
        return assistant(None, *calls)
    if _GLAIVE_CALL in text:
        said, *written = text.split(_GLAIVE_CALL)
        return assistant(said.strip() or None, *(read_call(read_literal(unquoted_arguments(each))) for each in written))
    if not (tools or "<tool_call>" in text):
        return None
    parsed = parse_calls(with_breaks(text), list(tools.values()), HERMES)
    if parsed.problem:
        raise ValueError(parsed.problem)
    if parsed.message.calls:
        return parsed.message
    if brackets and any(f"[{name}(" in f"[{text.lstrip()}" for name in tools):
        raise ValueError("expected a list of calls, and no other text")
    return None


def _bracketed(text: str, names: Collection[str]) -> list[Call]:
    """The calls of `[Tide Times(port="Oban"), …]`, and none for prose. Raises ValueError for a broken list."""
    cursor, calls = Cursor(text), list[Call]()
    offered = re.compile("|".join(rf"{re.escape(name)}(?=\()" for name in sorted(names, reverse=True)) or "(?!)")
    while cursor.take("," if calls else "[") and (name := cursor.match(offered) or cursor.match(_CALLED)):
        cursor.expect("(")
        values: Json = {}
        while not cursor.take(")"):
            if not (key := cursor.match(_PARAMETER)) or key[1].strip() in values:
                raise ValueError("each argument needs a name of its own")
            values[key[1].strip()] = Keywords().value(cursor, 1)
            cursor.take(",")
        calls.append(Call(name[0].strip(), dump(values)))
    if calls and not (cursor.take("]") and cursor.at_end):
        raise ValueError("expected a list of calls, and no other text")
    return calls
