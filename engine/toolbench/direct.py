"""Call APIs through the `api.py` files of a tool directory, without letting an argument move their URL.

ToolBench's generated functions put arguments into an f-string unescaped, and send the user's key there. The
f-strings are read from the source; a URL that is built in any other way is the function's own affair.
"""

import ast
import asyncio
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal
from urllib.parse import unquote

from engine.core.errors import InputError, one_line
from engine.core.files import read_text
from engine.core.plugins import run_source
from engine.core.tools import Code, Observation, derive_seed
from engine.toolbench.queries import ToolDirectory, tool_path
from engine.toolbench.service import error_in, keep_known, observe, response_schema
from engine.tools.function import invoke

#: `start` is straight after the host, as in `https://host{rest}`.
Place = Literal["host", "start", "path"]
_MAX_RESPONSE = 2048


def url_places(source: str) -> dict[str, dict[str, Place]]:
    """For each function, the parameters that go into a URL before its query, and where."""
    places: dict[str, dict[str, Place]] = {}
    for function in ast.parse(source).body:
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            names = {argument.arg for argument in (*function.args.args, *function.args.kwonlyargs)}
            texts = [node for node in ast.walk(function) if isinstance(node, ast.JoinedStr)]
            places[function.name] = dict(found for text in texts for found in _places(text, names))
    return places


def _places(text: ast.JoinedStr, parameters: set[str]) -> Iterator[tuple[str, Place]]:
    before = ""
    for part in text.values:
        if isinstance(part, ast.Constant):
            before += str(part.value)
            continue
        name = part.value.id if isinstance(part, ast.FormattedValue) and isinstance(part.value, ast.Name) else ""
        url = re.fullmatch(r"https?://([^/?#]*)(/[^?#]*)?", before)
        if url and name in parameters:
            yield name, "path" if url[2] else "start" if url[1][-1:].isalnum() else "host"
        # A leading name that is no parameter is taken for a base URL.
        before += "x" if before or name in parameters else "https://base"


def confined(arguments: dict[str, Any], places: dict[str, Place]) -> dict[str, Any]:
    """Escapes what would end the path. Raises ValueError for what would leave it, or name another host."""
    safe = dict(arguments)
    for name in places.keys() & arguments.keys():
        value, place = str(arguments[name]), places[name]
        if place == "host" and not re.fullmatch(r"[A-Za-z0-9-]+", value):
            raise ValueError(f"{name} is part of a host name, and can hold only letters, digits and hyphens")
        if place == "start" and value[:1] not in ("", "/"):
            raise ValueError(f"{name} must start with /")
        # Some clients drop tabs and line breaks, and some servers decode twice or ignore what follows a `;`.
        plain = re.sub(r"\s", "", unquote(unquote(value)))
        if re.search(r"(^|[/\\])\.\.?($|[/\\;])", plain):
            raise ValueError(f"{name} is part of a path, and cannot hold . or .. as a step")
        if "?" in value or "#" in value:
            safe[name] = value.replace("?", "%3F").replace("#", "%23")
    return safe


class DirectApis:
    """With a `rapidapi_key`, each function also gets it as `toolbench_rapidapi_key`."""

    def __init__(
        self, root: str, *, rapidapi_key: str | None, compression: str, schema_root: str | None, compat: bool
    ) -> None:
        self._root = root
        self.host = ToolDirectory(root).host
        self._extra = {} if rapidapi_key is None else {"toolbench_rapidapi_key": rapidapi_key}
        self._compression = compression
        self._schema_root = schema_root
        self._compat = compat
        self._modules: dict[Path, ModuleType] = {}
        self._places: dict[tuple[str, ...], dict[str, dict[str, Place]]] = {}
        self._found: dict[tuple[str, ...], tuple[Callable[..., Any], Any]] = {}

    def find(self, address: tuple[str, ...]) -> tuple[Callable[..., Any], Any]:
        """An API's function and its response schema. Raises `InputError`."""
        if address not in self._found:
            category, tool, api = address
            path = tool_path(self._root, category, tool) / "api.py"
            if path not in self._modules:
                text = read_text(path)
                self._modules[path] = run_source(str(path), text)
                self._places[category, tool] = url_places(text)
            function = vars(self._modules[path]).get(api)
            if not callable(function):
                raise InputError(f"{path}: there is no function {api}")
            self._found[address] = function, self._schema_root and response_schema(self._schema_root, address)
        return self._found[address]

    async def call(
        self, address: tuple[str, ...], arguments: dict[str, Any], timeout: float, *, reads: bool = False
    ) -> Observation:
        function, schema = self.find(address)
        try:
            sent = confined(arguments, self._places[address[:2]].get(address[2], {}))
        except ValueError as error:
            return Observation.failure(f"Invalid arguments: {error}", Code.BAD_INPUT)
        async with asyncio.timeout(timeout):
            try:
                result = await invoke(function, sent | self._extra)
            except Exception as error:
                code = Code.OK if self._compat else Code.TOOL_ERROR
                return Observation.failure(f"Function executing error... {one_line(error)}", code)
        error_text = error_in(result, compat=self._compat)
        # The coin of `random` is seeded by the call, so that a run can be repeated.
        heads = derive_seed(address, arguments) % 2 == 0
        if self._compression == "filter" or (self._compression == "random" and heads):
            result = keep_known(result, schema)
        return observe({"error": error_text, "response": str(result)[:_MAX_RESPONSE]}, compat=self._compat, reads=reads)
