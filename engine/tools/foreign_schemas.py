"""Turn a schema that someone else wrote into self-contained JSON Schema 2020-12.

Only keywords that say what a value may be are kept, and only if they are well formed. Leaving one out can only
allow more, and the server checks its input again.
"""

import json
import re
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from engine.tools.listing import MAX_DESCRIPTION, Names

Schema = dict[str, Any]

MAX_DEPTH = 64
#: Of one tool, nearest first. In some specs every schema leads to every other, and no prompt would hold them all.
MAX_REFERENCES = 64
_INLINE_DEPTH = 16
_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_PLAIN: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_COUNTS, (int,)),
    **dict.fromkeys(_BOUNDS, (int, float)),
    **dict.fromkeys(("format", "contentMediaType"), (str,)),
    "enum": (list,),
}
_ONE = ("items", "additionalProperties")
_MANY = ("allOf", "anyOf", "oneOf", "prefixItems")


class References:
    """Looks up `$ref`s in one document, and in those that `retrieve` gives. Every fault is a ValueError."""

    def __init__(self, document: Schema, uri: str = "", retrieve: Callable[[str], Any] | None = None) -> None:
        def other(address: str) -> Resource[Any]:
            if retrieve is None:
                raise ValueError("it is in another document")
            return DRAFT202012.create_resource(retrieve(address))

        registry: Registry[Any] = Registry(retrieve=other)  # type: ignore[call-arg]
        self._resolver = registry.with_resource(uri, Resource.opaque(document)).resolver(uri)

    def lookup(self, reference: str) -> Any:
        try:
            return self._resolver.lookup(reference).contents
        except (Unresolvable, TypeError, AttributeError, ValueError) as error:
            cause = getattr(error.__cause__, "__cause__", None) or "there is nothing at that place"
            raise ValueError(f"$ref {reference.rpartition('.root/')[2][:200]}: {cause}") from None

    def follow(self, value: Any) -> Any:
        """The value that a chain of references ends at, with the keys that stand beside them."""
        for _ in range(MAX_DEPTH):
            if not (isinstance(value, dict) and isinstance(value.get("$ref"), str)):
                return value
            beside = {key: item for key, item in value.items() if key != "$ref"}
            target = self.lookup(value["$ref"])
            value = target | beside if isinstance(target, dict) else target
        raise ValueError("a $ref leads back to itself")


class Converter:
    def __init__(self, references: References) -> None:
        self._references = references
        self._converted: dict[str, Schema] = {}

    def parameters(self, schema: Schema) -> Schema:
        """A tool's parameters. What is referred to once is written in place; the rest, cycles too, is in `$defs`."""
        root = self._clean(self._references.follow(schema), 0)
        uses: Counter[str] = Counter()
        pending = deque([root])
        while pending:
            pending += _children(node := pending.popleft())
            if (reference := node.get("$ref")) is not None and (reference in uses or len(uses) < MAX_REFERENCES):
                uses[reference] += 1
                pending += [self._target(reference)] if uses[reference] == 1 else []

        names, named, shared = Names(), dict[str, str](), list[str]()

        def place(node: Schema, depth: int) -> Schema:
            node = _mapped(node, lambda child: place(child, depth + 1))
            if (reference := node.pop("$ref", None)) not in uses:
                return node
            if uses[reference] == 1 and depth < _INLINE_DEPTH:
                return place(self._target(reference), depth + 1) | node
            if reference not in named:
                named[reference] = names.claim(reference.rpartition("/")[2])
                shared.append(reference)
            return {"$ref": f"#/$defs/{named[reference]}"} | node

        result = place(root, 0)
        result |= {"type": "object", "properties": result.get("properties", {}), "required": result.get("required", [])}
        if result.keys() & {"allOf", "anyOf"}:
            # The branches may name parameters that `properties` does not.
            result.setdefault("additionalProperties", True)
        definitions = {named[reference]: place(self._target(reference), 0) for reference in shared}
        return result | ({"$defs": definitions} if definitions else {})

    def _target(self, reference: str) -> Schema:
        if reference not in self._converted:
            self._converted[reference] = self._clean(self._references.follow({"$ref": reference}), 0)
        return self._converted[reference]

    def _clean(self, schema: Any, depth: int) -> Schema:
        if depth > MAX_DEPTH:
            raise ValueError(f"a schema is nested more than {MAX_DEPTH} levels deep")
        if not isinstance(schema, dict):
            return {}
        result = _constraints(schema)
        if isinstance(properties := schema.get("properties"), dict):
            # A server fills in what is `readOnly`, so a request neither needs nor takes it.
            hidden = {name for name, item in properties.items() if item is False or self._read_only(item)}
            result["properties"] = {name: item for name, item in properties.items() if name not in hidden}
            if "required" in result:
                result["required"] = [name for name in result["required"] if name not in hidden]
        result |= {key: schema[key] for key in _ONE if isinstance(schema.get(key), dict)}
        result |= {key: schema[key] for key in _MANY if isinstance(schema.get(key), list) and schema[key]}
        if "patternProperties" in schema:
            result["additionalProperties"] = True
        elif isinstance(schema.get("additionalProperties"), bool):
            result["additionalProperties"] = schema["additionalProperties"]
        # Branches that only a discriminator tells apart overlap, and `oneOf` would then refuse every value.
        if "oneOf" in result and "anyOf" not in result:
            result["anyOf"] = result["oneOf"]
        result.pop("oneOf", None)
        result = _mapped(result, lambda child: self._clean(child, depth + 1))
        if schema.get("nullable") is True and "type" not in result and result.keys() & {"$ref", *_MANY}:
            return {"anyOf": [result, {"type": "null"}]}
        return result

    def _read_only(self, schema: Any) -> bool:
        target = self._references.follow(schema)
        return isinstance(target, dict) and target.get("readOnly") is True


