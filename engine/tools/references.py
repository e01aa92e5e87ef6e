"""Look up the `$ref`s of a schema or a spec, by pointer, `$anchor` or `$id`, in it and in other documents."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from engine.core.errors import InputError

Schema = dict[str, Any]

MAX_DEPTH = 64
MAX_NESTING = 200
#: The keys of these are names that an author chose, and never keywords.
_NAMED = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions", "schemas", "parameters"}
    | {"requestBodies", "responses", "headers", "examples", "encoding", "pathItems"}
)
#: These hold values, in which `$ref` is a key like any other.
_VALUES = frozenset({"const", "default", "enum", "example"})
_RESOLVER = Registry[Any]().resolver()


class References:
    """`retrieve` gives the document at a URI. Every fault is a ValueError.

    In `document`, and in whatever is looked up, each `$ref` is absolute.
    """

    def __init__(self, document: Schema, uri: str = "", retrieve: Callable[[str], Any] | None = None) -> None:
        self.uri = uri
        self._retrieve = retrieve
        self._resources: dict[str, Any] = {}
        self._found: dict[str, Any] = {}
        #: Many authors give a schema an `$id`, and go on writing references that are relative to its file.
        self._by_file: dict[str, str] = {}
        self.document = self._resources[uri] = self.absolute(document)

    def absolute(self, document: Any, uri: str | None = None) -> Any:
        """A copy in which every reference is absolute. Its identifiers and anchors can then be looked up."""
        file = self.uri if uri is None else uri

        def resolved(reference: str, base: str) -> str:
            if (address := _join(base, reference)) != _join(file, reference):
                self._by_file[address] = _join(file, reference)
            return address

        def copy(value: Any, base: str, under: str, depth: int) -> Any:
            if not isinstance(value, dict | list):
                return value
            if depth > MAX_NESTING:
                raise ValueError(f"it is nested more than {MAX_NESTING} levels deep")
            if isinstance(value, list):
                return value if under == "examples" else [copy(item, base, "", depth + 1) for item in value]
            result, named = dict(value), under in _NAMED
            if isinstance(identifier := value.get("$id"), str):
                result["$id"] = _join(base, identifier).removesuffix("#")
                base = result["$id"].partition("#")[0]
                (self._found if "#" in result["$id"] else self._resources).setdefault(result["$id"], result)
            for key, item in value.items():
                if not isinstance(item, str):
                    if named or key not in _VALUES or not depth:
                        result[key] = copy(item, base, "" if named else key, depth + 1)
                elif key in ("$ref", "$dynamicRef", "$recursiveRef"):
                    result["$ref"] = resolved(result.pop(key), base)
                elif key in ("$anchor", "$dynamicAnchor"):
                    self._found.setdefault(f"{base}#{item}", result)
                elif under == "mapping" and any(mark in item for mark in ("/", "#", ".json", ".yaml", ".yml")):
                    result[key] = resolved(item, base)
            return result

        return copy(document, file, "", 0)

    def lookup(self, reference: str) -> Any:
        if reference not in self._found:
            try:
                self._found[reference] = self._find(reference)
            except ValueError as error:
                if reference not in self._by_file:
                    name = reference.removeprefix(self.uri[: self.uri.rfind("/") + 1])
                    raise ValueError(f"$ref {name[:200]}: {error}") from None
                self._found[reference] = self.lookup(self._by_file.pop(reference))
        return self._found[reference]

    def follow(self, value: Any) -> Any:
        """The value that a chain of references ends at, with the keys that stand beside them."""
        for _ in range(MAX_DEPTH):
            if not is_reference(value):
                return value
            beside = {key: item for key, item in value.items() if key != "$ref"}
            target = self.lookup(value["$ref"])
            value = target | beside if beside and isinstance(target, dict) else target
        raise ValueError("a $ref leads back to itself")

    def end(self, value: Any) -> Any:
        """The very object that a chain of references ends at, which tells whether two lead to one place."""
        self.follow(value)
        while is_reference(value):
            value = self.lookup(value["$ref"])
        return value

    def _find(self, reference: str) -> Any:
        """A pointer may pass through a `$ref`, as when all of `components/schemas` is kept in another file."""
        for _ in range(MAX_DEPTH):
            uri, _, fragment = reference.partition("#")
            value = self._document(uri)
            if fragment and not fragment.startswith("/"):
                anchor = f"{value.get('$id', uri) if isinstance(value, dict) else uri}#{fragment}"
                if anchor in self._found:
                    return self._found[anchor]
                break
            steps = fragment.split("/")[1:]
            with suppress(Unresolvable, TypeError, ValueError):
                while steps:
                    value = Resource.opaque(value).pointer(f"/{steps[0]}", _RESOLVER).contents
                    del steps[0]
                if value is not None:
                    return value
            if not is_reference(value):
                break
            reference = "/".join([value["$ref"] + "#" * ("#" not in value["$ref"]), *steps])
        raise ValueError("there is nothing at that place")

    def _document(self, uri: str) -> Any:
        if uri not in self._resources:
            if self._retrieve is None:
                raise ValueError("it is in another document")
            try:
                self._resources[uri] = self.absolute(self._retrieve(uri), uri)
            except InputError as error:
                raise ValueError(str(error)) from None
        return self._resources[uri]


def is_reference(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("$ref"), str)


def _join(base: str, reference: str) -> str:
    """`urljoin` would drop a base such as `urn:…`."""
    return base + reference if reference.startswith("#") else urljoin(base, reference)
