"""The tools that queries can be written for, from any source, in the one shape that the author is shown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from engine.core.errors import InputError
from engine.core.files import read_object, read_records
from engine.core.tools import Binding
from engine.toolbench.queries import ApiEntry, Parameter, ToolDirectory, parse_queries, standardize
from engine.toolbench.schemas import address_of

_TEMPLATE = "template_response"
#: The category of the tools that have names of their own, and the service of those that run in this process.
OWN, _IN_PYTHON = "own", "tools"


@dataclass(frozen=True, slots=True)
class Api:
    """`template` is the shape of its reply, which a simulated tool needs.

    A tool of Python, OpenAPI or MCP has a name of its own, and a `place` among those of the run.
    """

    entry: ApiEntry
    template: Any = None
    place: int | None = None

    def listed(self) -> dict[str, Any]:
        """As an entry of a query's `api_list`."""
        return self.entry.model_dump(exclude_none=True) | ({_TEMPLATE: self.template} if self.template else {})


@dataclass(frozen=True, slots=True)
class Tool:
    """Its name is standardised, as those in a collection are."""

    category: str
    name: str
    apis: tuple[Api, ...]

    @property
    def own(self) -> bool:
        return self.apis[0].place is not None


def own_tools(bindings: Sequence[Binding]) -> list[Tool]:
    """Each service or server is one tool, and so are all the Python functions together."""
    services: dict[str, list[Api]] = {}
    for place, binding in enumerate(bindings):
        spec, service = binding.spec, binding.address[0] if len(binding.address) > 1 else _IN_PYTHON
        needed, schemas = spec.parameters.get("required", ()), spec.parameters.get("properties", {})
        parameters = [Parameter(name=name, default=_example(schema)) for name, schema in schemas.items()]
        entry = ApiEntry(
            category_name=OWN,
            tool_name=service,
            api_name=spec.name,
            api_description=spec.description,
            required_parameters=[each for each in parameters if each.name in needed],
            optional_parameters=[each for each in parameters if each.name not in needed],
        )
        services.setdefault(service, []).append(Api(entry, place=place))
    return [Tool(OWN, standardize(service), tuple(apis)) for service, apis in services.items()]


def _example(schema: Any) -> str:
    values = isinstance(schema, dict) and (schema.get("examples") or schema.get("enum") or [schema.get("default")])
    return ", ".join(str(value) for value in values if value is not None) if isinstance(values, list) else ""


def read_catalog(tool_root_dir: str | None, api_files: Sequence[str]) -> tuple[list[Tool], list[str]]:
    """The tools in a fixed order, and warnings. A tool directory's docs win over a query file's, as in a run."""
    found: dict[tuple[str, str, str], Api] = {}
    mentioned = set()
    for api in _apis(tool_root_dir, api_files):
        entry = api.entry
        mentioned.add(address := address_of(entry.category_name, entry.tool_name, entry.api_name))
        if known := found.get(address):
            found[address] = Api(known.entry, known.template or api.template)
        elif entry.documented:
            found[address] = api
    if not found and (tool_root_dir or api_files):
        raise InputError(f"{tool_root_dir or api_files[0]}: there is no documented API")
    tools: dict[tuple[str, str], list[Api]] = {}
    for address in sorted(found):
        tools.setdefault(address[:2], []).append(found[address])
    bare = sorted(mentioned - found.keys())
    warnings = [f"{len(bare)} APIs have no docs and are left out, such as {'/'.join(bare[0])}"] if bare else []
    return [Tool(*key, tuple(apis)) for key, apis in tools.items()], warnings


def _apis(tool_root_dir: str | None, api_files: Sequence[str]) -> Iterator[Api]:
    if tool_root_dir:
        yield from map(Api, ToolDirectory(tool_root_dir).entries())
    for path in api_files:
        records = list(read_records(path))
        for query, record in zip(parse_queries(iter(records), path), records, strict=True):
            for entry, raw in zip(query.api_list or (), record.get("api_list") or (), strict=True):
                yield Api(entry, raw.get(_TEMPLATE))


def read_collections(path: str, tools: Sequence[Tool]) -> tuple[list[set[str]], list[str]]:
    """Each collection's standardised tool names, and warnings."""
    collections = []
    for title, names in read_object(path).items():
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise InputError(f"{path}: the collection {title[:80]!r} must be a list of tool names")
        collections.append(set(map(standardize, names)))
    known = {tool.name for tool in tools}
    if not any(len(names & known) > 1 for names in collections):
        raise InputError(f"{path}: no collection names two of the tools")
    unknown = sorted(set().union(*collections) - known)
    return collections, [f"{path}: {len(unknown)} tools are unknown, such as {unknown[0]}"] if unknown else []
