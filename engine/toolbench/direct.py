"""Call APIs through the `api.py` files of a tool directory."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from engine.core.errors import InputError, one_line
from engine.core.files import read_text
from engine.core.task import derive_seed
from engine.core.tools import Code, Observation
from engine.toolbench.replies import error_in, keep_known, observe, response_schema
from engine.toolbench.tool_files import ToolDirectory, tool_path
from engine.toolbench.url_arguments import Place, confined, url_places
from engine.tools.invoking import invoke
from engine.tools.loading import run_source

_MAX_RESPONSE = 2048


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
