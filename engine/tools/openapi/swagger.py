"""A Swagger 2.0 spec, whose servers, parameters and bodies are put as OpenAPI 3 puts them."""

from typing import Any
from urllib.parse import urlsplit

from engine.tools.openapi.operations import Operation, Spec
from engine.tools.openapi.routes import FORM, JSON, MULTIPART, essence
from engine.tools.openapi.styles import DELIMITERS
from engine.tools.references import MAX_DEPTH, References

_STYLES = {"csv": None, "multi": None, "ssv": "spaceDelimited", "tsv": "tabDelimited", "pipes": "pipeDelimited"}


class Swagger(Spec):
    def __init__(self, references: References) -> None:
        super().__init__(references, "2.0")
        self._home = urlsplit(references.uri)

    def server_of(self, operation: Operation) -> str:
        """Where the spec is silent, the host and the scheme are those that it was fetched with."""
        path = "/" + str(self._document.get("basePath") or "").lstrip("/")
        if not (host := self._document.get("host")) or "://" in host:
            return (host or "").rstrip("/") + path
        fetched = [self._home.scheme] if self._home.scheme in ("http", "https") else []
        schemes = self._own_or_shared(operation, "schemes") or fetched
        preferred = [*fetched * (host == self._home.netloc), "https", "http"]
        return f"{next((scheme for scheme in preferred if scheme in schemes), 'https')}://{host.rstrip('/')}{path}"

    def _request(self, operation: Operation) -> tuple[list[Any], Any]:
        listed, consumes = self._listed(operation), self._own_or_shared(operation, "consumes")
        bodies, fields = ([entry for entry in listed if entry.get("in") == place] for place in ("body", "formData"))
        others = [entry | self._style(entry) for entry in listed if entry.get("in") not in ("body", "formData")]
        if fields and not bodies:
            return others, self._form(fields, consumes)
        own = [entry for entry in self._listed(Operation("", "", operation.definition, {})) if entry in bodies]
        if fields or (bodies := own or bodies)[1:]:
            raise ValueError("it has a body parameter, and also formData or a second body")
        if not bodies:
            return others, None
        media = {"schema": bodies[0].get("schema", bodies[0])}
        return others, bodies[0] | {"content": dict.fromkeys(consumes or [JSON], media)}

    def _form(self, fields: list[Any], consumes: list[str]) -> dict[str, Any]:
        """A file needs a multipart body, whatever the spec lists."""
        properties = {str(entry["name"]): entry | {"allOf": [entry.get("schema")], "required": []} for entry in fields}
        required = [str(entry["name"]) for entry in fields if str(entry.get("required")).lower() == "true"]
        encoding = {str(entry["name"]): style for entry in fields if (style := self._style(entry))}
        media = {"schema": {"type": "object", "properties": properties, "required": required}, "encoding": encoding}
        uploads = any("file" in (entry.get("type"), (entry.get("items") or {}).get("type")) for entry in fields)
        allowed = (MULTIPART,) if uploads else (FORM, MULTIPART)
        kinds = [kind for kind in consumes if essence(kind) in allowed] or allowed[:1]
        return {"required": bool(required), "content": dict.fromkeys(kinds, media)}

    def _style(self, entry: dict[str, Any]) -> dict[str, Any]:
        """An array's `collectionFormat`, and those of the arrays in it."""
        formats: list[str] = []
        while isinstance(entry, dict) and entry.get("type") == "array" and len(formats) < MAX_DEPTH:
            formats.append(entry.get("collectionFormat") or "csv")
            if formats[-1] not in _STYLES:
                raise ValueError(f"the collectionFormat {str(formats[-1])[:40]} is not one of {', '.join(_STYLES)}")
            entry = self._follow(entry.get("items"))
        if not formats:
            return {}
        inner = [DELIMITERS.get(_STYLES[each] or "", ",") for each in formats[1:]]
        return {"style": _STYLES[formats[0]], "explode": formats[0] == "multi", "inner": inner}

    def _own_or_shared(self, operation: Operation, key: str) -> list[str]:
        """An operation's empty list clears the spec's."""
        given = operation.definition.get(key, self._document.get(key)) or []
        return [given] if isinstance(given, str) else given
