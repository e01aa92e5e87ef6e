"""Call the tools of MCP servers."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import httpx2
from mcp import MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from engine.core.concurrency import TryAgain, resending
from engine.core.errors import Outage, one_line, redact
from engine.core.literals import Json, dump, encodable
from engine.core.tools import Code, Observation, Unsent
from engine.tools.mcp.config import Server
from engine.tools.mcp.connection import Connection, Refused, Throttled, TooLarge
from engine.tools.mcp.results import error_text, observe
from engine.tools.mcp.wire import Exchange

SOURCE = "mcp"
#: A result may come twice in one message, as text and as data.
_WIRE_FACTOR = 4
_ENVELOPE_BYTES = 1 << 20
_MAX_HEADER_INTEGER = 2**53 - 1


@dataclass(frozen=True, slots=True)
class Terms:
    """What a tool's definition says about its calls. `headers` has the places of the arguments that go into one."""

    output_schema: Json | None
    headers: tuple[tuple[str, ...], ...]
    as_task: bool


class McpTools:
    """A tool's address is its server and its name there. A server is started on first use, and again if it dies."""

    def __init__(
        self, servers: Mapping[str, Server], terms: Mapping[tuple[str, ...], Terms], *, max_bytes: int
    ) -> None:
        self._servers = servers
        self._terms = terms
        self._max_bytes = max_bytes
        self._secrets = [secret for server in servers.values() for secret in server.secrets()]
        self._current: dict[str, Connection] = {}
        self._open: list[Connection] = []
        self._retrying: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def host(self, address: tuple[str, ...]) -> str:
        """That of a server on stdio is its name."""
        url = self._servers[address[0]].url
        return httpx2.URL(url).netloc.decode() if url else address[0]

    async def call(
        self, address: tuple[str, ...], arguments: dict[str, Any], timeout: float, *, reads: bool = False
    ) -> Observation:
        arguments = json.loads(encodable(dump(arguments)))
        if unfit := _fit_for_headers(arguments, self._terms[address].headers):
            return Observation.failure(unfit, Code.BAD_INPUT)

        async def send(attempt: int) -> Observation:
            # Further tries go one at a time, so that a call which kills the server does not take others down again.
            async with self._retrying[address[0]] if attempt else nullcontext():
                return await self._try(address, arguments, timeout, reads)

        return await resending(send, reads=reads)

    async def _try(
        self, address: tuple[str, ...], arguments: dict[str, Any], timeout: float, reads: bool
    ) -> Observation:
        name, tool = address
        connection, child = self._connection(name), not self._servers[name].url
        if (client := await connection.client()) is None:
            raise Unsent(f"the MCP server {name} is not available: {await connection.explain()}")
        exchange = Exchange(client, tool, arguments, as_task=self._terms[address].as_task)
        try:
            async with asyncio.timeout(timeout):
                reply = await exchange.result()
            result = await asyncio.to_thread(observe, reply, self._terms[address].output_schema)
        except TimeoutError:
            if child:
                connection.end_if_stuck()
            raise
        except SessionNotFoundError:
            connection.end()
            raise (Outage if exchange.begun else Unsent)(f"the MCP server {name} keeps losing its session") from None
        except ConnectionClosedError as error:
            if isinstance(error.__cause__, TooLarge):
                return self._too_large()
            if (
                isinstance(throttled := error.__cause__, Throttled)
                and _is_of_the_call(throttled)
                and not exchange.begun
            ):
                raise TryAgain(Observation.failure(str(throttled), Code.TOO_MANY_REQUESTS), throttled.headers) from None
            cause = await connection.explain(error) if child else one_line(error.__cause__ or error)
            kind = Unsent if _never_arrived(error.__cause__) and not exchange.begun else Outage
            raise kind(f"the MCP server {name} did not answer {tool}: {redact(cause, self._secrets)}") from None
        except MCPError as error:
            result = Observation.failure(error_text(error), _code(error, reads, exchange.begun))
        except (ValueError, RuntimeError) as error:
            result = Observation.failure(f"The server's reply is not usable: {one_line(error)}", Code.BAD_REPLY)
        if len(result.text.encode(errors="replace")) > self._max_bytes:
            return self._too_large()
        return replace(result, text=encodable(redact(result.text, self._secrets)))

    def _connection(self, name: str) -> Connection:
        if name not in self._current or self._current[name].ended:
            headers = any(terms.headers for address, terms in self._terms.items() if address[0] == name)
            max_bytes = _WIRE_FACTOR * self._max_bytes + _ENVELOPE_BYTES
            self._current[name] = Connection(self._servers[name], max_bytes, lists_first=headers)
            self._open = [*(other for other in self._open if not other.task.done()), self._current[name]]
        return self._current[name]

    def _too_large(self) -> Observation:
        return Observation.failure(f"The reply is over the limit of {self._max_bytes} bytes", Code.BAD_REPLY)

    async def aclose(self) -> None:
        await asyncio.gather(*(connection.aclose() for connection in self._open))


def _never_arrived(error: BaseException | None) -> bool:
    return isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | Refused) and _is_of_the_call(error)


def _is_of_the_call(error: httpx2.RequestError) -> bool:
    """The SDK also sends requests to resume a reply that broke off. Their failure says nothing about the call."""
    with suppress(RuntimeError):
        return error.request.method == "POST" and b'"tools/call"' in error.request.content
    return False


def _code(error: MCPError, reads: bool, begun: bool) -> Code:
    if error.code in (types.MISSING_REQUIRED_CLIENT_CAPABILITY, types.URL_ELICITATION_REQUIRED):
        return Code.TOOL_ERROR
    # The SDK's servers also report invalid parameters for a validation that fails inside a tool, after it has written.
    refused = (error.code == types.INVALID_PARAMS and reads) or error.code == types.HEADER_MISMATCH
    return Code.BAD_INPUT if refused and not begun else Code.NOT_WORKING


def _fit_for_headers(arguments: Json, paths: tuple[tuple[str, ...], ...]) -> str:
    """Write 42.0 as 42, as a header must have it. The result says what no header may hold."""
    for *outer, name in paths:
        holder: Any = arguments
        for key in outer:
            holder = holder.get(key) if isinstance(holder, dict) else None
        value = holder.get(name) if isinstance(holder, dict) else None
        if isinstance(value, int | float) and abs(value) > _MAX_HEADER_INTEGER:
            return f"{name} must be between -{_MAX_HEADER_INTEGER} and {_MAX_HEADER_INTEGER}."
        if isinstance(value, float) and value.is_integer():
            holder[name] = int(value)
    return ""
