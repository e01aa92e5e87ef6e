"""Python tools as a source, and which of them each search needs its own copy of."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import MethodType, ModuleType
from typing import Any

from engine.core.errors import InputError, one_line
from engine.core.plugins import Reference
from engine.core.tools import Binding, Effect, Observation
from engine.tools.function import Function, effect_of
from engine.tools.settings import Overrides
from engine.tools.snapshot import Scope, Snapshot
from engine.tools.tool import Action, all_actions, as_action, function_of, members
from engine.tools.toolset import Instance, Toolset, actions_of, is_langchain, is_tool, unpacked

SOURCE = "python"
_CLOSE_SECONDS = 10.0
_NO_OVERRIDES = Overrides()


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
        named = _unlisted(getattr(module, name, None) for name in module.__all__)
        return [item for item in named if inspect.isroutine(item) or _holds_tools(item)]
    public = _unlisted(item for name, item in vars(module).items() if not name.startswith("_"))
    own = [item for item in public if getattr(item, "__module__", None) == module.__name__]
    objects = [item for item in public if _holds_tools(item) and not inspect.isclass(item)]
    classes = [item for item in own if _holds_tools(item) and inspect.isclass(item) and not inspect.isabstract(item)]
    held = [part for item in objects if is_tool(item) for part in _parts(item)]
    held += _langchain_parts(list(filter(is_langchain, objects)), list(filter(is_langchain, classes)), own)
    held += [base for kind in classes for base in (*kind.__mro__[1:], function_of(kind))]
    offered = [*filter(inspect.isroutine, own), *classes, *objects]
    chosen = {id(item) for item in offered} - set(map(id, held))
    return [item for item in public if id(item) in chosen]


def _holds_tools(item: Any) -> bool:
    return is_tool(item) or is_langchain(item)


def _unlisted(items: Iterable[Any]) -> list[Any]:
    """Each item once. LangChain's tools are often made inside a list, which then stands for them."""
    found: dict[int, Any] = {}
    for item in items:
        holds = isinstance(item, list | tuple) and any(map(is_langchain, set(map(type, item))))
        found |= {id(each): each for each in (filter(is_langchain, item) if holds else [item])}
    return list(found.values())


def _langchain_parts(objects: list[Any], classes: list[type], own: list[Any]) -> list[Any]:
    """What LangChain's tools were made from, and what a toolkit offers already."""
    if not objects and not classes:
        return []
    from engine.tools.langchain import parts_of

    return list(parts_of(objects, classes, own))


def _parts(tool: Any) -> Iterator[Any]:
    yield from type(tool).__mro__
    for action in all_actions(tool):
        yield action.method
        if (owner := getattr(action.method, "__self__", tool)) is not tool:
            yield from (owner, *type(owner).__mro__)


class PythonTools:
    """A source is a `Reference`, a function, a class, an object, or what `portable` made of those.

    The address of a tool is its name. Tools that hold no state to isolate are shared by all searches.
    """

    def __init__(self, sources: Iterable[Any], overrides: Overrides = _NO_OVERRIDES) -> None:
        self.functions: dict[str, Function] = {}
        self.bindings: list[Binding] = []
        self._toolsets: dict[str, Toolset] = {}
        self._made: list[Instance] = []
        for items, make in _groups(portable(sources, overrides), overrides):
            instance = Instance(items)
            effects = instance.effects(overrides)
            classes = any(map(inspect.isclass, items))
            if make and (Effect.WRITE in effects.values() or (classes and Effect.IRREVERSIBLE in effects.values())):
                self._toolsets |= dict.fromkeys(effects, Toolset(make, effects))
            if classes:
                self._made.append(instance)
            for name, action in instance.actions.items():
                if self.functions.setdefault(name, action.function) is not action.function:
                    raise InputError(f"--tools: two tools are named {name}")
            self.bindings += instance.bindings(SOURCE, overrides)

    def toolset(self, address: tuple[str, ...]) -> Toolset | None:
        return self._toolsets.get(address[0])

    def host(self, address: tuple[str, ...]) -> str:
        return address[0]

    async def call(
        self, address: tuple[str, ...], arguments: dict[str, Any], timeout: float, *, reads: bool = False
    ) -> Observation:
        async with asyncio.timeout(timeout):
            return await self.functions[address[0]].call(arguments)

    async def aclose(self) -> None:
        for instance in self._made:
            await instance.aclose(_CLOSE_SECONDS)


def portable(sources: Iterable[Any], overrides: Overrides = _NO_OVERRIDES) -> list[Any]:
    """Put the functions, classes and objects that write, and those that share state with them, into one `Snapshot`.

    It is what each search starts from, here or on a worker. The originals are never changed.
    """
    sources = [tool for source in sources for tool in unpacked(function_of(source) or source)]
    offered = {id(s): _actions(s) for s in sources if not isinstance(s, Reference | Snapshot)}
    actions = [action for listed in offered.values() for action in listed]
    writes = [action for action in actions if overrides.effect(action.function.spec) == Effect.WRITE]
    if not writes:
        return sources
    try:
        scope = Scope([action.method for action in actions], [action.method for action in writes])
        joined = {
            key
            for key, listed in offered.items()
            if any(action in writes for action in listed) or scope.touches([action.method for action in listed])
        }
        snapshot = Snapshot([source for source in sources if id(source) in joined], scope)
    except Exception as error:
        raise InputError(
            f"--tools: each search needs its own copy of {writes[0].name}, and none can be made "
            f"({one_line(error)}); give a class or a file, which can be made afresh"
        ) from None
    return [*(source for source in sources if id(source) not in joined), snapshot]


def code_of(source: Any) -> list[Any]:
    """The things whose text tells when a source has changed. A LangChain tool's class is often not the user's."""
    if inspect.isclass(source) or not is_langchain(source):
        return [source]
    from engine.tools.langchain import functions_in

    return [part for tool in unpacked(source) for part in (tool, *functions_in(tool))]


def _actions(source: Any) -> list[Action]:
    """Those of a class are its marked methods, found without running its `__init__`."""
    if not inspect.isclass(source) or is_langchain(source):
        return actions_of(source)
    marked = {name: value for name, value in members(source).items() if inspect.isfunction(value) and effect_of(value)}
    return [as_action(MethodType(function, object.__new__(source)), name) for name, function in marked.items()]


def _groups(
    sources: Sequence[Any], overrides: Overrides
) -> Iterator[tuple[list[Any], Callable[[], Sequence[Any]] | None]]:
    """The items that can share state, with the way to make them afresh."""
    modules: dict[str, list[Reference]] = {}
    for source in sources:
        if isinstance(source, Reference):
            modules.setdefault(source.location, []).append(source)
    for source in sources:
        if isinstance(source, Snapshot):
            yield source.copy(), source.copy
        elif not isinstance(source, Reference):
            yield [source], partial(list, [source]) if inspect.isclass(source) else None
        elif references := modules.pop(source.location, None):
            yield items_of(references, source.module()), partial(_fresh_items, references, overrides)


def _fresh_items(references: Sequence[Reference], overrides: Overrides) -> list[Any]:
    """What the module only imports is not made again by running it, so that is copied."""
    first, fresh = items_of(references, references[0].module()), items_of(references, references[0].fresh_module())
    items = [item for item, old in zip(fresh, first, strict=True) if item is not old]
    for source in portable([item for item, old in zip(fresh, first, strict=True) if item is old], overrides):
        items += source.copy() if isinstance(source, Snapshot) else [source]
    return items
