"""The ways in which models write a call's arguments: as JSON, in tags, or as keywords with literals."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

from engine.core.literals import MAX_NESTING, Json, dump, literal_end, read_literal
from engine.core.tools import ToolSpec
from engine.formats.grammar import GrammarRules, either, quote

_PIECE = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|[^\s<\[]+|[<\[]")
_SPACE = re.compile(r"\s*")
_WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_SCALAR = re.compile(rf"(?:{'|'.join(_WORDS)})\b|-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")
# Some templates leave an apostrophe unescaped, so only one before a delimiter ends the string.
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.|'(?!\s*+(?:[,)\]}:]|\Z)))*+'""", re.DOTALL)
_TO_ESCAPE = re.compile(r"(\\.)|['\n\r]", re.DOTALL)
_KEY = re.compile(r"""[^\s=:,(){}\[\]<>"']+""")
_TAG_KEY = re.compile(r'[^<>"\n]+')
_SCALARS = {
    "boolean": '("true" | "false" | "True" | "False")',
    "null": '("null" | "None")',
    "integer": "/-?[0-9]{1,30}/",
    "number": r"/-?[0-9]{1,30}(\.[0-9]{1,30})?([eE][+-]?[0-9]{1,2})?/",
}
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


def first_marker(literal: str) -> str:
    return _PIECE.findall(literal)[0]


@cache
def _pattern(literal: str) -> re.Pattern[str]:
    pieces = "".join(r"\s*+" + re.escape(piece) for piece in _PIECE.findall(literal))
    return re.compile(pieces + r"(?:\r?\n)?" * literal.endswith("\n"))


class Cursor:
    """Every method that needs something to come next raises ValueError if it does not."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text = text
        self.position = position

    @property
    def at_end(self) -> bool:
        return self._after_space() == len(self.text)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Pass over the pattern, if it comes next."""
        if found := pattern.match(self.text, self._after_space()):
            self.position = found.end()
        return found

    def take(self, literal: str) -> bool:
        """Pass over a format's own text, if it comes next."""
        if found := _pattern(literal).match(self.text, self.position):
            self.position = found.end()
        return bool(found)

    def expect(self, literal: str) -> None:
        if not self.take(literal):
            raise ValueError(f"expected {' '.join(literal.split())}")

    def until(self, close: str) -> str:
        """The text up to `close`, which is passed over too."""
        start, end = self.position, self.text.find(close, self.position)
        if end < 0:
            raise ValueError(f"{close} is missing")
        self.position = end + len(close)
        return self.text[start:end]

    def json(self) -> Any:
        """An object or an array."""
        start = self._after_space()
        self.position = literal_end(self.text, start)
        return read_literal(self.text[start : self.position])

    def _after_space(self) -> int:
        space = _SPACE.match(self.text, self.position)
        return space.end() if space else self.position


class Arguments(Protocol):
    #: Whether the arguments show by themselves where they end.
    closed: bool

    def read(self, cursor: Cursor, schema: Json) -> Json:
        """Raises ValueError."""
        ...

    def write(self, values: Json) -> str: ...

    def rule(self, rules: GrammarRules, tool: ToolSpec) -> str: ...


class JsonObject:
    closed = True

    def read(self, cursor: Cursor, schema: Json) -> Json:
        if not isinstance(values := cursor.json(), dict):
            raise ValueError("the arguments must be a JSON object")
        return values

    def write(self, values: Json) -> str:
        return dump(values)

    def rule(self, rules: GrammarRules, tool: ToolSpec) -> str:
        return rules.json_arguments(tool)


@dataclass(frozen=True)
class Tags:
    """Each argument is `open`, its name, `middle`, its value and `close`. Text is bare, so the schema tells its type.

    A dialect that tells the type itself has another middle, `typed`, for all that is not text.
    """

    open: str
    middle: str
    close: str
    typed: str = ""
    closed = False

    def read(self, cursor: Cursor, schema: Json) -> Json:
        values: Json = {}
        while cursor.take(self.open):
            key = _key(cursor.match(_TAG_KEY), values)
            typed = bool(self.typed) and cursor.take(self.typed)
            if not typed:
                cursor.expect(self.middle)
            text = cursor.until(self.close.strip())
            text = text.removesuffix("\n") if self.close.startswith("\n") else text
            kinds = _kinds((schema.get("properties") or {}).get(key), schema)
            null = "null" in kinds and text in ("null", "None")
            bare = not typed if self.typed else "string" in kinds and not null
            values[key] = text if bare else _value_or_text(text)
        return values

    def write(self, values: Json) -> str:
        def value(item: Any) -> str:
            return self.middle + item if isinstance(item, str) else (self.typed or self.middle) + dump(item)

        return "".join(f"{self.open}{key}{value(item)}{self.close}" for key, item in values.items())

    def rule(self, rules: GrammarRules, tool: ToolSpec) -> str:
        root = tool.parameters

        def member(name: str, schema: Any) -> str:
            kinds, close = _kinds(schema, root), rules.literal(self.close)
            key = f"{rules.literal(self.open)} {quote(name)}"
            if "string" not in kinds and kinds:
                words = [_SCALARS[kind] for kind in sorted(kinds & {"boolean", "null"})]
                value = either([rules.json(schema, root), *words])
                return f"{key} {rules.literal(self.typed or self.middle)} {value} {close}"
            if choices := _text_choices(schema):
                value = f"{either(list(map(quote, choices)))} {close}"
            else:
                value = rules.text_until(self.close.strip()) + r' "\n"?' * self.close.endswith("\n")
            return f"{key} {rules.literal(self.middle)} {value}"

        return rules.members(root, member, '""')


