"""One case's time on a suite's live service: set it up, read its state once, and tear it down."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any

from engine.core.errors import Outage, one_line
from engine.tasks.suite import Case, Suite
from engine.tools.function import invoke


class Overrun(Outage):
    """A hook has run out of time. Its thread cannot be stopped, and may still change the service."""


class ServiceQueue:
    """Has the cases of each service take turns. `timeout` is for each hook."""

    def __init__(self, suite: Suite, timeout: float | None = None) -> None:
        self._suite, self._timeout = suite, timeout
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._spoilt: set[str] = set()

    @asynccontextmanager
    async def turn(self, case: Case, service: str | None) -> AsyncIterator[None]:
        """Wait for the service, and keep it set up for the block. Raises `Outage`.

        The tear-down runs whatever happens, even after a set-up that failed half way.
        """
        async with nullcontext() if service is None else self._locks[service]:
            if service in self._spoilt:
                raise Outage("a hook of an earlier case ran out of time, and may still be changing the service")
            try:
                await self._change("set_up", case, service)
                yield
            finally:
                await self._change("tear_down", case, service)

    async def _change(self, hook: str, case: Case, service: str | None) -> None:
        try:
            await call_hook(hook, getattr(self._suite, hook), case, self._timeout)
        except Overrun:
            self._spoilt |= set() if service is None else {service}
            raise


async def call_hook(name: str, hook: Callable[[Case], Any] | None, case: Case, timeout: float | None = None) -> Any:
    """A hook that fails says nothing about the agent, so it counts as an outage."""
    try:
        async with asyncio.timeout(timeout):
            return await invoke(partial(hook, case), {}) if hook else None
    except Exception as error:
        kind = Overrun if isinstance(error, TimeoutError) else Outage
        raise kind(f"the suite's {name} failed: {one_line(error)}") from None
