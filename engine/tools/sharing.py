"""Let equal reads that are in flight at once share one request."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any

from engine.core.tools import Observation


@dataclass(slots=True)
class _Flight:
    task: asyncio.Task[Observation]
    waiting: int = 0


class SharedReads:
    """Nothing is kept once a request has ended. It is cancelled only when its last caller has left."""

    def __init__(self) -> None:
        self._flights: dict[Hashable, _Flight] = {}

    async def read(self, key: Hashable, send: Callable[[], Coroutine[Any, Any, Observation]]) -> Observation:
        flight = self._flights.get(key)
        if flight is None or flight.task.done():
            flight = self._flights[key] = _Flight(asyncio.create_task(send()))
        flight.waiting += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            flight.waiting -= 1
            if not flight.waiting:
                flight.task.cancel()
                if self._flights.get(key) is flight:
                    del self._flights[key]

    def outdate(self) -> None:
        """After a write: no later read joins a request that was sent before it."""
        self._flights.clear()
