"""Pieces of llguidance Lark grammar that the formats share."""

import json
from collections.abc import Sequence
from typing import Any

from engine.core.model import Request
from engine.core.tools import FINISH, GIVE_ANSWER, GIVE_UP, ToolSpec, exactly
from engine.formats.base import ChatTemplate

# With fixed separators most of a call's punctuation is forced, and costs no decoding step.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_INDENTED = {"whitespace_pattern": r"[ \n]{1,12}"}


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def marker(text: str, template: ChatTemplate | None) -> str:
    """Match `text`, also where the tokenizer has it as one added token, which plain text does not match."""
    token = template.added_tokens.get(text) if template else None
    return quote(text) if token is None else f"({quote(text)} | <[{token}]>)"


def free_text(rule: str, pattern: str, request: Request) -> str:
    """A rule for a thought. It may use half of the reply's tokens, which leaves room for the call."""
    return f"{rule}[max_tokens={max(request.max_tokens // 2, 1)}]: /{pattern}/"


def choice_grammar(choices: Sequence[str]) -> str:
    return f'start: " "? ({" | ".join(map(quote, choices))})'


def arguments(tool: ToolSpec, *, indented: bool = False) -> str:
    """The right-hand side of a rule for one tool's arguments."""
    schema = _finish_schema() if tool.name == FINISH else {"additionalProperties": False, **tool.parameters}
    options = {"lenient": True, "coerce_one_of": True, **(_INDENTED if indented else _COMPACT)}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def call_rules(tools: Sequence[ToolSpec], key: str = "arguments") -> list[str]:
    """Rules for `call`, a JSON object of a name and its arguments."""
    tails = [quote(quote(tool.name) + f', "{key}": ') + f" arguments_{i}" for i, tool in enumerate(tools)]
    return [
        "call: " + quote('{"name": ') + f' ({" | ".join(tails)}) "}}"',
        *(f"arguments_{i}: {arguments(tool)}" for i, tool in enumerate(tools)),
    ]


def more_calls(separator: str, rule: str, max_calls: int) -> str:
    return f"({quote(separator)} {rule}){{0,{max_calls - 1}}}" if max_calls > 1 else ""


def _finish_schema() -> dict[str, Any]:
    answer = exactly(return_type={"const": GIVE_ANSWER}, final_answer={"type": "string"})
    return {"anyOf": [answer, exactly(return_type={"const": GIVE_UP})]}
