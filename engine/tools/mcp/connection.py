"""One connection to an MCP server, shared by the searches of a process."""

import asyncio
import logging
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import IO, Any

import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import Implementation

from engine.core.errors import one_line, redact
from engine.core.version import __version__
from engine.tools.mcp import launcher
from engine.tools.mcp.config import Server
from engine.tools.mcp.wire import all_tools, as_sent
from engine.tools.servers import keep_out_of_logs

#: A package runner may have to download the server first.
START_SECONDS = 120.0
PROBE_SECONDS = 5.0
MAX_PAGE_BYTES = 64 << 20
_TAIL_BYTES = 4096

# Without a handler, the SDK prints a traceback for each stray line that a server writes.
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())


class TooLarge(httpx2.ReadError):
    """The SDK hands this to the call that it belongs to, as the cause of a closed connection."""


class Refused(httpx2.ReadError):
    """HTTP 401 or 403. The SDK's own error would not tell the status."""


class Throttled(httpx2.ReadError):
    """HTTP 429."""

    def __init__(self, response: httpx2.Response) -> None:
        super().__init__("HTTP 429 Too Many Requests", request=response.request)
        self.headers = response.headers


class _Capped(httpx2.AsyncByteStream):
    def __init__(self, stream: Any, max_bytes: int) -> None:
        self._stream = stream
        self._room = max_bytes

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            self._room -= len(chunk)
            if self._room < 0:
                raise TooLarge("the reply is over the size limit")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


class Connection:
    """A task of its own holds it open: the SDK's contexts must be left by the task that entered them.

    The SDK sends a tool's arguments as headers only once it has listed that tool, which `lists_first` sees to.
    """

    def __init__(self, server: Server, max_bytes: int, *, lists_first: bool = False) -> None:
        self._server = server
        self._lists_first = lists_first
        self._max_bytes = max_bytes
        self._client: Client | None = None
        self._failure: BaseException | None = None
        self._last_words = ""
        self._replies: Any = None
        self._settled = asyncio.Event()
        self._ending = asyncio.Event()
        self._probe: asyncio.Task[None] | None = None
        self.task = asyncio.create_task(self._hold())

    @property
    def ended(self) -> bool:
        """A server on stdio has gone once nothing can write to its stream of replies."""
        if self._replies and not self._replies.statistics().open_send_streams:
            self.end()
        return self._ending.is_set()

    async def client(self) -> Client | None:
        """None if the server did not start, or has gone."""
        await self._settled.wait()
        return None if self.ended else self._client

    def end(self) -> None:
        self._ending.set()

    async def aclose(self) -> None:
        if not self._settled.is_set():
            self.task.cancel()
        self.end()
        await asyncio.wait([self.task, *filter(None, [self._probe])])

    async def explain(self, error: BaseException | None = None) -> str:
        """Close the connection, and say why it failed: with the last line that the server wrote to stderr."""
        await self.aclose()
        error = self._failure or error
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if error and isinstance(error.__cause__, httpx2.HTTPError):
            error = error.__cause__
        worded = isinstance(error, MCPError | Refused | Throttled)
        cause = str(error) if worded else one_line(error) if error else "it closed"
        if isinstance(error, TimeoutError):
            cause = f"no reply in {START_SECONDS:g} s"
        return redact(cause + (f"; it wrote: {self._last_words}" if self._last_words else ""), self._server.secrets())

    def end_if_stuck(self) -> None:
        """After a timeout: a server that is only slow at one call still answers another request."""
        if not self.ended and (self._probe is None or self._probe.done()):
            self._probe = asyncio.create_task(self._ask())

    async def _ask(self) -> None:
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                if client := await self.client():
                    await client.list_tools()
        except (TimeoutError, MCPError, ValueError, RuntimeError):
            self.end()

    async def _hold(self) -> None:
        keep_out_of_logs(self._server.secrets())
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                async with asyncio.timeout(START_SECONDS) as limit, AsyncExitStack() as stack:
                    self._client = await stack.enter_async_context(await self._prepare(stack, log))
                    if self._lists_first:
                        await all_tools(self._client)
                    limit.reschedule(None)
                    self._settled.set()
                    await self._ending.wait()
            except Exception as error:
                self._failure = error
            finally:
                start = max(os.fstat(log.fileno()).st_size - _TAIL_BYTES, 0)
                tail = redact(
                    os.pread(log.fileno(), _TAIL_BYTES, start).decode(errors="replace"), self._server.secrets()
                )
                self._last_words = tail.strip().rpartition("\n")[2][:300]
                self._ending.set()
                self._settled.set()

    async def _prepare(self, stack: AsyncExitStack, log: IO[str]) -> Client:
        server = self._server
        if server.url:
            http = httpx2.AsyncClient(
                headers={**server.headers, "Accept-Encoding": "identity"},
                timeout=httpx2.Timeout(None, connect=10),
                limits=httpx2.Limits(max_connections=None),
                event_hooks={"response": [self._watch]},
            )
            await stack.enter_async_context(http)
            transport = streamable_http_client(
                server.url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
            )
        else:
            # Another node may lack the driver's folder. Its worker then starts the server in its own.
            folder = server.cwd if server.cwd and os.path.isdir(server.cwd) else None
            words = ["-I", "-S", launcher.__file__, str(os.getpid()), server.command or "", *server.args]
            launch = StdioServerParameters(command=sys.executable, args=words, env=server.env, cwd=folder)
            transport = self._child(launch, log)
        us = Implementation(name="toolgrove", version=__version__)
        return Client(transport, client_info=us, cache=None, middleware=[as_sent])

    @asynccontextmanager
    async def _child(self, launch: StdioServerParameters, log: Any) -> AsyncIterator[Any]:
        async with stdio_client(launch, log) as streams:
            self._replies = streams[0]
            yield streams

    async def _watch(self, response: httpx2.Response) -> None:
        if response.request.method != "POST":
            return
        if response.status_code in (401, 403):
            raise Refused(
                f"it refused the request (HTTP {response.status_code}); check its `headers`", request=response.request
            )
        if response.status_code == 429:
            raise Throttled(response)
        lists = response.request.headers.get("mcp-method") == "tools/list"
        response.stream = _Capped(response.stream, MAX_PAGE_BYTES if lists else self._max_bytes)
