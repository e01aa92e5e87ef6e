"""Which tools a file or a module offers."""

import inspect
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from engine.core.errors import InputError
from engine.tools.adapters import function_of
from engine.tools.loading import Reference
from engine.tools.tool import all_actions
from engine.tools.toolset import is_tool


def items_of(references: Sequence[Reference], module: ModuleType) -> list[Any]:
    """The functions, classes and objects that references to one module name."""
    items = []
    for reference in references:
        value = reference.pick(module)
        found = _offered_by(value) if isinstance(value, ModuleType) else value
        found = list(found) if isinstance(found, list | tuple) else [found]
        if not found or any(type(item).__module__ == "builtins" and not callable(item) for item in found):
            raise InputError(f"{reference.location}: expected functions or a Tool to use as tools")
        items += [function_of(item) or item for item in found]
    return items


def _offered_by(module: ModuleType) -> list[Any]:
    """Its `__all__`; or else its public `Tool` objects, and the functions and `Tool` classes that it defines.

    What one of these already offers, as its class, its base class or its method, is not offered again.
    """
    if hasattr(module, "__all__"):
        named = [getattr(module, name, None) for name in module.__all__]
        return [item for item in named if inspect.isroutine(item) or is_tool(item)]
    public = list({id(item): item for name, item in vars(module).items() if not name.startswith("_")}.values())
    own = [item for item in public if getattr(item, "__module__", None) == module.__name__]
    objects = [item for item in public if is_tool(item) and not inspect.isclass(item)]
    classes = [item for item in own if is_tool(item) and inspect.isclass(item)]
    held = [part for item in objects for part in _parts(item)]
    held += [base for kind in classes for base in (*kind.__mro__[1:], function_of(kind))]
    offered = [*filter(inspect.isroutine, own), *classes, *objects]
    chosen = {id(item) for item in offered} - set(map(id, held))
    return [item for item in public if id(item) in chosen]


def _parts(tool: Any) -> Iterator[Any]:
    yield from type(tool).__mro__
    for action in all_actions(tool):
        yield action.method
        if (owner := getattr(action.method, "__self__", tool)) is not tool:
            yield from (owner, *type(owner).__mro__)
