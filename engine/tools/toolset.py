"""Python tools that share state, and the way to make them afresh."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from engine.core.errors import InputError, ToolgroveError, one_line
from engine.core.task import Binding
from engine.core.tools import Effect
from engine.tools.adapters import tool_from_cls, tool_from_object
from engine.tools.invoking import invoke
from engine.tools.overrides import Overrides
from engine.tools.snapshot import Scope, Snapshot
from engine.tools.tool import Action, Tool, all_actions, as_action, close_tool


def is_tool(value: Any) -> bool:
    """Whether it is a `Tool` or a `Tool` class, ours or ToolFuse's."""
    kind = value if inspect.isclass(value) else type(value)
    return all(inspect.isfunction(getattr(kind, name, None)) for name in ("actions", "observations", "close"))


class Instance:
    """One living copy of some functions, classes and objects. A class is called without arguments."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = [_made(item) if inspect.isclass(item) else item for item in items]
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
    actions = all_actions(item if is_tool(item) else tool_from_object(item))
    if not actions or type(item).__module__ == "builtins":
        raise InputError(f"--tools: a {type(item).__name__} offers nothing; mark methods with @action or @observation")
    return actions


def _made(kind: type) -> Any:
    try:
        return (kind if is_tool(kind) else tool_from_cls(kind))()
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
