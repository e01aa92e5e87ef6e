"""Pieces of llguidance Lark grammar that the formats share."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from engine.core.model import Request
from engine.core.tools import FINISH, GIVE_ANSWER, GIVE_UP, ToolSpec, exactly
from engine.formats.base import ChatTemplate

# With fixed separators most of a call's punctuation is forced, and costs no decoding step.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_INDENTED = {"whitespace_pattern": r"[ \n]{1,12}"}
# A rule's parameter has this many bits, one for each argument that was given.
_MAX_UNORDERED = 64
_PLAIN_OBJECT = {"type", "properties", "required", "optional", "title", "description", "$defs", "definitions"}


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def free_text(rule: str, pattern: str, request: Request) -> str:
    """A rule for a thought. It may use half of the reply's tokens, which leaves room for the call."""
    return f"{rule}[max_tokens={max(request.max_tokens // 2, 1)}]: /{pattern}/"


def choice_grammar(choices: Sequence[str]) -> str:
    return f'start: " "? ({" | ".join(map(quote, choices))})'


def json_grammar(schema: dict[str, Any]) -> str:
    """Of a reply that is one JSON value. Unlike that of a call, it fails on a keyword that it cannot enforce."""
    return "start: %json " + json.dumps(schema | {"x-guidance": _COMPACT})


def is_plain(schema: dict[str, Any]) -> bool:
    """Whether an object has only the properties that it lists, and each is valid or not whatever the others are."""
    listed = schema.keys() - {"additionalProperties"} <= _PLAIN_OBJECT and not schema.get("additionalProperties")
    return listed and not re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', json.dumps(schema))


def either(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"


def repeated(rule: str, separator: str, most: int) -> str:
    return f"{rule} ({separator} {rule}){{0,{most - 1}}}" if most > 1 else rule


class GrammarRules:
    """A grammar while it is built. Each method returns an expression, and adds the rules that this needs."""

    def __init__(self, template: ChatTemplate | None) -> None:
        self._tokens = template.added_tokens if template else {}
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._literals: dict[str, str] = {}

    def grammar(self, start: str, *more: str) -> str:
        return "\n".join([f"start: {start}", *more, *self._lines])

    def rule(self, body: str, options: str = "") -> str:
        """A rule's name. Equal bodies share one rule."""
        if (key := options + body) not in self._names:
            name = self._names[key] = f"rule_{len(self._lines)}"
            self._lines.append(f"{name}{options}: {body}")
        return self._names[key]

    def recursive(self, name: str, body: str) -> str:
        """A rule that its own body names."""
        if (line := f"{name}: {body}") not in self._lines:
            self._lines.append(line)
        return name

    def literal(self, text: str) -> str:
        """Match a format's own `text`, with or without its line breaks.

        A marker in it may be one added token of the tokenizer, which plain text does not match.
        """
        if text not in self._literals:
            tokens = sorted((token for token in self._tokens if token in text and token.strip()), key=len)
            pieces = filter(None, re.split("(" + "|".join([*map(re.escape, reversed(tokens)), "\n"]) + ")", text))
            self._literals[text] = " ".join(map(self._piece, pieces)) or '""'
        return self._literals[text]

    def _piece(self, piece: str) -> str:
        if piece == "\n":
            return r'"\n"?'
        return f"({quote(piece)} | <[{self._tokens[piece]}]>)" if piece in self._tokens else quote(piece)

    def text_until(self, close: str) -> str:
        """Any text, and then `close`."""
        spelt = self.rule(f"/(?s:.*)/ {quote(close)}", "[lazy]")
        return f"({spelt} | /(?s:.*)/ <[{self._tokens[close]}]>)" if close in self._tokens else spelt

    def json(self, schema: Any, root: dict[str, Any], *, indented: bool = False) -> str:
        """A JSON value. `root` has the definitions that the schema refers to."""
        shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
        options = {"lenient": True, "coerce_one_of": True, **(_INDENTED if indented else _COMPACT)}
        fields = schema if isinstance(schema, dict) else {}
        return self.rule("%json " + json.dumps({**shared, **fields, "x-guidance": options}))

    def members(self, schema: dict[str, Any], member: Callable[[str, Any], str], separator: str) -> str:
        """The properties of an object, each at most once and in any order, with all that are required."""
        properties = schema.get("properties") or {}
        required = [name for name in properties if name in schema.get("required", ())]
        items = [member(name, properties[name]) for name in (*required, *(n for n in properties if n not in required))]
        if not items:
            return '""'
        if len(items) > _MAX_UNORDERED:
            any_one = self.rule(either(items))
            return f"({any_one} ({separator} {any_one})*)?"
        items, separator = [self.rule(item) for item in items], self.rule(separator)
        rest = f"rest_{len(self._lines)}"
        end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        more = [f"{separator} {item} {rest}::set_bit({i}) %if bit_clear({i})" for i, item in enumerate(items)]
        self._lines.append(f"{rest}::_: " + "\n    | ".join([end, *more]))
        first = [f"{item} {rest}::{1 << index:#x}" for index, item in enumerate(items)]
        return self.rule(" | ".join(first if required else [*first, '""']))

    def json_arguments(self, tool: ToolSpec, *, indented: bool = False) -> str:
        schema = _finish_schema() if tool.name == FINISH else tool.parameters
        if not is_plain(schema):
            closed = {"additionalProperties": False} if "properties" in schema else {}
            return self.json(closed | schema, schema, indented=indented)
        space = r"/[ \n]{1,12}/?" if indented else ""

        def member(name: str, value: Any) -> str:
            return f"{quote(quote(name) + ': ')} {self.json(value, schema, indented=indented)}"

        members = self.members(schema, member, f'"," {space}' if indented else '", "')
        return f'"{{" {space} {members} {space} "}}"'

    def json_call(self, tools: Sequence[ToolSpec], after: str = "") -> str:
        """A JSON object of a name and its arguments. `after` may follow them."""
        key = either([quote(f', "{key}": ') for key in ("arguments", "parameters")])
        named = [f"{quote(quote(tool.name))} {key} {self.json_arguments(tool)}" for tool in tools]
        return self.rule(quote('{"name": ') + f' {either(named)} {after} "}}"')


def _finish_schema() -> dict[str, Any]:
    answer = exactly(return_type={"const": GIVE_ANSWER}, final_answer={"type": "string"})
    return {"anyOf": [answer, exactly(return_type={"const": GIVE_UP})]}
