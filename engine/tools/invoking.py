"""Run the user's code away from the searches' event loop, so that a call that hangs holds up no other search."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from engine.core.errors import one_line


class _ToolLoop:
    """One loop for all `async` tools, since what they keep between calls, such as a client, is tied to a loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def run(self, work: Awaitable[Any]) -> Any:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, daemon=True).start()
        result, error = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_outcome(work), self._loop))
        if error:
            raise error
        return result


async def _outcome(work: Awaitable[Any]) -> tuple[Any, Exception | None]:
    """An exit would stop the loop, and a cancellation from inside the tool would pass for the caller's own."""
    try:
        return await work, None
    except (SystemExit, asyncio.CancelledError) as error:
        return None, RuntimeError(one_line(error))


_TOOL_LOOP = _ToolLoop()


async def invoke(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """A plain function runs on a thread of its own: one that hangs then holds up neither a pool nor the exit."""
    result = function(**keywords) if inspect.iscoroutinefunction(function) else await _on_thread(function, keywords)
    return await _TOOL_LOOP.run(result) if inspect.isawaitable(result) else result


async def _on_thread(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(**keywords))
        except (SystemExit, StopIteration) as error:
            future.set_exception(RuntimeError(one_line(error)))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
