"""Python tools as a source."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from engine.core.errors import InputError
from engine.core.tools import Observation
from engine.tools.function import Function
from engine.tools.loading import Reference

SOURCE = "python"


class PythonTools:
    """The address of a tool is its name. A module offers its `__all__`, or else its public functions."""

    def __init__(self, sources: Iterable[Reference | Callable[..., Any]]) -> None:
        self.functions: dict[str, Function] = {}
        for source in sources:
            for function in map(Function, _functions_of(source)):
                if self.functions.setdefault(function.spec.name, function) is not function:
                    raise InputError(f"--tools: two tools are named {function.spec.name}")

    async def call(self, address: tuple[str, ...], arguments: dict[str, Any], timeout: float) -> Observation:
        async with asyncio.timeout(timeout):
            return await self.functions[address[0]].call(arguments)


def _functions_of(source: Reference | Callable[..., Any]) -> list[Callable[..., Any]]:
    if not isinstance(source, Reference):
        return [source]
    value = source.load()
    if isinstance(value, ModuleType):
        own = [n for n, item in vars(value).items() if getattr(item, "__module__", None) == value.__name__]
        names = getattr(value, "__all__", [name for name in own if not name.startswith("_")])
        functions = [getattr(value, name) for name in names if inspect.isroutine(getattr(value, name, None))]
    else:
        functions = list(value) if isinstance(value, list | tuple) else [value]
    if not functions or not all(map(inspect.isroutine, functions)):
        raise InputError(f"{source.location}: expected functions to use as tools")
    return functions
