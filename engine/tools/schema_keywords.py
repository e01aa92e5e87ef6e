"""One level of a schema that someone else wrote: read its keywords, and combine them with another's.

Leaving a keyword out can only allow more, and the server checks its input again.
"""

import json
import math
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import zip_longest
from typing import Any

from jsonschema import Draft202012Validator
from llguidance import LLMatcher

from engine.core.literals import dump
from engine.tools.listing import MAX_DESCRIPTION
from engine.tools.references import Schema

#: These say nothing of what a value may be, apart from `nullable`, which is applied last.
NOTES = ("description", "default", "examples", "readOnly", "nullable", "xml")
_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
#: A grammar cannot hold larger ones, which are mostly the limits of a machine's types.
_MAX_BOUND, _MAX_COUNT = 10**18, 1 << 31
_TEXTS = ("format", "contentMediaType", "contentEncoding")
_COMPOSED = ("$ref", "allOf", "anyOf", "oneOf")
#: In the order in which they give way, where no grammar holds them together.
_LIMITS = (("pattern",), ("format",), ("multipleOf",), (*COUNTS, *BOUNDS))
_OWN_RULES = {"type", "enum", "const"}.union(*_LIMITS)
_LENIENT = {"x-guidance": {"lenient": True}}


def read_keywords(schema: Schema) -> Schema:
    """As JSON Schema 2020-12 spells them, less the compositions. The schemas inside are left as they are.

    A type, bound or choice that cannot be kept is named in the description.
    """
    result: Schema = {}
    unread = _read_type(schema, result) | _read_numbers(schema, result) | _read_choices(schema, result)
    result |= _described(schema, unread)
    result |= {key: schema[key] for key in _TEXTS if isinstance(schema.get(key), str)}
    result |= {key: schema[key] for key in ("const", "default", "xml", "contentSchema") if key in schema}
    if isinstance(flag := _unquoted(schema.get("readOnly")), bool):
        result["readOnly"] = flag
    if _unquoted(schema.get("uniqueItems")) is True:
        result["uniqueItems"] = True
    if isinstance(schema.get("required"), list):
        result["required"] = list(dict.fromkeys(name for name in schema["required"] if isinstance(name, str)))
    if isinstance(schema.get("pattern"), str) and _is_usable(schema["pattern"]):
        result["pattern"] = schema["pattern"]
    examples = schema.get("examples") if isinstance(schema.get("examples"), list) else None
    if (example := examples[0] if examples else schema.get("example")) is not None:
        result["examples"] = [example]
    return result | _read_members(schema)


def compilable(schema: Schema) -> Schema:
    """Without the limits that contradict the others or are too intricate beside them. The description names those.

    One schema that has no grammar would leave every tool of a query without one.
    """
    unkept: Schema = {}
    for keys in _LIMITS:
        own = {key: value for key, value in schema.items() if key not in unkept and key in _OWN_RULES}
        if own.keys() & keys and len(own.keys() - {"type"}) > 1 and not _has_grammar(json.dumps(own | _LENIENT)):
            unkept |= {key: own[key] for key in keys if key in own}
    kept = {key: value for key, value in schema.items() if key not in unkept}
    return kept | _described(schema, unkept) if unkept else kept


def _described(schema: Schema, unkept: Schema) -> Schema:
    texts = [schema["description"].strip()] if isinstance(schema.get("description"), str) else []
    description = " ".join([*texts, *(f"({key}: {dump(value)})" for key, value in unkept.items())]).strip()
    return {"description": description[:MAX_DESCRIPTION]} if description else {}


def kinds_of(schema: Schema) -> list[str]:
    declared = schema.get("type", [])
    return declared if isinstance(declared, list) else [declared]


def _read_type(schema: Schema, result: Schema) -> Schema:
    named = [str(kind).lower() if kind is not None else "null" for kind in kinds_of(schema)]
    if "file" in named:
        named, result["format"] = ["string"], "binary"
    kinds = [kind for kind in _TYPES if kind in named]
    if any(_unquoted(schema.get(key)) is True for key in ("nullable", "x-nullable")):
        if not kinds or any(key in schema for key in _COMPOSED):
            result["nullable"] = True
        elif "null" not in kinds:
            kinds.append("null")
    if not set(named) <= set(_TYPES):
        return {"type": schema["type"]}
    if kinds and schema["type"] is not None:
        result["type"] = _type(kinds)
    return {}


def _read_numbers(schema: Schema, result: Schema) -> Schema:
    given = {key: _unquoted(schema[key]) for key in (*COUNTS, *BOUNDS, "multipleOf") if schema.get(key) is not None}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(given.get(exclusive), bool) and given.pop(exclusive) and bound in given:
            given[exclusive] = given.pop(bound)
    for key, value in given.items():
        if type(value) in (int, float) and abs(value) < (_MAX_BOUND if key in BOUNDS else _MAX_COUNT):
            if key in BOUNDS:
                result[key] = value
            elif value == int(value) and value >= (key == "multipleOf"):
                result[key] = int(value)
    return {key: schema.get(key) for key in given if key not in result}


