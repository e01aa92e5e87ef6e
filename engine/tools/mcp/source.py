"""List and call the tools of MCP servers. For a listing, each server is started, asked and stopped again."""

import asyncio
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import httpx2
from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from engine.core.concurrency import TryAgain, resending, run_to_end
from engine.core.errors import InputError, Outage, one_line, redact
from engine.core.literals import dump, encodable
from engine.core.tools import Binding, Code, Effect, Observation, ToolSpec, Unsent
from engine.tools.foreign_schemas import Converter, References
from engine.tools.listing import MAX_DESCRIPTION, MAX_TOOLS, Listing, Names
from engine.tools.mcp import connection
from engine.tools.mcp.config import Server, read_servers
from engine.tools.mcp.connection import Connection, Refused, Throttled, TooLarge

SOURCE = "mcp"
#: A result may come twice in one message, as text and as data.
_WIRE_FACTOR = 4
_ENVELOPE_BYTES = 1 << 20
MAX_PAGE_BYTES = 64 << 20


class McpTools:
    """A tool's address is its server and its name there. A server is started on first use, and again if it dies."""

    def __init__(self, servers: Mapping[str, Server], *, max_bytes: int) -> None:
        self._servers = servers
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
        try:
            async with asyncio.timeout(timeout):
                result = self._observe(await client.call_tool(tool, arguments))
        except TimeoutError:
            if child:
                connection.end_if_stuck()
            raise
        except SessionNotFoundError:
            connection.end()
            raise Unsent(f"the MCP server {name} keeps losing its session") from None
        except ConnectionClosedError as error:
            if isinstance(error.__cause__, TooLarge):
                return self._too_large()
            if isinstance(throttled := error.__cause__, Throttled) and _is_of_the_call(throttled):
                raise TryAgain(Observation.failure(str(throttled), Code.TOO_MANY_REQUESTS), throttled.headers) from None
            cause = await connection.explain(error) if child else one_line(error.__cause__ or error)
            kind = Unsent if _never_arrived(error.__cause__) else Outage
            raise kind(f"the MCP server {name} did not answer {tool}: {redact(cause, self._secrets)}") from None
        except MCPError as error:
            # The SDK's servers also give this code for a validation that fails inside a tool, after it has written.
            code = Code.BAD_INPUT if error.code == types.INVALID_PARAMS and reads else Code.NOT_WORKING
            result = Observation.failure(str(error)[: self._max_bytes], code)
        except (ValueError, RuntimeError) as error:
            result = Observation.failure(f"The server's reply is not usable: {one_line(error)}", Code.BAD_REPLY)
        return replace(result, text=encodable(redact(result.text, self._secrets)))

    def _connection(self, name: str) -> Connection:
        if name not in self._current or self._current[name].ended:
            self._current[name] = Connection(self._servers[name], _WIRE_FACTOR * self._max_bytes + _ENVELOPE_BYTES)
            self._open = [*(other for other in self._open if not other.task.done()), self._current[name]]
        return self._current[name]

    def _observe(self, result: types.CallToolResult) -> Observation:
        texts = [_text(block) for block in result.content]
        if result.is_error:
            observation = Observation.failure("\n".join(texts) or "The tool failed.", Code.TOOL_ERROR)
        else:
            observation = Observation(dump({"error": "", "response": _response(result.structured_content, texts)}))
        return self._too_large() if len(observation.text.encode(errors="replace")) > self._max_bytes else observation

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


def _response(data: Any, texts: list[str]) -> Any:
    """The SDK's servers wrap a result that is no object as `{"result": …}`. JSON inside text would be escaped twice."""
    if data is not None:
        return data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data
    text = "\n".join(texts)
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=str) if text.startswith(("{", "[")) else text
    return text


def _text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"({block.name}: {block.uri})"
    if isinstance(block, types.EmbeddedResource):
        resource = block.resource
        return resource.text if isinstance(resource, types.TextResourceContents) else f"(binary data: {resource.uri})"
    return f"({block.type}: {block.mime_type})"


def list_mcp(references: Sequence[str], taken: Iterable[str] = ()) -> Listing:
    """`taken` holds the names of the other tools. A server without a config goes by its own name."""
    configured = [found for reference in references for found in read_servers(reference)]
    for _, server in configured:
        server.cwd = os.path.abspath(server.cwd or ".")
    answers = run_to_end(_ask_all(configured))

    names, titles = Names(taken), Names()
    bindings, servers = [], {}
    for (_, server), (title, tools) in zip(configured, answers, strict=True):
        name = titles.claim(title)
        servers[name] = server
        try:
            server.check_names(tool.name for tool in tools)
            for tool in filter(lambda tool: server.offers(tool.name), tools):
                bindings.append(Binding(_spec(tool, names.claim(tool.name, name), server), SOURCE, (name, tool.name)))
        except ValueError as error:
            raise InputError(f"the MCP server {name}: {error}") from None
    secrets = tuple(secret for server in servers.values() for secret in server.secrets())
    return Listing(
        tuple(bindings), partial(McpTools, servers), secrets, {name: each.place for name, each in servers.items()}
    )


def _spec(tool: types.Tool, name: str, server: Server) -> ToolSpec:
    try:
        parameters = Converter(References(tool.input_schema)).parameters(tool.input_schema)
    except ValueError as error:
        raise ValueError(f"the schema of {tool.name}: {one_line(error).removeprefix('ValueError: ')}") from None
    reads = (tool.annotations and tool.annotations.read_only_hint) or server.only_reads(tool.name)
    description = (tool.description or tool.title or "").strip()[:MAX_DESCRIPTION]
    return ToolSpec(name, description, parameters, Effect.READ if reads else Effect.IRREVERSIBLE)


async def _ask_all(configured: Sequence[tuple[str | None, Server]]) -> list[tuple[str, list[types.Tool]]]:
    """Every server is stopped before the first error is raised."""
    asking = [asyncio.create_task(_ask(title, server)) for title, server in configured]
    await asyncio.gather(*asking, return_exceptions=True)
    return [task.result() for task in asking]


async def _ask(title: str | None, server: Server) -> tuple[str, list[types.Tool]]:
    link, failure = connection.Connection(server, MAX_PAGE_BYTES), None
    try:
        if client := await link.client():
            async with asyncio.timeout(connection.START_SECONDS):
                return title or (client.server_info and client.server_info.name) or "mcp", await _pages(client)
    except (MCPError, ValueError, TimeoutError, InputError) as error:
        failure = error
    finally:
        await link.aclose()
    raise InputError(f"the MCP server {title or server.label} did not list its tools: {await link.explain(failure)}")


async def _pages(client: Client) -> list[types.Tool]:
    tools: dict[str, types.Tool] = {}
    cursor, seen = None, set[str]()
    while True:
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        if len(tools) > MAX_TOOLS or len(seen) > MAX_TOOLS or page.next_cursor in seen:
            raise InputError(f"its pages do not end, or hold over {MAX_TOOLS} tools")
        if not (cursor := page.next_cursor):
            if not tools:
                raise InputError("it has none")
            return list(tools.values())
        seen.add(cursor)
