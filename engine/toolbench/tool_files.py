"""A tool directory: `<root>/<Category>/<tool>.json`, with `<tool>/api.py` beside it."""

from pathlib import Path

from pydantic import ValidationError

from engine.core.errors import InputError, one_line
from engine.core.files import read_object
from engine.toolbench.names import category_folder, identifier, standardize
from engine.toolbench.queries import ApiEntry, Parameters, Record


class _Api(Record):
    name: str
    description: str | None = None
    required_parameters: Parameters | None = None
    optional_parameters: Parameters | None = None


class _Tool(Record):
    tool_description: str | None = None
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
            found |= {
                "api_description": api.description,
                "required_parameters": api.required_parameters or [],
                "optional_parameters": api.optional_parameters or [],
            }
        return entry.model_copy(update=found)

    def _read(self, path: Path) -> _Tool | None:
        if path not in self._tools:
            try:
                self._tools[path] = _Tool.model_validate(read_object(path)) if path.is_file() else None
            except ValidationError as error:
                raise InputError(f"{path}: {one_line(error)}") from None
        return self._tools[path]
