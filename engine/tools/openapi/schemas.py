"""What OpenAPI adds to the schema of a request: properties that are `readOnly`, and discriminators."""

from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import quote

from engine.tools.references import References, Schema, is_reference
from engine.tools.schema_parts import Composer

_OWN_TAG = ("x-discriminator-value", "x-ms-discriminator-value")


class RequestComposer(Composer):
    def __init__(self, references: References) -> None:
        super().__init__(references)
        self._shelf = references.uri + ("#/definitions" if "swagger" in references.document else "#/components/schemas")
        self._as_written = Composer(references)

    def _hides(self, schema: Any) -> bool:
        """A server fills in what is `readOnly`, so a request neither needs nor takes it."""
        return schema is False or self.shape(schema).notes.get("readOnly") is True

    def _rewritten(self, schema: Schema) -> Schema:
        """A discriminator becomes a union, in which each branch says how it is chosen."""
        given = schema.get("discriminator")
        rule = given if isinstance(given, dict) else {"propertyName": given}
        if not isinstance(field := rule.get("propertyName"), str):
            return schema
        end, mapped, tags = self.references.end, dict[int, str](), defaultdict(list)
        for tag, target in (rule.get("mapping") or {}).items():
            reference = target if "/" in target else self._reference(target)
            # Bundlers leave a mapping pointing to files that are gone. Any tag is then allowed.
            with suppress(ValueError):
                mapped[key := id(end({"$ref": reference}))] = reference
                tags[key].append(tag)
        complete = sum(map(len, tags.values())) == len(rule.get("mapping") or {})

        def tag_of(target: Any) -> Schema:
            choices = tags.get(id(target)) or (self._implied_tags(target, field) if complete else [])
            return {"properties": {field: {"enum": choices}}, "required": [field]}

        def tagged(branch: Any) -> Any:
            return (
                branch | {"allOf": [*branch.get("allOf", ()), tag_of(end(branch))]} if is_reference(branch) else branch
            )

        if listed := [key for key in ("oneOf", "anyOf") if isinstance(schema.get(key), list)]:
            return schema | {key: list(map(tagged, schema[key])) for key in listed}
        subtypes = self._subtypes(schema) | mapped
        itself = [tag_of(schema)] if subtypes.pop(id(schema), None) or not (mapped and complete) else []
        branches = [tagged({"$ref": reference}) for reference in subtypes.values()]
        return schema | {"anyOf": branches + itself} if branches else schema

    def _implied_tags(self, schema: Any, field: str) -> list[str]:
        """Without a mapping, the tag is the schema's name, unless its property lists other values."""
        if id(schema) not in self._names:
            return []
        tag = next((schema[key] for key in _OWN_TAG if key in schema), self._names[id(schema)])
        listed = self._as_written.merged(self._as_written.merged(schema).get("properties", {}).get(field))
        return [tag] if "const" not in listed and tag in listed.get("enum", [tag]) else []

    def _subtypes(self, base: Schema) -> dict[int, str]:
        """The references of the named schemas that include `base`, directly or through each other, by their ids."""
        found, pending = dict[int, str](), [id(base)]
        for parent in pending:
            new = [child for child in self._children.get(parent, ()) if child not in found]
            found |= {child: self._reference(self._names[child]) for child in new}
            pending += new
        return found

    def _reference(self, name: str) -> str:
        return f"{self._shelf}/{quote(name.replace('~', '~0').replace('/', '~1'))}"

    @cached_property
    def _names(self) -> dict[int, str]:
        """Of the spec's named schemas, by their ids. A broken one matters only to the operations that use it."""
        found: dict[int, str] = {}
        with suppress(ValueError):
            for name in self.references.follow({"$ref": self._shelf}) or ():
                with suppress(ValueError):
                    entry = self.references.lookup(self._reference(name))
                    if isinstance(schema := self.references.end(entry), dict):
                        found[id(schema)] = name if schema is entry else found.get(id(schema), name)
        return found

    @cached_property
    def _children(self) -> dict[int, list[int]]:
        found, end = defaultdict(list), self.references.end
        for child, name in self._names.items():
            with suppress(ValueError, TypeError):
                for part in filter(is_reference, end({"$ref": self._reference(name)}).get("allOf", ())):
                    found[id(end(part))].append(child)
        return found
