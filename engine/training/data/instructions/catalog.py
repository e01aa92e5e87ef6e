"""The APIs to write queries for, by category and tool."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from engine.core.errors import InputError
from engine.core.files import read_object, read_records
from engine.toolbench.names import standardize
from engine.toolbench.queries import ApiEntry, parse_queries
from engine.toolbench.templates import address_of
from engine.toolbench.tool_files import ToolDirectory

_TEMPLATE = "template_response"


@dataclass(frozen=True, slots=True)
class Api:
    """`template` is the shape of its reply, which a simulated tool needs."""

    entry: ApiEntry
    template: Any = None

    def listed(self) -> dict[str, Any]:
        """As an entry of a query's `api_list`."""
        return self.entry.model_dump(exclude_none=True) | ({_TEMPLATE: self.template} if self.template else {})


@dataclass(frozen=True, slots=True)
class Tool:
    """Both names are standardised."""

    category: str
    name: str
    apis: tuple[Api, ...]


def read_catalog(tool_root_dir: str | None, api_files: Sequence[str]) -> tuple[list[Tool], list[str]]:
    """The tools in a fixed order, and warnings. A tool directory's docs win over a query file's, as in a run."""
    if not (tool_root_dir or api_files):
        raise InputError("give --tool_root_dir, or --api_files: query files with inline API docs")
    found: dict[tuple[str, str, str], Api] = {}
    mentioned = set()
    for api in _apis(tool_root_dir, api_files):
        entry = api.entry
        mentioned.add(address := address_of(entry.category_name, entry.tool_name, entry.api_name))
        if known := found.get(address):
            found[address] = Api(known.entry, known.template or api.template)
        elif entry.documented:
            found[address] = api
    if not found:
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
