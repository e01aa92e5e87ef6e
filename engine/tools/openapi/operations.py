"""The operations of a spec: for each, what a model is shown and where each of its arguments goes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field

from engine.tools.foreign_schemas import Converter, References, Schema
from engine.tools.listing import MAX_DESCRIPTION

METHODS = ("get", "head", "post", "put", "patch", "delete")
FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
SLOT = re.compile(r"\{([^{}]+)\}")
# These say where a request goes, who sends it or how it is framed, so a model never sets them.
_RESERVED_HEADER = re.compile(
    r"host|accept|authorization|cookie|connection|upgrade|te|expect|forwarded|content-(type|length|encoding)|"
    r"transfer-encoding|proxy-.*|x-(forwarded|original|rewrite)-.*|x-(http-)?method(-override)?"
)


class _Part(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class _Variable(_Part):
    default: str


class _Server(_Part):
    url: str
    variables: dict[str, _Variable] = {}


class _Media(_Part):
    definition: Any = Field(None, alias="schema")
    encoding: dict[str, dict[str, Any]] = {}


class _Body(_Part):
    description: str | None = None
    required: bool = False
    content: dict[str, _Media | None] = {}


class _Parameter(_Body):
    name: str
    place: Literal["path", "query", "header", "cookie"] = Field(alias="in")
    definition: Any = Field(None, alias="schema")
    style: str | None = None
    explode: bool | None = None
    example: Any = None


@dataclass(frozen=True, slots=True)
class Slot:
    """Where an argument goes: path, query, header, cookie, a `field` of the body, or the whole `body`.

    The style `json` stands for a parameter that has `content` in place of a schema.
    """

    place: str
    name: str
    style: str = "form"
    explode: bool = True


@dataclass(frozen=True, slots=True)
class Route:
    """`fields` gives the styles of a form's fields; that of an upload is `file`."""

    method: str
    server: str
    path: str
    slots: dict[str, Slot]
    media_type: str = ""
    fields: tuple[Slot, ...] = ()
    needs_body: bool = False


@dataclass(frozen=True, slots=True)
class Operation:
    """An operation whose references are not followed yet, so that one left out can do no harm."""

    method: str
    path: str
    definition: dict[str, Any]
    item: dict[str, Any]

    @property
    def title(self) -> str:
        given = str(self.definition.get("operationId") or "")
        return given if re.search("[A-Za-z]", given) else f"{self.method.lower()} {self.path}"

    @property
    def labels(self) -> tuple[str, str]:
        return str(self.definition.get("operationId") or self.title), f"{self.method} {self.path}"

    @property
    def description(self) -> str:
        texts = (
            str(self.definition.get(key) or self.item.get(key) or "").strip() for key in ("summary", "description")
        )
        return ("\n".join(dict.fromkeys(filter(None, texts))) or self.labels[1])[:MAX_DESCRIPTION]