def _read_choices(schema: Schema, result: Schema) -> Schema:
    """Authors write `1` among strings and `"1"` among numbers, which no value could then match."""
    if not (choices := schema.get("enum")):
        return {}
    if not isinstance(choices, list):
        return {"enum": choices}

    def fits(value: Any) -> bool:
        return any(Draft202012Validator.TYPE_CHECKER.is_type(value, kind) for kind in kinds_of(result) or _TYPES)

    def fitted(value: Any) -> Any:
        forms = (value, dump(value) if isinstance(value, int | float) else _unquoted(value))
        return next(filter(fits, forms), value)

    if not any(map(fits, choices := list(map(fitted, choices)))):
        return {"enum": choices}
    # OpenAPI 3 asks for null to be listed, and Swagger's extension does not.
    result["enum"] = [*choices, None] if schema.get("x-nullable") is True and None not in choices else choices
    return {}


def _read_members(schema: Schema) -> Schema:
    result = {"properties": schema["properties"]} if isinstance(schema.get("properties"), dict) else {}
    others = _unquoted(schema.get("additionalProperties", schema.get("unevaluatedProperties")))
    if "patternProperties" in schema or isinstance(others, dict | bool):
        result["additionalProperties"] = True if "patternProperties" in schema else others
    first, rest = schema.get("prefixItems"), schema.get("items")
    if isinstance(rest, list):
        first, rest = rest, schema.get("additionalItems")
    if isinstance(first, list) and first:
        result |= {"prefixItems": first} | ({"maxItems": len(first)} if rest is False else {})
    return result | ({"items": rest} if isinstance(rest, dict) else {})


def _unquoted(value: Any) -> Any:
    """The number or truth value that a text spells, or else the value itself."""
    with suppress(ValueError):
        if isinstance(value, str) and re.fullmatch(r"true|false|-?[\d.]+(e[-+]?\d{1,2})?", text := value.lower()):
            return json.loads(text)
    return value


@lru_cache(4096)
def _is_usable(pattern: str) -> bool:
    """Patterns are written for JavaScript. Both the validator and the grammar have to be able to read one."""
    try:
        with warnings.catch_warnings(action="error"):
            re.compile(pattern)
    except (re.error, Warning, OverflowError, RecursionError):
        return False
    return _has_grammar(json.dumps({"type": "string", "pattern": pattern}))


@lru_cache(4096)
def _has_grammar(schema: str) -> bool:
    return not LLMatcher.validate_grammar(f"start: %json {schema}")


def combined(parts: Sequence[Schema]) -> Schema:
    """What several results of `read_keywords` ask for together.

    Where they contradict each other, the author meant one to replace the other, so what either allows is allowed. For
    the same reason `additionalProperties` holds only for the names that none of them has.
    """
    values: dict[str, list[Any]] = {}
    for key, value in (entry for part in parts for entry in part.items()):
        values.setdefault(key, []).append(value)
    if "const" in values and len(values["const"]) + len(values.get("enum", ())) > 1:
        values.setdefault("enum", []).extend([value] for value in values.pop("const"))
    result = {
        key: _COMBINE[key](found) if found[1:] and key in _COMBINE else found[-1] for key, found in values.items()
    }
    # The choices are fitted to a type that another part gives.
    if _read_choices(result, result):
        del result["enum"]
    earlier = [
        {key: value} for key in ("anyOf", "pattern") for value in values.get(key, ())[:-1] if value != result[key]
    ]
    return result | ({"allOf": earlier} if earlier else {})


def _type(kinds: list[str]) -> str | list[str]:
    return kinds[0] if len(kinds) == 1 else kinds


def _common_types(one: Any, other: Any) -> str | list[str]:
    first, second = ({*kinds, *["integer"] * ("number" in kinds)} for kinds in map(_listed, (one, other)))
    kinds = first & second or first | second
    return _type([kind for kind in _TYPES if kind in kinds and (kind != "integer" or "number" not in kinds)])


def _listed(kinds: Any) -> list[str]:
    return kinds_of({"type": kinds})


def _common_choices(one: list[Any], other: list[Any]) -> list[Any]:
    allowed = set(map(dump, other))
    return [value for value in one if dump(value) in allowed] or one + other


def _all_of(schemas: Sequence[Any]) -> Any:
    if any(schema is False for schema in schemas):
        return False
    return {"allOf": given} if len(given := [each for each in schemas if each is not True]) > 1 else (*given, True)[0]


def _all_properties(maps: list[Schema]) -> Schema:
    found: dict[str, list[Any]] = {}
    for name, schema in (entry for each in maps for entry in each.items()):
        found.setdefault(name, []).append(schema)
    return {name: _all_of(schemas) for name, schemas in found.items()}


_COMBINE: dict[str, Callable[[list[Any]], Any]] = {
    **{key: max if "min" in key.lower() else min for key in (*COUNTS, *BOUNDS)},
    **dict.fromkeys(("items", "additionalProperties"), _all_of),
    "multipleOf": lambda found: math.lcm(*found),
    "type": lambda found: reduce(_common_types, found),
    "enum": lambda found: reduce(_common_choices, found),
    "required": lambda found: list(dict.fromkeys(name for names in found for name in names)),
    "prefixItems": lambda found: [_all_of(each) for each in zip_longest(*found, fillvalue=True)],
    "properties": _all_properties,
}
