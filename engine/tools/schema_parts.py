"""Put together the parts of a composed schema: what it refers to, its `allOf`, and what stands beside those.

Only one level is merged at a time, so a schema that holds itself needs no care here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from engine.tools.references import MAX_DEPTH, References, Schema, is_reference
from engine.tools.schema_keywords import NOTES, combined, read_keywords

TOO_DEEP = f"a schema is nested more than {MAX_DEPTH} levels deep"
#: Specs that are split over files keep even these in one of their own.
_KEPT_APART = ("properties", "required", "enum", "allOf", "anyOf", "oneOf")


@dataclass(frozen=True, slots=True)
class _Part:
    """It keeps its `source`, so that no other schema can get that one's id."""

    source: Schema
    notes: Schema
    rules: Schema
    all_of: list[Any]
    unions: list[Schema]


@dataclass(frozen=True, slots=True)
class Shape:
    """Schemas with the same `key` allow the same values, and differ at most in their `notes`.

    `own_notes` are those of the parts that have rules. `reference` is the first that was followed, if any.
    """

    rules: list[Schema]
    notes: Schema
    own_notes: Schema
    reference: str | None

    @property
    def key(self) -> tuple[int, ...]:
        return tuple(map(id, self.rules))


class Composer:
    def __init__(self, references: References) -> None:
        self.references = references
        self._parts: dict[int, _Part] = {}
        self._rules: dict[tuple[int, ...], Schema] = {}
        self._open: set[tuple[int, ...]] = set()

    def merged(self, schema: Any) -> Schema:
        """An equal schema with no `$ref` at its top, and no `allOf` but for a second union or pattern."""
        shape = self.shape(schema)
        return self.rules(shape) | shape.notes

    def alternatives(self, schema: Any) -> list[Schema]:
        """The merged schema, and every branch of its unions and of theirs."""
        found, seen, pending = [], set(), [schema]
        for each in pending:
            if (shape := self.shape(each)).key not in seen:
                seen.add(shape.key)
                found.append(self.rules(shape) | shape.notes)
                pending += _branches(found[-1])
        return found

    def shape(self, schema: Any) -> Shape:
        parts: list[_Part] = []
        seen: set[int] = set()
        followed: list[str] = []

        def visit(source: Any, depth: int) -> None:
            if not isinstance(source, dict) or id(source) in seen:
                return
            if depth > MAX_DEPTH:
                raise ValueError(TOO_DEEP)
            seen.add(id(source))
            if is_reference(source):
                if not isinstance(self.references.end(source), dict | bool):
                    raise ValueError(f"$ref {source['$ref'].rpartition('/')[2][:200]}: it is not a schema")
                followed.append(source["$ref"])
                visit(self.references.lookup(source["$ref"]), depth + 1)
            followed.extend(source[key]["$ref"] for key in _KEPT_APART if is_reference(source.get(key)))
            for inner in (part := self._part(source)).all_of:
                visit(inner, depth + 1)
            parts.append(part)

        def is_met(union: Schema) -> bool:
            """A subtype includes its base, whose `oneOf` names that very subtype."""
            return any(id(self.references.end(each)) in seen for each in filter(is_reference, union["anyOf"]))

        visit(schema, 0)
        rules, notes, own_notes = list[Schema](), Schema(), Schema()
        for part in parts:
            own = [part.rules] * bool(part.rules) + [union for union in part.unions if not is_met(union)]
            rules += own
            notes |= part.notes
            own_notes |= part.notes if own else {}
        return Shape(rules, notes, own_notes, followed[0] if followed else None)

    def rules(self, shape: Shape) -> Schema:
        """A property that must not be sent has the schema `False`, and is never required."""
        if (key := shape.key) not in self._rules:
            if len(self._open) > MAX_DEPTH:
                raise ValueError(TOO_DEEP)
            self._open.add(key)
            self._rules[key] = self._settled(combined(shape.rules))
            self._open.remove(key)
        return self._rules[key]

    def _settled(self, rules: Schema) -> Schema:
        properties = rules.get("properties", {})
        hidden = {name: False for name, schema in properties.items() if self._hides(schema)}
        inner: list[Schema] = []

        def branch(schema: Any) -> Any:
            # A union that leads back to itself would never be checked to its end.
            if (shape := self.shape(schema)).key in self._open:
                return {}
            inner.append(own := self.rules(shape))
            asks = hidden.keys() & set(own.get("required", ()))
            return {"allOf": [schema], "properties": dict.fromkeys(sorted(asks), False)} if asks else schema

        def union(part: Schema) -> Schema:
            return part | {"anyOf": list(map(branch, part["anyOf"]))} if "anyOf" in part else part

        result: Schema = union(rules) | ({"allOf": list(map(union, rules["allOf"]))} if "allOf" in rules else {})
        named = [entry for own in inner for entry in own.get("properties", {}).items()]
        # A rule for the other names must not refuse those of a branch.
        wider = any(name not in properties for name, _ in named) or any(map(_takes_others, inner))
        if wider and _takes_others(result):
            result["additionalProperties"] = True
        elif wider:
            result.pop("additionalProperties", None)
        if hidden:
            result["properties"] = properties | hidden
        if "required" in result:
            unsent = hidden.keys() | {name for name, schema in named if schema is False}
            result["required"] = [name for name in result["required"] if name not in unsent]
            if result.get("additionalProperties") is False:
                unlisted: Schema = {name: {} for name in result["required"] if name not in properties}
                result["properties"] = result.get("properties", {}) | unlisted
        return result

    def _hides(self, schema: Any) -> bool:
        return schema is False

    def _rewritten(self, schema: Schema) -> Schema:
        return schema

    def _part(self, source: Schema) -> _Part:
        if id(source) not in self._parts:
            schema = dict(self._rewritten(source))
            for key in _KEPT_APART:
                if is_reference(schema.get(key)):
                    schema[key] = self.references.follow(schema[key])
            rules = read_keywords(schema)
            notes = {key: rules.pop(key) for key in NOTES if key in rules}
            all_of = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
            self._parts[id(source)] = _Part(source, notes, rules, all_of, [{"anyOf": u} for u in _unions(schema)])
        return self._parts[id(source)]


def _unions(schema: Schema) -> Iterator[list[Any]]:
    """Branches that only a discriminator tells apart overlap, and `oneOf` would then refuse every value.

    A condition is not kept, but the properties that depend on it are, as branches.
    """
    for key in ("anyOf", "oneOf"):
        if isinstance(schema.get(key), list) and (allowed := [each for each in schema[key] if each is not False]):
            yield allowed
    dependent = schema.get("dependentSchemas", schema.get("dependencies"))
    cases: list[list[Any]] = [[case, {}] for case in dependent.values()] if isinstance(dependent, dict) else []
    for pair in [*cases, [schema.get("then", {}), schema.get("else", {})]]:
        if any(
            isinstance(case, dict) and case.keys() & {"properties", "$ref", "allOf", "anyOf", "oneOf"} for case in pair
        ):
            yield pair


def _takes_others(rules: Schema) -> bool:
    return rules.get("additionalProperties", False) is not False


def _branches(rules: Schema) -> list[Any]:
    return [branch for part in (rules, *rules.get("allOf", ())) for branch in part.get("anyOf", ())]
