"""Read query files and tool directories, which hold the same API documents, and name their APIs as ToolBench does.

A tool directory is `<root>/<Category>/<tool>.json`, with `<tool>/api.py` beside it.
"""

import re
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, field_validator

from engine.core.chat import Dialogue
from engine.core.errors import InputError, validated
from engine.core.files import read_object, read_records
from engine.core.task import ExpectedCall

MAX_FUNCTION_NAME = 64
_RESERVED = frozenset({"from", "class", "return", "false", "true", "id", "and"})
_OTHER = re.compile(r"[^\u4e00-\u9fa5^a-zA-Z0-9]+")
MAX_ID_BYTES = 128
MAX_APIS = 2048
MAX_PARAMETERS = 1024
MAX_EXPECTED_CALLS = 256
_NOT_IN_ID = re.compile(r'^\.|[/\\<>:"|?*]')
Text = Annotated[str, BeforeValidator(lambda value: "" if value is None else value)]


def standardize(title: str) -> str:
    """A tool's name, and the first step for the name of an API or a parameter."""
    name = _OTHER.sub("_", title).lower().strip("_")
    return f"get_{name}" if name[:1].isdigit() else name


def identifier(title: str) -> str:
    """The name of an API or a parameter."""
    name = standardize(title)
    return f"is_{name}" if name in _RESERVED else name


def category_folder(title: str) -> str:
    return re.sub(r"[ ,/]", "_", title).replace("__", "_")


def function_name(api: str, tool: str, taken: Container[str] = ()) -> str:
    """The last 64 characters of `<api>_for_<tool>`; if those are taken, the first 64, then a number too."""
    full = f"{api}_for_{tool}"
    name = full[-MAX_FUNCTION_NAME:]
    return name if name not in taken else unique(full[:MAX_FUNCTION_NAME], taken)


def unique(name: str, taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name[: MAX_FUNCTION_NAME - 1 - len(str(number))]}_{number}"
    return candidate


