"""Replies, refusals, and the gate that queues requests or refuses them.

JSON goes out as ASCII, so text that UTF-8 cannot hold still arrives.
"""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, contextmanager
from typing import Any

from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine.core.errors import ContextOverflow, InputError, Outage, ToolgroveError, one_line, redact
from engine.toolbench import stream, virtual

Emit = Callable[[str], None]
_MAX_RETRY_AFTER = 60
#: Events come in bursts, and on Serve each piece of a stream is a message to the proxy.
_GATHER_SECONDS, _MAX_GATHER_SECONDS = 0.025, 0.5


class Problem(BaseModel):
    """`error` is one line of text, or under /v1 an object of `message`, `type` and `code`."""

    error: str | dict[str, str | None]


#: For the routes' docs.
REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "Bad input, a guard, or a full queue (429, with Retry-After)"},
    "5XX": {"model": Problem, "description": "The model, the retriever or a tool service gave no reply"},
}


class Refusal(ToolgroveError):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None, code: str | None = None):
        super().__init__(message)
        self.status = status
        self.headers = dict(headers or {})
        self.code = code

    @classmethod
    def of(cls, error: Exception, secrets: Collection[str]) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        message = redact(one_line(error), secrets)
        if isinstance(error, ContextOverflow):
            return cls(400, message, code="context_length_exceeded")
        return cls(400 if isinstance(error, InputError) else 502 if isinstance(error, Outage) else 500, message)

    def body(self, path: str) -> dict[str, Any]:
        """In the dialect of the route at `path`."""
        if path.startswith("/v1/"):
            kind = "server_error" if self.status >= 500 else "invalid_request_error"
            return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}
        if path == virtual.ROUTE:
            return {"error": str(self), "response": ""}
        return stream.error_event(str(self)) if path == stream.ROUTE else {"error": str(self)}

    def response(self, path: str) -> Response:
        return reply(self.body(path), self.status, self.headers)


def reply(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


class Streamed(Response):
    """Sends what `work` emits while it runs. If it fails, the stream ends with the text that `failed` gives.

    `ticket` is taken before the status is sent, so a full queue is still a refusal. The work never waits for
    the client: a slow reader holds no place, and what piles up meanwhile goes out in one piece. Unless the status is
    sent `at_once`, it waits for the first text, and a failure before that is raised.
    """

    def __init__(
        self,
        ticket: AbstractContextManager[AbstractAsyncContextManager[None]],
        work: Callable[[Emit], Awaitable[None]],
        failed: Callable[[Exception], str],
        media_type: str,
        *,
        at_once: bool = True,
    ) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers({"X-Accel-Buffering": "no"})
        self._ticket = ticket
        self._work = work
        self._failed = failed
        self._begun = at_once
        self._pieces: list[str] = []
        self._news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        worker = asyncio.create_task(self._run())
        worker.add_done_callback(lambda _: self._news.set())
        try:
            await self._gather(worker)
            if worker.done():
                worker.result()
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while True:
                self._news.clear()
                text, self._pieces, more = "".join(self._pieces), [], not worker.done()
                if text or not more:
                    await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
                if not more:
                    return
                await self._gather(worker)
        finally:
            worker.cancel()

    async def _gather(self, worker: asyncio.Task[None]) -> None:
        """Wait for news, and a little for more. While the loop runs late, starting others' work comes first."""
        await self._news.wait()
        began = time.monotonic()
        while not worker.done() and (now := time.monotonic()) - began < _MAX_GATHER_SECONDS:
            await asyncio.wait([worker], timeout=_GATHER_SECONDS)
            if time.monotonic() - now < 1.5 * _GATHER_SECONDS:
                return

    async def _run(self) -> None:
        with self._ticket as turn:
            if self._begun:
                self._news.set()
            try:
                async with turn:
                    await self._work(self._emit)
            except Exception as error:
                if not self._begun:
                    raise
                self._emit(self._failed(error))

    def _emit(self, text: str) -> None:
        self._begun = True
        self._pieces.append(text)
        self._news.set()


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

    async def narrow(self, slots: int) -> None:
        """Give up the places beyond so many, as they come free."""
        while self.slots > slots:
            await self._free.acquire()
            self.slots, self.capacity = self.slots - 1, self.capacity - 1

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