@dataclass(frozen=True)
class Keywords:
    """Bare names with literal values, as in `(port='Brest')`. Strings are Python's, or lie between two `mark`s."""

    open: str = "("
    equals: str = "="
    comma: str = ", "
    close: str = ")"
    mark: str = ""
    closed = True

    def read(self, cursor: Cursor, schema: Json) -> Json:
        cursor.expect(self.open)
        return self._pairs(cursor, self.equals, self.close, 1)

    def _pairs(self, cursor: Cursor, equals: str, close: str, depth: int) -> Json:
        values: Json = {}
        for _ in _items(cursor, close):
            text = self._string(cursor)
            key = _key(cursor.match(_KEY), values) if text is None else text
            cursor.expect(equals)
            values[key] = self.value(cursor, depth)
        return values

    def value(self, cursor: Cursor, depth: int = 0) -> Any:
        if depth >= MAX_NESTING:
            raise ValueError(f"the arguments are nested more than {MAX_NESTING} levels deep")
        if (text := self._string(cursor)) is not None:
            return text
        if cursor.take("["):
            return [self.value(cursor, depth + 1) for _ in _items(cursor, "]")]
        if cursor.take("{"):
            return self._pairs(cursor, ":", "}", depth + 1)
        if not (found := cursor.match(_SCALAR)):
            raise ValueError("an argument is not a literal value")
        value = _WORDS[found[0]] if found[0] in _WORDS else json.loads(found[0])
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError("a number is too large")
        return value

    def _string(self, cursor: Cursor) -> str | None:
        if self.mark and cursor.take(self.mark):
            return cursor.until(self.mark)
        if not (found := cursor.match(_QUOTED)):
            return None
        with suppress(ValueError):
            return json.loads(found[0], strict=False)
        inner = _TO_ESCAPE.sub(lambda each: each[1] or f"\\x{ord(each[0]):02x}", found[0][1:-1])
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(f"'{inner}'")
        except SyntaxError:
            raise ValueError("a string has a broken escape") from None

    def write(self, values: Json) -> str:
        pairs = (f"{key}{self.equals}{self._written(value)}" for key, value in values.items())
        return self.open + self.comma.join(pairs) + self.close

    def _written(self, value: Any) -> str:
        if not self.mark:
            return dump(value) if isinstance(value, str) else repr(value)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self._written, value))}]"
        if isinstance(value, dict):
            return self.write(value)
        return f"{self.mark}{value}{self.mark}" if isinstance(value, str) else dump(value)

    def rule(self, rules: GrammarRules, tool: ToolSpec) -> str:
        def member(name: str, schema: Any) -> str:
            return f"{quote(name + self.equals)} {self._value_rule(rules, schema, tool.parameters)}"

        return f"{quote(self.open)} {rules.members(tool.parameters, member, quote(self.comma))} {quote(self.close)}"

    def _value_rule(self, rules: GrammarRules, schema: Any, root: Json) -> str:
        """Scalars, choices and the items of lists are held to the schema. Validation checks the rest."""
        marks = [rules.literal(self.mark)] if self.mark else ['"\'"', r'"\""']
        if choices := _text_choices(schema):
            return either([f"{mark} {quote(choice)} {mark}" for mark in marks for choice in choices])
        if self.mark:
            text = f"{marks[0]} {rules.text_until(self.mark)}"
            key = r"/[A-Za-z0-9_.\-]+/"
        else:
            key = text = r"""/"([^"\\\n]|\\["\\nrt])*"|'([^'\\\n]|\\['\\nrt])*'/"""
        comma = '"," " "?'

        def shapes(item: str) -> dict[str, str]:
            pair = f'{key} ":" " "? literal'
            lists, objects = f'"[" ({item} ({comma} {item})*)? "]"', f'"{{" ({pair} ({comma} {pair})*)? "}}"'
            return {**_SCALARS, "string": text, "array": lists, "object": objects}

        anything = rules.recursive("literal", " | ".join(shapes("literal").values()))
        items = schema.get("items") if isinstance(schema, dict) else None
        known = shapes(rules.rule(self._value_rule(rules, items, root)) if items else anything)
        kinds = sorted(_kinds(schema, root) & known.keys())
        return either([known[kind] for kind in kinds]) if kinds else anything


def _items(cursor: Cursor, close: str) -> Iterator[None]:
    """Stop before each item of a list with commas, up to `close`."""
    while not cursor.take(close):
        yield
        if not cursor.take(","):
            cursor.expect(close)
            return


def _key(found: re.Match[str] | None, earlier: Json) -> str:
    if not found:
        raise ValueError("an argument has no name")
    if (key := found[0].strip()) in earlier:
        raise ValueError(f"the argument {key} is given twice")
    return key


def _value_or_text(text: str) -> Any:
    with suppress(ValueError):
        value = Keywords().value(cursor := Cursor(text))
        if cursor.at_end:
            return value
    return text


def _text_choices(schema: Any) -> list[str]:
    choices = schema.get("enum") if isinstance(schema, dict) else None
    return choices if isinstance(choices, list) and all(c and isinstance(c, str) for c in choices) else []


def _kinds(schema: Any, root: Json) -> set[str]:
    """The JSON types that a schema names, through its unions and references. Empty if it names none."""
    kinds: set[str] = set()
    stack, followed = [schema], set()
    while stack:
        if not isinstance(part := stack.pop(), dict):
            continue
        named = part.get("type") or []
        kinds.update([named] if isinstance(named, str) else named)
        constants = [part["const"]] if "const" in part else part.get("enum") or []
        kinds.update(_KINDS[type(value)] for value in constants if type(value) in _KINDS)
        stack += [each for key in ("anyOf", "oneOf", "allOf") for each in part.get(key) or ()]
        if isinstance(reference := part.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            stack.append((root.get("$defs") or root.get("definitions") or {}).get(reference.rpartition("/")[2]))
    return kinds
