"""Python tools that share state, and one search's copy of them, which follows the branch that calls it."""

import asyncio
import copy
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from engine.core.errors import InputError, ToolgroveError, one_line
from engine.core.tools import Binding, Change, Effect, Observation
from engine.tools.function import invoke
from engine.tools.settings import Overrides
from engine.tools.snapshot import Scope, Snapshot
from engine.tools.tool import Action, Tool, all_actions, as_action, close_tool, tool_from_cls, tool_from_object

_Write = tuple[str, dict[str, Any]]


def is_tool(value: Any) -> bool:
    """Whether it is a `Tool` or a `Tool` class, ours or ToolFuse's."""
    kind = value if inspect.isclass(value) else type(value)
    return all(inspect.isfunction(getattr(kind, name, None)) for name in ("actions", "observations", "close"))


def is_langchain(value: Any) -> bool:
    """Whether it is a LangChain tool or toolkit, or the class of one. None exists before LangChain is imported."""
    base = sys.modules.get("langchain_core.tools.base")
    kinds = tuple(getattr(base, name) for name in ("BaseTool", "BaseToolkit") if hasattr(base, name))
    return issubclass(value if isinstance(value, type) else type(value), kinds)


def unpacked(item: Any) -> list[Any]:
    """The tools of a LangChain toolkit, or else the item. A toolkit's copy would not hold its tools' state."""
    if inspect.isclass(item) or not (is_langchain(item) and hasattr(item, "get_tools")):
        return [item]
    try:
        return list(item.get_tools())
    except Exception as error:
        raise InputError(f"--tools: {type(item).__name__}.get_tools() failed: {one_line(error)}") from None


def made(items: Sequence[Any]) -> list[Any]:
    """A class is called without arguments."""
    return [each for item in items for each in unpacked(_made(item) if inspect.isclass(item) else item)]


class Instance:
    """One living copy of some functions, classes and objects."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = made(items)
        self.actions: dict[str, Action] = {}
        for action in (action for item in self.items for action in actions_of(item)):
            if self.actions.setdefault(action.name, action) is not action:
                raise InputError(f"--tools: two tools are named {action.name}")

    @property
    def methods(self) -> list[Callable[..., Any]]:
        return [action.method for action in self.actions.values()]

    def effects(self, overrides: Overrides) -> dict[str, Effect]:
        return {name: overrides.effect(action.function.spec) for name, action in self.actions.items()}

    def bindings(self, source: str, overrides: Overrides) -> list[Binding]:
        """The address of a function is its name."""
        return [
            Binding(replace(self.actions[name].function.spec, effect=effect), source, (name,))
            for name, effect in self.effects(overrides).items()
        ]

    def snapshot(self, writes: Sequence[str]) -> Snapshot | None:
        """None if no copy can be made."""
        with suppress(Exception):
            return Snapshot(self.items, Scope(self.methods, [self.actions[name].method for name in writes]))
        return None

    async def aclose(self, timeout: float) -> None:
        """The results are in by now, so a `close` that fails or hangs is no reason to lose them."""
        for item in filter(is_tool, self.items):
            if type(item).close is not Tool.close:
                with suppress(Exception):
                    async with asyncio.timeout(timeout):
                        await invoke(close_tool, {"tool": item})


def actions_of(item: Any) -> list[Action]:
    if inspect.isroutine(item):
        return [as_action(item)]
    if is_langchain(item):
        from engine.tools.langchain import LangChainAction

        return [LangChainAction(tool) for tool in made([item])]
    actions = all_actions(item if is_tool(item) else tool_from_object(item))
    if not actions or type(item).__module__ == "builtins":
        raise InputError(f"--tools: a {type(item).__name__} offers nothing; mark methods with @action or @observation")
    return actions


def _made(kind: type) -> Any:
    try:
        return (kind if is_tool(kind) or is_langchain(kind) else tool_from_cls(kind))()
    except ToolgroveError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"--tools: {kind.__name__}() failed: {one_line(error)}") from None


@dataclass(frozen=True, slots=True, eq=False)
class Toolset:
    """Each search makes its own copy. `make` gives fresh items, and `effects` has that of each function."""

    make: Callable[[], Sequence[Any]]
    effects: dict[str, Effect]

    @property
    def writes(self) -> list[str]:
        return [name for name, effect in self.effects.items() if effect == Effect.WRITE]


class State:
    """Going down a path reuses the copy. Going back makes a fresh one and replays the path's writes.

    An irreversible call cannot be replayed, so fresh copies then start from a snapshot taken after it. If
    none can be taken, the state is `stuck`: later writes cannot be undone either. `same` compares a
    replayed result with the first one.
    """

    def __init__(self, toolset: Toolset, timeout: float, same: Callable[[Observation, Observation], bool]) -> None:
        self.stuck = False
        self._toolset = toolset
        self._timeout = timeout
        self._same = same
        self._make = toolset.make
        self._made_after = 0
        self._instance: Instance | None = None
        #: None while the copy's state is unknown, as after a write that timed out and may still be running.
        self._applied: list[_Write] | None = None
        self._lock = asyncio.Lock()

    async def call(self, name: str, arguments: dict[str, Any], after: Sequence[Change]) -> Observation:
        """`after` holds this toolset's changes alone. Raises TimeoutError."""
        instance = await self.reach(after)
        effect = self._toolset.effects[name]
        if effect == Effect.READ:
            return await self._run(instance, name, arguments)
        before, self._applied = _steps(after), None
        try:
            result = await self._run(instance, name, arguments)
        except TimeoutError:
            if self.stuck or effect == Effect.IRREVERSIBLE:
                self.stuck, self._applied = True, [*before, (name, arguments)]
            raise
        self._applied = before if result.code.refused else [*before, (name, arguments)]
        if effect == Effect.IRREVERSIBLE and not result.code.refused and self._toolset.writes:
            snapshot = await asyncio.to_thread(instance.snapshot, self._toolset.writes)
            self.stuck = snapshot is None
            if snapshot:
                self._make, self._made_after = snapshot.copy, len(self._applied)
        return result

    async def reach(self, changes: Sequence[Change]) -> Instance:
        async with self._lock:
            if self._instance is None or self._applied != _steps(changes):
                await self.aclose()
                async with asyncio.timeout(self._timeout):
                    instance = self._instance = await invoke(lambda: Instance(self._make()), {})
                for change in changes[self._made_after :]:
                    if self._toolset.effects[change.name] == Effect.WRITE:
                        await self._replay(instance, change)
                self._applied = _steps(changes)
            return self._instance

    async def _replay(self, instance: Instance, change: Change) -> None:
        if not self._same(await self._run(instance, change.name, change.arguments), change.result):
            raise ToolgroveError(
                f"{change.name} gave another result when it was repeated on a fresh tool; an action that can "
                "be forked must depend on the tool's own state alone, so make this one a bare @action"
            )

    async def _run(self, instance: Instance, name: str, arguments: dict[str, Any]) -> Observation:
        async with asyncio.timeout(self._timeout):
            # A copy, since the tool may keep and change what it is given, and a replay needs the original.
            return await instance.actions[name].function.call(copy.deepcopy(arguments))

    async def aclose(self) -> None:
        instance, self._instance, self._applied = self._instance, None, None
        if instance:
            await instance.aclose(self._timeout)


def _steps(changes: Sequence[Change]) -> list[_Write]:
    return [(change.name, change.arguments) for change in changes]
