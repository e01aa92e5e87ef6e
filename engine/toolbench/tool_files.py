"""A tool directory: `<root>/<Category>/<tool>.json`, with `<tool>/api.py` beside it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from engine.core.errors import InputError, validated
from engine.core.files import read_object
from engine.toolbench.names import category_folder, identifier, standardize
from engine.toolbench.queries import ApiEntry, Parameters, Record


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
