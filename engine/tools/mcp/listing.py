"""List the tools of `--mcp`. Each server is started for this, asked, and stopped again."""

import asyncio
import os
from collections.abc import Iterable, Sequence
from functools import partial

from mcp import Client, MCPError, types

from engine.core.errors import InputError, one_line
from engine.core.loops import run_to_end
from engine.core.task import Binding
from engine.core.tools import Effect, ToolSpec
from engine.tools.foreign_schemas import Converter, References
from engine.tools.listing import MAX_DESCRIPTION, MAX_TOOLS, Listing, Names
from engine.tools.mcp import connection
from engine.tools.mcp.config import Server, read_servers
from engine.tools.mcp.source import SOURCE, McpTools

MAX_PAGE_BYTES = 64 << 20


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
