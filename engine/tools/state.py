"""One search's copy of a toolset, brought to the state of whichever branch calls it."""

import asyncio
import copy
from collections.abc import Callable, Sequence
from typing import Any

from engine.core.errors import ToolgroveError
from engine.core.tools import Change, Effect, Observation
from engine.tools.invoking import invoke
from engine.tools.toolset import Instance, Toolset

Step = tuple[str, dict[str, Any]]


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
        self._applied: list[Step] | None = None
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


def _steps(changes: Sequence[Change]) -> list[Step]:
    return [(change.name, change.arguments) for change in changes]