def _constraints(schema: Schema) -> Schema:
    """The keywords that hold no schema, with OpenAPI 3.0's spellings translated."""
    result: Schema = {}
    declared = schema.get("type")
    named = [str(kind).lower() for kind in (declared if isinstance(declared, list) else [declared])]
    if kinds := [kind for kind in _TYPES if kind in named]:
        kinds += ["null"] if schema.get("nullable") is True and "null" not in kinds else []
        result["type"] = kinds[0] if len(kinds) == 1 else kinds
    if isinstance(schema.get("$ref"), str):
        result["$ref"] = schema["$ref"]
    if isinstance(schema.get("description"), str) and schema["description"].strip():
        result["description"] = schema["description"].strip()[:MAX_DESCRIPTION]
    result |= {key: schema[key] for key, kind in _PLAIN.items() if type(schema.get(key)) in kind and schema[key] != []}
    result |= {key: schema[key] for key in ("const", "default") if key in schema}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if schema.get(exclusive) is True and bound in result:
            result[exclusive] = result.pop(bound)
    if isinstance(schema.get("required"), list):
        result["required"] = list(dict.fromkeys(name for name in schema["required"] if isinstance(name, str)))
    if isinstance(schema.get("pattern"), str) and _is_usable(schema["pattern"]):
        result["pattern"] = schema["pattern"]
    examples = schema.get("examples") if isinstance(schema.get("examples"), list) else None
    if (example := examples[0] if examples else schema.get("example")) is not None:
        result["examples"] = [example]
    return result


@lru_cache(4096)
def _is_usable(pattern: str) -> bool:
    """Patterns are written for JavaScript. Both the validator and the grammar have to be able to read one."""
    try:
        with warnings.catch_warnings(action="error"):
            re.compile(pattern)
    except (re.error, Warning, OverflowError, RecursionError):
        return False
    return not LLMatcher.validate_grammar("start: %json " + json.dumps({"type": "string", "pattern": pattern}))


def _children(schema: Schema) -> Iterator[Schema]:
    yield from schema.get("properties", {}).values()
    yield from (schema[key] for key in _ONE if isinstance(schema.get(key), dict))
    yield from (child for key in _MANY for child in schema.get(key, ()))


def _mapped(schema: Schema, change: Callable[[Any], Schema]) -> Schema:
    """A copy, with `change` applied to each schema directly inside."""
    result = dict(schema)
    if "properties" in schema:
        result["properties"] = {name: change(child) for name, child in schema["properties"].items()}
    result |= {key: change(schema[key]) for key in _ONE if isinstance(schema.get(key), dict)}
    return result | {key: [change(child) for child in schema[key]] for key in _MANY if key in schema}