class Record(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class Parameter(Record):
    name: str
    type: Text = ""
    description: Text = ""
    default: JsonValue = ""


Parameters = Annotated[list[Parameter], Field(max_length=MAX_PARAMETERS)]


class ApiEntry(Record):
    """An entry of `api_list`: a reference to an API, with or without its documentation."""

    category_name: str
    tool_name: str
    api_name: str
    api_description: str | None = None
    tool_description: str | None = None
    method: str | None = None
    required_parameters: Parameters | None = None
    optional_parameters: Parameters | None = None

    @property
    def documented(self) -> bool:
        return self.required_parameters is not None or self.optional_parameters is not None


class Query(Dialogue, Record):
    """All but `query_id`, `query` and `api_list` are Toolgrove's additions. `tools` has names, or function schemas."""

    query_id: str
    api_list: Annotated[list[ApiEntry], Field(max_length=MAX_APIS)] | None = None
    tools: Annotated[list[str | dict[str, Any]], Field(max_length=MAX_APIS)] | None = None
    expected: str | None = None
    expected_calls: Annotated[tuple[ExpectedCall, ...], Field(max_length=MAX_EXPECTED_CALLS)] | None = None
    exact: bool = False
    setup: dict[str, Any] | None = None

    @field_validator("query_id", mode="before")
    @classmethod
    def _whole_number(cls, value: Any) -> Any:
        return int(value) if isinstance(value, float) and value.is_integer() else value

    @field_validator("query_id")
    @classmethod
    def _names_a_file(cls, value: str) -> str:
        return check_id(value.strip())


def check_id(value: str) -> str:
    """Raises ValueError for an id that cannot name a file."""
    if not value or not value.isprintable() or _NOT_IN_ID.search(value):
        raise ValueError(f"{value[:80]!r} cannot be part of a file name")
    if len(value.encode()) > MAX_ID_BYTES:
        raise ValueError(f"it is longer than {MAX_ID_BYTES} bytes")
    return value


def read_queries(path: str) -> Iterator[Query]:
    return parse_queries(read_records(path), path)


def parse_queries(records: Iterator[Any], source: str) -> Iterator[Query]:
    """A query without an id takes its index. Ids that differ only in case would share a file on some systems."""
    seen: dict[str, int] = {}
    for index, record in enumerate(records):
        place = f"{source}: entry {index + 1}"
        if not isinstance(record, dict):
            raise InputError(f"{place}: expected an object with a `query` or `messages`, not {type(record).__name__}")
        query = validated(Query, record | ({"query_id": index} if record.get("query_id") is None else {}), place)
        if (first := seen.setdefault(query.query_id.casefold(), index)) != index:
            raise InputError(f"{place}: query_id {query.query_id} is also that of entry {first + 1}")
        yield query
    if not seen:
        raise InputError(f"{source}: there are no queries")


class _Api(Record):
    name: str
    description: str | None = None
    method: str | None = None
    url: str | None = None
    required_parameters: Parameters | None = None
    optional_parameters: Parameters | None = None


class _Tool(Record):
    tool_name: str | None = None
    tool_description: str | None = None
    host: str | None = None
    api_list: list[_Api]


def tool_path(root: str, category: str, tool: str) -> Path:
    """The path less its ending, from standardised names. Only a category can still hold a way out."""
    if category in ("", ".", "..") or "\\" in category or not category.isprintable():
        raise InputError(f"{category!r} cannot be the name of a category folder")
    return Path(root, category, tool)


class ToolDirectory:
    def __init__(self, root: str) -> None:
        if not Path(root).is_dir():
            raise InputError(f"{root}: no such tool directory")
        self.root = root
        self._tools: dict[Path, _Tool | None] = {}

    def file_of(self, entry: ApiEntry) -> Path:
        path = tool_path(self.root, category_folder(entry.category_name), standardize(entry.tool_name))
        return Path(f"{path}.json")

    def document(self, entry: ApiEntry) -> ApiEntry:
        """Fill in the entry from its tool's file, where there is one that lists the API."""
        tool = self._read(self.file_of(entry))
        if tool is None:
            return entry
        found: dict[str, object] = {"tool_description": tool.tool_description}
        matches = [api for api in tool.api_list if identifier(api.name) == identifier(entry.api_name)]
        if matches:
            api = next((api for api in matches if api.name == entry.api_name), matches[0])
            found |= _docs(api) | {"method": api.method or entry.method}
        return entry.model_copy(update=found)

    def entries(self) -> Iterator[ApiEntry]:
        """Every API of every tool, with its docs."""
        for path in sorted(Path(self.root).glob("[!.]*/[!.]*.json")):
            if tool := self._read(path):
                name = tool.tool_name if tool.tool_name and standardize(tool.tool_name) == path.stem else path.stem
                shared = {
                    "category_name": path.parent.name,
                    "tool_name": name,
                    "tool_description": tool.tool_description,
                }
                for api in tool.api_list:
                    yield ApiEntry.model_validate(shared | _docs(api) | {"api_name": api.name, "method": api.method})

    def host(self, address: tuple[str, ...]) -> str:
        """The host in the tool's file, or else the tool's name."""
        category, name, api = address
        if tool := self._read(Path(f"{tool_path(self.root, category, name)}.json")):
            url = next((entry.url for entry in tool.api_list if identifier(entry.name) == api), None)
            with suppress(ValueError):
                return urlsplit(url or "").netloc.rpartition("@")[2] or tool.host or name
        return name

    def _read(self, path: Path) -> _Tool | None:
        if path not in self._tools:
            self._tools[path] = validated(_Tool, read_object(path), path) if path.is_file() else None
        return self._tools[path]


def _docs(api: _Api) -> dict[str, object]:
    return {
        "api_description": api.description,
        "required_parameters": api.required_parameters or [],
        "optional_parameters": api.optional_parameters or [],
    }
