"""Run a coroutine from plain code, whether or not an event loop is running already."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """On a thread of its own, since a notebook already runs an event loop. An interrupt cancels the work."""
    with ThreadPoolExecutor(1) as pool:
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        loop = runner.get_loop()
        task = loop.create_task(work)
        try:
            return pool.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)
            with suppress(asyncio.CancelledError):
                pool.submit(runner.close).result()
