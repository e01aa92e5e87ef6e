"""List the tools of MCP servers. Each server is started, asked and stopped again."""

import asyncio
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from mcp import MCPError, types
from mcp.shared.inbound import find_invalid_x_mcp_header
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from engine.core.concurrency import run_to_end
from engine.core.errors import InputError, one_line, redact
from engine.core.literals import Json
from engine.core.terminal import note
from engine.core.tools import Binding, Effect, ToolSpec
from engine.tools.input_schema import parameters_of
from engine.tools.listing import MAX_DESCRIPTION, Listing, Names
from engine.tools.mcp import connection
from engine.tools.mcp.calls import SOURCE, McpTools, Terms
from engine.tools.mcp.config import Server, read_servers
from engine.tools.mcp.wire import all_tools, header_paths


@dataclass(frozen=True, slots=True)
class _Answer:
    """A server's name and tools, and whether its calls carry arguments in headers or can be tasks."""

    title: str
    tools: list[Json]
    headers: bool
    tasks: bool


def list_mcp(references: Sequence[str], taken: Iterable[str] = ()) -> Listing:
    """`taken` holds the names of the other tools. A server without a config goes by its own name."""
    configured = [found for reference in references for found in read_servers(reference)]
    for _, server in configured:
        server.cwd = os.path.abspath(server.cwd or ".")
    answers = run_to_end(_ask_all(configured))

    names, titles = Names(taken), Names()
    bindings, servers, terms, remarks = [], {}, dict[tuple[str, ...], Terms](), list[str]()
    for (_, server), answer in zip(configured, answers, strict=True):
        name = titles.claim(answer.title)
        servers[name] = server
        try:
            server.check_names(tool["name"] for tool in answer.tools)
        except ValueError as error:
            raise InputError(f"the MCP server {name}: {error}") from None
        faults = [] if answer.tools else ["it has no tools"]
        for tool, parameters in _usable(server, answer, faults):
            reads = (tool.annotations and tool.annotations.read_only_hint) or server.only_reads(tool.name)
            effect = Effect.READ if reads else Effect.IRREVERSIBLE
            spec = ToolSpec(names.claim(tool.name, name), _description(tool), parameters, effect)
            bindings.append(Binding(spec, SOURCE, (name, tool.name)))
            terms[name, tool.name] = _terms(tool, answer)
        remarks += [redact(f"the MCP server {name}: {fault}", server.secrets()) for fault in faults]
    if remarks and not bindings:
        raise InputError("; ".join(remarks[:5]))
    for remark in remarks:
        note(remark)
    secrets = tuple(secret for server in servers.values() for secret in server.secrets())
    places = {name: server.place for name, server in servers.items()}
    return Listing(tuple(bindings), partial(McpTools, servers, terms), secrets, places)


def _usable(server: Server, answer: _Answer, faults: list[str]) -> Iterator[tuple[types.Tool, Json]]:
    """Each chosen tool with its parameters. One that is malformed goes into `faults`, and keeps no other out."""
    seen = set()
    for entry in (entry for entry in answer.tools if server.offers(entry["name"])):
        try:
            if entry["name"] in seen:
                raise ValueError("an earlier tool has this name")
            seen.add(entry["name"])
            tool = types.Tool.model_validate(entry)
            if answer.headers and (fault := find_invalid_x_mcp_header(tool.input_schema)):
                raise ValueError(fault)
            yield tool, parameters_of(tool.input_schema)
        except ValueError as error:
            faults.append(f"{entry['name'][:200]} is left out: {one_line(error).removeprefix('ValueError: ')}")


def _description(tool: types.Tool) -> str:
    texts = (tool.description, tool.title, tool.annotations.title if tool.annotations else None)
    return next((text.strip()[:MAX_DESCRIPTION] for text in texts if text and text.strip()), "")


def _terms(tool: types.Tool, answer: _Answer) -> Terms:
    as_task = answer.tasks and tool.execution is not None and tool.execution.task_support == "required"
    return Terms(tool.output_schema, header_paths(tool.input_schema) if answer.headers else (), as_task)


async def _ask_all(configured: Sequence[tuple[str | None, Server]]) -> list[_Answer]:
    """Every server is stopped before the first error is raised."""
    asking = [asyncio.create_task(_ask(title, server)) for title, server in configured]
    await asyncio.gather(*asking, return_exceptions=True)
    return [task.result() for task in asking]


async def _ask(title: str | None, server: Server) -> _Answer:
    link, failure = connection.Connection(server, connection.MAX_PAGE_BYTES), None
    try:
        if client := await link.client():
            async with asyncio.timeout(connection.START_SECONDS):
                tools = await all_tools(client)
            title = title or (client.server_info and client.server_info.name) or "mcp"
            modern = client.protocol_version in MODERN_PROTOCOL_VERSIONS
            return _Answer(title, tools, modern and bool(server.url), client.server_capabilities.tasks is not None)
    except (MCPError, ValueError, TimeoutError) as error:
        failure = error
    finally:
        await link.aclose()
    cause = (await link.explain(failure)).removeprefix("ValueError: ")
    raise InputError(f"the MCP server {title or server.label} did not list its tools: {cause}")
