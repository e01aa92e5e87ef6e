"""List the tools of `--openapi`: a spec's file or URL, or a config file of `openapiServers`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import urljoin

from pydantic import ConfigDict, Field, ValidationError

from engine.core.errors import LONG_SECRET, SECRET_NAME, InputError, one_line, redact, without_keys
from engine.core.terminal import note
from engine.core.tools import Binding, Effect, ToolSpec
from engine.tools.listing import MAX_TOOLS, Listing, Names
from engine.tools.openapi.document import Document, shown
from engine.tools.openapi.operations import READS, Operation, Spec
from engine.tools.openapi.request import cookies_in
from engine.tools.openapi.source import NO_SERVER, SOURCE, OpenApiTools, Target
from engine.tools.openapi.swagger import Swagger
from engine.tools.servers import ServerConfig, Url, check_url, is_url, keep_out_of_logs, keys_among, origin, read_config

_CONFIG = "openapiServers"


class Service(ServerConfig):
    model_config = ConfigDict(extra="forbid")

    spec: str
    server: Url | None = None
    query: dict[str, str] = Field(default_factory=dict)
    path_slashes: bool = False

    def keys(self) -> Iterator[str]:
        yield from super().keys()
        yield from keys_among({"spec": self.spec, "server": self.server or ""})
        given = {name: value for name, value in self.query.items() if "version" not in name.lower()}
        yield from (value for name, value in given.items() if SECRET_NAME.search(name) or len(value) >= LONG_SECRET)


def list_openapi(references: Sequence[str], taken: Iterable[str] = ()) -> Listing:
    """`taken` holds the names of the other tools. Raises `InputError`."""
    names, services = Names(taken), Names()
    bindings, secrets = [], []
    servers: dict[str, set[str]] = {}
    targets: dict[tuple[str, ...], Target] = {}
    for title, service, document in (found for reference in references for found in _services(reference)):
        name = services.claim(title)
        secrets += service.secrets()
        for operation, target, spec in _operations(service, document):
            address = (name, operation.method, operation.path)
            targets[address] = target
            reads = operation.method in READS or service.only_reads(*operation.labels)
            effect = Effect.READ if reads else Effect.IRREVERSIBLE
            servers.setdefault(name, set()).add(target.route.server)
            bindings.append(Binding(replace(spec, name=names.claim(spec.name, name), effect=effect), SOURCE, address))
    places = {name: " ".join(sorted(map(without_keys, urls - {""}))) for name, urls in servers.items()}
    lost = {address: f"{address[0]}: {NO_SERVER}" for address, target in targets.items() if not target.route.server}
    return Listing(tuple(bindings), partial(OpenApiTools, targets, tuple(secrets)), tuple(secrets), places, lost)


def _services(reference: str) -> Iterator[tuple[str, Service, Document]]:
    """A spec without a config is named by its title. Only a file can be a config, since that reads the environment."""
    service = Service(spec=reference)
    document = _document(service)
    if is_url(reference) or _CONFIG not in document.content:
        info = document.content.get("info")
        yield str(info.get("title", "api")) if isinstance(info, dict) else "api", service, document
        return
    if not (isinstance(entries := document.content[_CONFIG], dict) and entries):
        raise InputError(f"{reference}: {_CONFIG} must map each service's name to its settings")
    for name, entry in entries.items():
        service = read_config(Service, entry, f"{reference}: {name}")
        if not is_url(service.spec):
            service.spec = os.path.join(os.path.dirname(reference), service.spec)
        yield name, service, _document(service)


def _document(service: Service) -> Document:
    """The service's headers are sent for its spec only if it serves that itself."""
    keep_out_of_logs(service.secrets())
    if not is_url(service.spec):
        return Document(service.spec, {})
    try:
        own = origin(check_url(service.spec)) == origin(service.server or service.spec)
    except ValueError as error:
        raise InputError(f"--openapi: {error}") from None
    return Document(service.spec, service.headers if own else {})


def _operations(service: Service, document: Document) -> Iterator[tuple[Operation, Target, ToolSpec]]:
    fixed = {("header", name.lower()) for name in service.headers} | {("query", name.lower()) for name in service.query}
    cookies = [cookies_in(value) for name, value in service.headers.items() if name.lower() == "cookie"]
    fixed |= {("cookie", name.lower()) for names in cookies for name in names}
    place = file = shown(service.spec)
    try:
        spec = _spec(document)
        operations = list(spec.operations())
        if not 0 < len(operations) <= MAX_TOOLS:
            raise ValueError(f"it has {len(operations)} operations; expected 1 to {MAX_TOOLS}")
        service.check_names(label for operation in operations for label in operation.labels)
        for operation in operations:
            place = f"{file}: {operation.method} {operation.path}"
            if service.offers(*operation.labels):
                keyed = bool(service.server) or spec.takes_keys(operation)
                server = service.server or _server(service, document.url, spec.server_of(operation), keyed)
                route, parameters = spec.route(operation, _checked(server), fixed)
                headers, query = (service.headers, service.query) if keyed else (service.public_headers(), {})
                tool = ToolSpec(operation.title, spec.description(operation), parameters)
                yield operation, Target(route, headers, query, service.path_slashes), tool
    except (ValidationError, TypeError, AttributeError, KeyError) as error:
        raise InputError(f"{place}: not valid OpenAPI: {one_line(error)}") from None
    except ValueError as error:
        raise InputError(f"{place}: {redact(str(error), service.secrets())}") from None
    _name(f"{file}: path parameters that are not in their path cannot be sent", spec.unplaced)
    _name(f"{file}: required headers that only a config's `headers` can set", list(spec.withheld.values()))


def _name(cause: str, found: list[str]) -> None:
    if found:
        note(f"{cause}: {', '.join(found[:3])}" + f" and {len(found) - 3} more" * (len(found) > 3))


def _spec(document: Document) -> Spec:
    if (version := str(document.content.get("openapi"))).partition(".")[0] == "3":
        return Spec(document.references(), version)
    if str(document.content.get("swagger")).partition(".")[0] == "2":
        return Swagger(document.references())
    raise ValueError("not an OpenAPI spec: it has neither `openapi: 3.x` nor `swagger: 2.0`")


def _server(service: Service, fetched_from: str, given: str, keyed: bool) -> str:
    """Empty if the spec does not say. One that was fetched cannot send the user's keys to another host than its own."""
    if not is_url(url := urljoin(fetched_from, given)) or "{" in url:
        return ""
    if fetched_from and keyed and (service.headers or service.query) and origin(check_url(url)) != origin(fetched_from):
        advice = f"give its `server` in a config file of {_CONFIG}"
        raise ValueError(f"the spec would send your keys to {origin(url)}; if that is right, {advice}")
    return url


def _checked(server: str) -> str:
    if server and any(mark in check_url(server) for mark in "?#"):
        raise ValueError("a server's URL cannot have a query or a fragment")
    return server.rstrip("/")