class Spec:
    """A malformed spec raises ValueError, or a TypeError or AttributeError where a part has the wrong shape."""

    def __init__(self, document: dict[str, Any], references: References) -> None:
        if not str(document.get("openapi")).startswith("3."):
            found = "this is Swagger 2; convert it" if "swagger" in document else "it has no `openapi: 3.x` field"
            raise ValueError(f"not an OpenAPI 3 spec: {found}")
        self._document = document
        self._follow = references.follow
        self._converter = Converter(references)

    def operations(self) -> Iterator[Operation]:
        for path, item in (self._document.get("paths") or {}).items():
            item = {} if path.startswith("x-") else self._follow(item) or {}
            yield from (Operation(m.upper(), path, item[m] or {}, item) for m in METHODS if m in item)

    def takes_keys(self, operation: Operation) -> bool:
        """The user's keys are for the spec's server. Another gets them only if its operation asks for security."""
        own = operation.definition.get("servers") or operation.item.get("servers")
        if not own or own == self._document.get("servers"):
            return True
        security = operation.definition.get("security", self._document.get("security"))
        main = urlsplit(self.server_of(replace(operation, definition={}, item={}))).netloc
        same_host = urlsplit(self.server_of(operation)).netloc in ("", main) or not self._document.get("servers")
        return bool(security) or (security is None and same_host)

    def server_of(self, operation: Operation) -> str:
        """The first URL that the spec gives for it, which may be relative."""
        servers = operation.definition.get("servers") or operation.item.get("servers") or self._document.get("servers")
        server = _Server.model_validate(servers[0] if isinstance(servers, list) and servers else {"url": "/"})
        defaults = {name: variable.default for name, variable in server.variables.items()}
        return SLOT.sub(lambda found: defaults.get(found[1], found[0]), server.url)

    def route(self, operation: Operation, server: str, fixed: set[tuple[str, str]]) -> tuple[Route, Schema]:
        """Also gives the tool's parameters. `fixed` holds the place and lower-case name of those in the config."""
        arguments = _Arguments()
        for parameter in self._parameters(operation):
            place, name = parameter.place, parameter.name
            if (place, name.lower()) in fixed or (place == "header" and _RESERVED_HEADER.fullmatch(name.lower())):
                continue
            style = parameter.style or ("form" if place in ("query", "cookie") else "simple")
            schema = parameter.definition
            if parameter.content:
                style, schema = "json", (next(iter(parameter.content.values())) or _Media()).definition
            slot = Slot(place, name, style, style == "form" if parameter.explode is None else parameter.explode)
            schema = _noted(schema, description=parameter.description, example=parameter.example)
            arguments.add(slot, schema, required=parameter.required or place == "path")
        body = _Body.model_validate(self._follow(operation.definition.get("requestBody") or {}))
        media_type, fields = self._add_body(body, arguments) if body.content else ("", ())
        path = "/" + operation.path.partition("#")[0].removeprefix("/")
        route = Route(operation.method, server, path, arguments.slots, media_type, fields, body.required)
        return route, self._converter.parameters({"properties": arguments.schemas, "required": arguments.required})

    def _parameters(self, operation: Operation) -> list[_Parameter]:
        listed = [*(operation.item.get("parameters") or ()), *(operation.definition.get("parameters") or ())]
        found = {
            ("path", n): _Parameter.model_validate({"in": "path", "name": n}) for n in SLOT.findall(operation.path)
        }
        for parameter in (_Parameter.model_validate(self._follow(entry)) for entry in listed):
            if parameter.place != "path" or ("path", parameter.name) in found:
                found[parameter.place, parameter.name] = parameter
        return list(found.values())

    def _add_body(self, body: _Body, arguments: "_Arguments") -> tuple[str, tuple[Slot, ...]]:
        """The fields of a plain object become parameters. Any other body is one parameter."""
        offered = min(body.content, key=lambda kind: (not is_json(kind), FORM not in kind, MULTIPART not in kind))
        media = body.content[offered] or _Media()
        media_type = "application/json" if "*" in offered and is_json(offered) else offered.partition(";")[0].strip()
        structured = is_json(media_type) or media_type in (FORM, MULTIPART)
        schema = self._follow(media.definition) if structured else {"type": "string"}
        schema = schema if isinstance(schema, dict) else {}
        properties, required = schema.get("properties") or {}, schema.get("required")
        required = required if isinstance(required, list) else []
        plain = not any(schema.get(key) for key in ("allOf", "anyOf", "oneOf", "additionalProperties"))
        if properties and plain and (body.required or not required):
            for name, item in properties.items():
                arguments.add(Slot("field", name), item, required=name in required)
        else:
            whole = _noted(media.definition if structured else schema, description=body.description)
            arguments.add(Slot("body", "body"), whole, required=body.required)
        styles = [(name, rule.get("style", "form"), rule.get("explode")) for name, rule in media.encoding.items()]
        fields = [
            Slot("field", name, style, style == "form" if apart is None else apart) for name, style, apart in styles
        ]
        if media_type == MULTIPART:
            fields = [Slot("field", name, "file") for name, item in properties.items() if self._is_file(item)]
        return media_type, tuple(fields)

    def _is_file(self, schema: Any) -> bool:
        schema = self._follow(schema)
        if not isinstance(schema, dict):
            return False
        parts = [part for part in (schema, schema.get("items"), *schema.get("anyOf", ())) if isinstance(part, dict)]
        return any(part.get("format") == "binary" or "contentMediaType" in part for part in parts)


class _Arguments:
    def __init__(self) -> None:
        self.slots: dict[str, Slot] = {}
        self.schemas: dict[str, Any] = {}
        self.required: list[str] = []

    def add(self, slot: Slot, schema: Any, *, required: bool) -> None:
        """A name that is used in two places gets its place in front the second time."""
        name = slot.name
        while name in self.slots:
            name = f"{'body' if slot.place == 'field' else slot.place}_{name}"
        self.slots[name], self.schemas[name] = slot, schema
        self.required += [name] if required else []


def _noted(schema: Any, **notes: Any) -> Schema:
    given = {key: note for key, note in notes.items() if note is not None}
    return (schema if isinstance(schema, dict) else {"type": "string"} if "example" in notes else {}) | given


def is_json(media_type: str) -> bool:
    return media_type.partition(";")[0].strip().lower().endswith(("/json", "+json", "*/*", "application/*"))
