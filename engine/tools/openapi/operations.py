"""The operations of an OpenAPI 3 spec: for each, what a model is shown and where each of its arguments goes."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from engine.tools.foreign_schemas import Converter
from engine.tools.listing import MAX_DESCRIPTION
from engine.tools.openapi.bodies import Bodies
from engine.tools.openapi.parts import Arguments, Media, Parameter, RequestBody, Server, offered
from engine.tools.openapi.routes import SLOT, Route, Slot, is_json
from engine.tools.openapi.schemas import RequestComposer
from engine.tools.references import References, Schema, is_reference
from engine.tools.servers import HEADER_NAME

READS = ("GET", "HEAD", "QUERY")
METHODS = ("get", "head", "post", "put", "patch", "delete", "query")
# These say where a request goes, who sends it or how it is framed, so a model never sets them.
_RESERVED_HEADER = re.compile(
    r"host|accept|authorization|cookie|connection|upgrade|te|expect|forwarded|content-(type|length|encoding)|"
    r"transfer-encoding|proxy-.*|x-(forwarded|original|rewrite)-.*|x-(http-)?method(-override)?"
)
_FILLED_IN = ("host", "connection", "content-type", "content-length")


@dataclass(frozen=True, slots=True)
class Operation:
    """A broken reference in an operation, or to it, is an error only if that operation is offered."""

    method: str
    path: str
    definition: dict[str, Any]
    item: dict[str, Any]

    @property
    def title(self) -> str:
        given = unicodedata.normalize("NFKC", str(self.definition.get("operationId") or ""))
        return given if re.search("[A-Za-z]", given) else f"{self.method.lower()} {self.path}"

    @property
    def labels(self) -> tuple[str, str]:
        return str(self.definition.get("operationId") or self.title), f"{self.method} {self.path}"


class Spec:
    """A malformed spec raises ValueError, or a TypeError or AttributeError where a part has the wrong shape.

    Of the operations so far, `unplaced` names the path parameters whose path has no place for them, and `withheld`
    the headers that are asked for, and that neither a model nor the config gives.
    """

    def __init__(self, references: References, version: str) -> None:
        self.unplaced: list[str] = []
        self.withheld: dict[str, str] = {}
        self._document = references.document
        self._follow = references.follow
        composer = RequestComposer(references)
        self._converter = Converter(references, composer)
        self._bodies = Bodies(composer, version)

    def operations(self) -> Iterator[Operation]:
        for path, entry in (self._follow(self._document.get("paths")) or {}).items():
            item = {} if path.startswith("x-") else self._joined(entry)
            for key in filter(lambda key: key in item, (*METHODS, *map(str.upper, METHODS))):
                definition = item[key]
                with suppress(ValueError):
                    definition = self._joined(definition)
                yield Operation(key.upper(), path, definition, item)

    def description(self, operation: Operation) -> str:
        texts = []
        for key in ("summary", "description"):
            # Some specs refer to a file of Markdown here, which is no part of the spec.
            with suppress(ValueError):
                text = self._follow(operation.definition.get(key) or operation.item.get(key))
                texts += [text.strip()] if isinstance(text, str) else []
        return ("\n".join(dict.fromkeys(filter(None, texts))) or operation.labels[1])[:MAX_DESCRIPTION]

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
        holders = (operation.definition, operation.item, self._document)
        servers = next(filter(None, (self._follow(each.get("servers")) for each in holders)), [{"url": "/"}])
        server = Server.model_validate(self._follow(servers[0] if isinstance(servers, list) else servers))
        values = {name: each.value for name, each in server.variables.items() if each.value is not None}
        return SLOT.sub(lambda found: values.get(found[1], found[0]), server.url.strip()) or "/"

    def route(self, operation: Operation, server: str, fixed: set[tuple[str, str]]) -> tuple[Route, Schema]:
        """Also gives the tool's parameters. `fixed` holds the place and lower-case name of those in the config."""
        self._joined(operation.definition)  # Raises what `operations` has put off.
        entries, request_body = self._request(operation)
        arguments, parameters = Arguments(), list(map(Parameter.model_validate, entries))
        path = "/" + operation.path.partition("#")[0].removeprefix("/")
        path, parameters = self._placed(path, parameters, operation)
        for parameter in parameters:
            place, name = parameter.place, parameter.name.lower()
            if (place, name) in fixed:
                continue
            if place != "header" or (HEADER_NAME.fullmatch(name) and not _RESERVED_HEADER.fullmatch(name)):
                arguments.add(*self._argument(parameter), required=parameter.required or place == "path")
            elif parameter.required and name not in _FILLED_IN:
                self.withheld.setdefault(name, f"{parameter.name} of {operation.labels[1]}")
        body = self._bodies.add(RequestBody.model_validate(request_body), arguments) if request_body else None
        route = Route(operation.method, server, path, arguments.slots, body)
        return route, self._converter.parameters({"properties": arguments.schemas, "required": arguments.required})

    def _joined(self, entry: Any) -> dict[str, Any]:
        """A path item or an operation. The parameters beside a `$ref` add to those that it leads to."""
        found = self._follow(entry) or {}
        if not (is_reference(entry) and "parameters" in entry):
            return found
        both = (self._follow(each.get("parameters")) or () for each in (self._follow({"$ref": entry["$ref"]}), entry))
        return found | {"parameters": [parameter for listed in both for parameter in listed]}

    def _request(self, operation: Operation) -> tuple[list[Any], Any]:
        """The Parameter objects, and the Request Body object if there is one."""
        return self._listed(operation), self._follow(operation.definition.get("requestBody"))

    def _listed(self, operation: Operation) -> list[Any]:
        """The path's parameters and the operation's, which replace those of the same name and place."""
        found = {}
        for holder in (operation.item, operation.definition):
            for entry in map(self._follow, self._follow(holder.get("parameters")) or ()):
                place, name = entry.get("in"), str(entry.get("name"))
                found[place, name.lower() if place == "header" else name] = entry
        return list(found.values())

    def _placed(self, path: str, parameters: list[Parameter], operation: Operation) -> tuple[str, list[Parameter]]:
        """Makes the path and its parameters agree. Routers write `{id}` as `:id`, `{+id}`, `{id+}` or `{id:[0-9]+}`."""
        declared = {each.name: each for each in parameters if each.place == "path"}
        for name in declared.keys() - set(SLOT.findall(path)):
            spelt = rf"(?<=/):{re.escape(name)}(?![\w-])|\{{[+*]?{re.escape(name)}([+*?]|[:=][^{{}}]*)?\}}"
            path = re.sub(spelt, f"{{{name}}}".replace("\\", r"\\"), path)
        names = dict.fromkeys(SLOT.findall(path))
        self.unplaced += [f"{name} of {operation.labels[1]}" for name in declared if name not in names]
        in_path = [declared.get(name) or Parameter.model_validate({"in": "path", "name": name}) for name in names]
        return path, in_path + [each for each in parameters if each.place != "path"]

    def _argument(self, parameter: Parameter) -> tuple[Slot, Schema]:
        slot, schema = parameter.slot(parameter.place, parameter.name), parameter.definition
        if parameter.content:
            media_type, media = next(iter(self._follow(parameter.content).items()))
            schema = Media.model_validate(self._follow(media)).definition
            slot = Slot(slot.place, slot.name, "json" if is_json(media_type) or "*" in media_type else "text")
            schema = schema if slot.style == "json" else self._bodies.as_text(schema, media_type)
        elif schema is None:
            # Swagger writes the schema's keywords beside the name, and so do many who have moved on from it.
            schema = ({} if parameter.place != "path" else {"type": "string"}) | (parameter.model_extra or {})
        example = parameter.example
        if example is None and isinstance(parameter.examples, dict):
            with suppress(ValueError, AttributeError, StopIteration):
                example = self._follow(next(iter(parameter.examples.values()))).get("value")
        return slot, offered(schema, description=parameter.description, example=example)
