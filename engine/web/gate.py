"""So many requests run at once, so many more wait in the order of their coming, and the rest are refused."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager

from engine.web.replies import Refusal

_MAX_RETRY_AFTER = 60


class Gate:
    def __init__(self, slots: int, queue: int) -> None:
        self.slots = slots
        self.capacity = slots + queue
        self.running = 0
        self._admitted = 0
        self._free = asyncio.Semaphore(slots)
        self._usual_seconds = 0.0

    @property
    def waiting(self) -> int:
        return self._admitted - self.running

    @contextmanager
    def ticket(self) -> Iterator[AbstractAsyncContextManager[None]]:
        """A place in the queue, or a `Refusal` at once. Entering what it yields waits for the turn."""
        if self._admitted >= self.capacity:
            wait = min(max(math.ceil(self._usual_seconds / self.slots), 1), _MAX_RETRY_AFTER)
            raise Refusal(429, f"the queue is full; try again in {wait} s", {"Retry-After": str(wait)}, "queue_full")
        self._admitted += 1
        try:
            yield self._turn()
        finally:
            self._admitted -= 1

    @asynccontextmanager
    async def passed(self) -> AsyncIterator[None]:
        with self.ticket() as turn:
            async with turn:
                yield

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._free:
            self.running += 1
            started = time.monotonic()
            try:
                yield
            finally:
                self.running -= 1
                self._usual_seconds += (time.monotonic() - started - self._usual_seconds) / 8
