"""Make a `Tool` of a function, a class or an object. What is unmarked becomes an irreversible action."""

import inspect
from collections.abc import Callable
from functools import cached_property
from types import FunctionType
from typing import Any

from engine.tools.tool import Action, Tool, as_action, members

_FOR_SCORING = "read_state"


def tool(source: Any) -> Any:
    """A class or a function gives a `Tool` class, and any other object a `Tool`."""
    if inspect.isclass(source):
        return tool_from_cls(source)
    return tool_from_function(source) if inspect.isroutine(source) else tool_from_object(source)


def tool_from_cls(cls: type) -> type[Tool]:
    """A subclass that offers the public methods."""
    if issubclass(cls, Tool):
        return cls
    offered = cached_property(lambda self: _public_methods(self, cls))
    return type(f"{cls.__name__}Tool", (cls, Tool), {"_offered": offered, **_origin(cls)})


class _OneFunction(Tool):
    function: Callable[..., Any]

    def __init__(self) -> None:
        self.add_action(self.function)


def tool_from_function(function: Callable[..., Any]) -> type[Tool]:
    facts = {"function": staticmethod(function), **_origin(function)}
    return type(f"{function.__name__}_tool", (_OneFunction,), facts)


def function_of(source: Any) -> Callable[..., Any] | None:
    """The function that `tool` made a class of. Its state is the function's, which a new object would not renew."""
    return source.function if inspect.isclass(source) and issubclass(source, _OneFunction) else None


def tool_from_object(source: Any) -> Tool:
    """Offers the public methods, which act on `source` itself."""
    if isinstance(source, Tool):
        return source
    made = Tool()
    made._offered.update(_public_methods(source, type(source)))
    return made


def _public_methods(source: Any, kind: type) -> dict[str, Action]:
    method = FunctionType | staticmethod | classmethod
    names = [name for name, value in members(kind).items() if isinstance(value, method) and not name.startswith("_")]
    return {name: as_action(getattr(source, name), name) for name in names if name != _FOR_SCORING}


def _origin(source: Any) -> dict[str, Any]:
    return {"__module__": source.__module__, "__doc__": source.__doc__}
