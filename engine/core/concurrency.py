"""Run many coroutines: so many at a time, at a given pace, and with one policy for trying again."""

import asyncio
import email.utils
import math
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from engine.core.errors import Outage
from engine.core.tools import Observation, Unsent

T = TypeVar("T")
MAX_WAIT = 120.0
RETRIES = 3
#: Is told the outcome of each try in this task that another will follow.
ON_RETRY: ContextVar[Callable[[Any], None] | None] = ContextVar("on_retry", default=None)


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """On a thread of its own, since a notebook already runs an event loop. An interrupt cancels the work."""
    with ThreadPoolExecutor(1) as pool:
        # A pool that is interrupted as it starts its thread would start a second, so this is done before the work.
        pool.submit(int).result()
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        loop = runner.get_loop()
        task = loop.create_task(work)
        try:
            return pool.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)
            with suppress(asyncio.CancelledError):
                pool.submit(runner.close).result()


class Pacer(Protocol):
    async def wait(self, host: str, interval: float) -> None:
        """Return no sooner than `interval` seconds after the last caller for `host` did."""
        ...


class LocalPacer:
    """Serves callers in the order of their coming. On Ray, one actor of this class paces the whole run."""

    def __init__(self) -> None:
        self._queues: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._free_at: dict[str, float] = {}

    async def wait(self, host: str, interval: float) -> None:
        async with self._queues[host]:
            await asyncio.sleep(self._free_at.get(host, 0) - time.monotonic())
            self._free_at[host] = time.monotonic() + interval


async def for_each(work: Callable[[T], Awaitable[object]], items: Iterable[T], in_flight: int) -> None:
    """Work on so many items at a time. The first error cancels the rest, and is raised."""
    queue = iter(items)

    async def take_turns() -> None:
        for item in queue:
            await work(item)

    workers = [asyncio.create_task(take_turns()) for _ in range(max(in_flight, 1))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)


class TryAgain(Exception):
    """A try failed in a way that may pass. The `outcome`, an error or a value, stands if no other try is made.

    The next try comes after `pause` seconds, or else when the reply's `headers` say, or else after a backoff.
    """

    def __init__(self, outcome: Any, headers: Mapping[str, str] | None = None, pause: float | None = None) -> None:
        self.outcome, self.headers, self.pause = outcome, headers, pause


async def retrying(send: Callable[[int], Awaitable[T]], retries: int = RETRIES) -> T:
    """Call `send` with the number of the try for as long as it raises `TryAgain`, and tries are left."""
    attempt = 0
    while True:
        try:
            return await send(attempt)
        except TryAgain as failed:
            outcome, pause = failed.outcome, backoff(attempt, failed.headers) if failed.pause is None else failed.pause
        if attempt >= retries or pause > MAX_WAIT:
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        if listener := ON_RETRY.get():
            listener(outcome)
        await asyncio.sleep(pause)
        attempt += 1


async def resending(send: Callable[[int], Awaitable[Observation]], *, reads: bool) -> Observation:
    """Send a tool's call again only if it `reads`, or if it certainly did not reach its tool.

    `send` raises `Unsent`, `Outage` if the call may have arrived, or `TryAgain` with a busy server's reply, whose code
    tells whether the call was turned away. `reads` comes from the tool's final effect, after the user's `--effects`.
    """

    async def once(attempt: int) -> Observation:
        try:
            return await send(attempt)
        except TryAgain as busy:
            if reads or busy.outcome.code.refused:
                raise
            return busy.outcome
        except Unsent as error:
            raise (error if error.lasting else TryAgain(error, error.headers)) from None
        except Outage as error:
            raise (TryAgain(error) if reads else error) from None

    return await retrying(once)


def backoff(attempt: int, headers: Mapping[str, str] | None = None) -> float:
    """The server's `Retry-After` if it gave one, else a jittered delay that doubles from half a second."""
    asked = _retry_after(headers or {})
    if asked is not None and math.isfinite(asked):
        return max(asked, 0.0)
    return min(0.5 * 2**attempt, 30.0) * random.uniform(0.75, 1.0)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            return float(headers[name]) * unit
        except (KeyError, ValueError):
            continue
    date = email.utils.parsedate_tz(headers.get("retry-after"))
    return email.utils.mktime_tz(date) - time.time() if date else None
