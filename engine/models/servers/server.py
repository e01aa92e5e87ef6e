"""Keep a server running, and send it requests from any event loop."""

import asyncio
import json
import re
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import httpx

from engine.core.concurrency import TryAgain, retrying
from engine.core.errors import MAX_CAUSE, Outage, one_line
from engine.core.terminal import note
from engine.models.servers.adapters import Adapters
from engine.models.servers.process import HEALTH_SECONDS, Process
from engine.models.servers.program import Ask, Program, Written

#: The tries of one request, the starts after one death, and the health checks that a server may fail in a row.
TRIES = 3
CHECK_SECONDS = 10.0
# A GPU's memory is not free at once when its process has ended.
RESTART_SECONDS = 5.0
_ERROR = re.compile(rb'\{\s*"error"')

#: Takes what one try has written so far, and the number of its tokens that it has been given before.
Hear = Callable[[Written, int], object]


class Server:
    """It is up when this returns. Raises `InputError` if it does not start."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._name = program.settings.runtime
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self.adapters = Adapters(program.settings.request_timeout)
        self._process = Process(program)
        self.room = self._process.wait_until_ready()
        #: The process that serves, once there is one, or the reason why there will be none.
        self._serving = _pending()
        self._serving.set_result(self._process)
        self._thread = threading.Thread(target=self._supervise, name="toolgrove-server", daemon=True)
        self._thread.start()

    def _supervise(self) -> None:
        while True:
            process, missed = self._process, 0
            while missed < TRIES and not process.has_ended(CHECK_SECONDS):
                missed = 0 if process.is_healthy() else missed + 1
            self._retire(process)
            try:
                self._serving.set_result(self._restarted(hung=missed == TRIES))
            except Exception as error:
                self._serving.set_exception(Outage(one_line(error)))
                return

    def _retire(self, process: Process) -> None:
        """Stop the process. Requests wait for the next one from here on."""
        with self._lock:
            if self._serving.done() and not self._serving.exception() and self._serving.result() is process:
                self._serving = _pending()
        process.stop()

    def _restarted(self, *, hung: bool) -> Process:
        if not self._closed.is_set():
            cause = "it failed its health checks" if hung else self._process.cause()
            note(f"Starting {self._name} again: {cause}")
        failure = ""
        for attempt in range(TRIES):
            self._closed.wait(attempt * RESTART_SECONDS)
            try:
                with self._lock:
                    if self._closed.is_set():
                        break
                    self._process = Process(self._program)
                self._process.wait_until_ready()
                return self._process
            except Exception as error:
                failure = one_line(error)
        if self._closed.is_set():
            raise Outage("the model has been closed")
        raise Outage(f"{self._name} died, and {TRIES} starts failed: {failure}")

    def check_health(self) -> None:
        """A server that is starting again is not sick."""
        if (serving := self._serving).done() and (error := serving.exception()):
            raise Outage(str(error))

    async def write(self, ask: Ask, hear: Hear) -> Written:
        """A stream is given to `hear` as it grows, and from its start again if the request has to be sent again.

        Cancelling the call closes its connection, at which each of the servers drops the request.
        """
        return await retrying(partial(self._send, ask, hear), TRIES - 1)

    async def _send(self, ask: Ask, hear: Hear, attempt: int) -> Written:
        self.check_health()
        process, timeout = await asyncio.wrap_future(self._serving), self._program.settings.request_timeout
        # A client's connections belong to one event loop, and on loopback a new one costs next to nothing.
        async with httpx.AsyncClient(**process.client_options(timeout)) as client:
            try:
                refusal = ask.weights and await self.adapters.load(ask.weights, process)
                reply = refusal or await self._post(client, ask, hear)
            except httpx.TimeoutException:
                raise Outage(f"{self._name} gave no reply in {timeout:g} s; raise --request_timeout") from None
            except httpx.HTTPError as error:
                failure = one_line(error)
            else:
                if isinstance(reply, Written):
                    return reply
                failure = f"status {reply.status_code}: {process.without_key(' '.join(reply.text.split()))[:MAX_CAUSE]}"
                if not reply.is_server_error:
                    raise Outage(f"{self._name} refused a request with {failure}")
            # vLLM goes on answering for a while after its engine has died.
            if not await _is_healthy(client):
                await asyncio.to_thread(self._retire, process)
        raise TryAgain(Outage(f"{self._name} failed {TRIES} times during one request, at last with {failure}"))

    async def _post(self, client: httpx.AsyncClient, ask: Ask, hear: Hear) -> Written | httpx.Response:
        """What was written, or else the failure. One in the middle of a stream counts as status 500."""
        async with client.stream("POST", self._program.route, json=self._program.body(ask)) as reply:
            if not (ask.stream and reply.is_success):
                await reply.aread()
                return self._read(reply.content) if reply.is_success else reply
            written = Written()
            async for event in _events(reply):
                if _ERROR.match(event):
                    return httpx.Response(500, content=event)
                heard = len(written.tokens)
                written.extend(self._read(event))
                hear(written, heard)
            return written

    def _read(self, reply: bytes) -> Written:
        try:
            return self._program.read(json.loads(reply))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Outage(f"{self._name} gave a reply of an unknown shape ({one_line(error)})") from None

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        self._process.stop()
        self._thread.join()
        self.adapters.close()


async def _events(reply: httpx.Response) -> AsyncIterator[bytes]:
    """The data of server-sent events. httpx's own lines would also end at a U+2028 in the model's text."""
    rest = b""
    async for chunk in reply.aiter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                yield data


async def _is_healthy(client: httpx.AsyncClient) -> bool:
    with suppress(httpx.HTTPError):
        return (await client.get("/health", timeout=HEALTH_SECONDS)).is_success
    return False


def _pending() -> Future[Process]:
    """A future that no cancelled request can cancel for the others."""
    future: Future[Process] = Future()
    future.set_running_or_notify_cancel()
    return future
