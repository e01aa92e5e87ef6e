"""Turn a schema that someone else wrote into self-contained JSON Schema 2020-12, as a tool's parameters."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from engine.tools.listing import Names
from engine.tools.references import MAX_DEPTH, References, Schema
from engine.tools.schema_keywords import BOUNDS, COUNTS, NOTES, compilable, kinds_of
from engine.tools.schema_parts import TOO_DEEP, Composer, Shape

#: Of one tool, nearest first. In some specs every schema leads to every other, and no prompt would hold them all.
MAX_REFERENCES = 64
_LEFT_OUT = "(Its schema is left out, as this tool has too many.)"
_INLINE_DEPTH = 16
_ONE = ("items", "additionalProperties", "contentSchema")
_MANY = ("allOf", "anyOf", "prefixItems")
#: Prompts show the keywords in this order, and a stored run knows its tools by it.
_ORDER = (
    *("type", "$ref", "description", *COUNTS, *BOUNDS, "format", "contentMediaType", "enum", "const", "default"),
    *("required", "pattern", "examples", "properties", *_ONE, *_MANY),
)
_Key = tuple[int, ...]


class Converter:
    """While a schema is converted, a `$ref` holds the key of a `Shape`."""

    def __init__(self, references: References, composer: Composer | None = None) -> None:
        self._references = references
        self._composer = composer or Composer(references)
        self._shapes: dict[_Key, Shape] = {}
        self._converted: dict[_Key, Schema] = {}

    def parameters(self, schema: Schema) -> Schema:
        """A tool's parameters. What is referred to once is written in place; the rest, cycles too, is in `$defs`."""
        root = self._convert_inside(self._with_all_names(self._references.absolute(schema)), 0)
        uses = self._count_uses(root)
        names, named, shared = Names(), dict[_Key, str](), list[_Key]()
        # Hints on XML matter only to a model that writes the text itself.
        as_text = any("contentSchema" in part for each in root["properties"].values() for part in _with_children(each))

        def place(node: Schema, depth: int) -> Schema:
            node = _mapped(node, lambda child: place(child, depth + 1))
            if (key := node.pop("$ref", None)) is None:
                return _finished(node, as_text)
            if key not in uses:
                return {"description": f"{node.get('description', '')} {_LEFT_OUT}".strip()}
            if uses[key] == 1 and depth < _INLINE_DEPTH:
                return place(self._target(key) | node, depth + 1)
            if key not in named:
                named[key] = names.claim(str(self._shapes[key].reference).rpartition("/")[2])
                shared.append(key)
            return _finished({"$ref": f"#/$defs/{named[key]}"} | node, as_text)

        result = _in_order(place(root, 0), root)
        if result.keys() & {"allOf", "anyOf"}:
            # A branch may take names that it does not list.
            result.setdefault("additionalProperties", True)
        definitions = {named[key]: place(self._target(key), 0) for key in shared}
        return result | ({"$defs": definitions} if definitions else {})

    def _with_all_names(self, schema: Schema) -> Schema:
        """An object whose `properties` has every name that is required or in a branch: some formats show no others."""
        root, *branches = self._composer.alternatives(schema)
        properties, required = dict(root.get("properties", {})), root.get("required", [])
        forms: dict[str, dict[_Key, Any]] = {}
        for name, form in (entry for branch in branches for entry in branch.get("properties", {}).items()):
            if name not in properties and form is not False:
                forms.setdefault(name, {})[self._composer.shape(form).key] = form
        for name, (first, *others) in ((name, found.values()) for name, found in forms.items()):
            properties[name] = {"anyOf": [first, *others]} if others else first
        properties |= {name: {} for name in required if name not in properties}
        root.pop("nullable", None)
        return root | {"type": "object", "properties": properties, "required": required}

    def _count_uses(self, root: Schema) -> Counter[_Key]:
        """A parameter's own schema is always kept, and so is one with no schema inside, which is not counted."""
        uses, kept = Counter[_Key](), 0
        pending = deque((child, True) for child in _children(root))
        while pending:
            node, is_parameter = pending.popleft()
            pending += ((child, False) for child in _children(node))
            if (key := node.get("$ref")) is None:
                continue
            if key not in uses:
                inside = [(child, False) for child in _children(self._target(key))]
                if inside and kept >= MAX_REFERENCES and not is_parameter:
                    continue
                pending += inside
                kept += bool(inside)
            uses[key] += 1
        return uses

    def _target(self, key: _Key) -> Schema:
        if key not in self._converted:
            shape = self._shapes[key]
            self._converted[key] = self._convert_inside(self._composer.rules(shape) | shape.own_notes, 0)
        return self._converted[key]

    def _convert(self, schema: Any, depth: int) -> Schema:
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        shape = self._composer.shape(schema)
        if shape.reference is None or not shape.rules:
            return self._convert_inside(self._composer.rules(shape) | shape.notes, depth)
        self._shapes.setdefault(shape.key, shape)
        return {"$ref": shape.key} | {
            key: note for key, note in shape.notes.items() if note != shape.own_notes.get(key)
        }

    def _convert_inside(self, merged: Schema, depth: int) -> Schema:
        if "properties" in merged:
            merged["properties"] = {name: item for name, item in merged["properties"].items() if item is not False}
        return _mapped(merged, lambda child: self._convert(child, depth + 1))


def _finished(schema: Schema, as_text: bool) -> Schema:
    """Without OpenAPI's own keywords. `additionalProperties: {}` is spelt `true`, which no reader takes for a no."""
    nullable, hidden = schema.get("nullable"), ("readOnly", "nullable", *["xml"] * (not as_text))
    schema = _in_order({key: value for key, value in compilable(schema).items() if key not in hidden}, _ORDER)
    if schema.get("additionalProperties") == {}:
        schema["additionalProperties"] = True
    if nullable and schema.keys() & {"$ref", "allOf", "anyOf", "enum", "const"}:
        notes = {key: schema.pop(key) for key in NOTES if key in schema}
        return {"anyOf": [*(schema["anyOf"] if schema.keys() == {"anyOf"} else [schema]), {"type": "null"}]} | notes
    if nullable and "type" in schema and "null" not in kinds_of(schema):
        schema["type"] = [*kinds_of(schema), "null"]
    return schema


def _in_order(schema: Schema, first: Iterable[str]) -> Schema:
    return {key: schema[key] for key in first if key in schema} | schema


def _with_children(schema: Schema) -> Iterator[Schema]:
    yield schema
    for child in _children(schema):
        yield from _with_children(child)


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
