"""Ask an MCP server for its tools or for a call's result, as plain JSON, however many requests that takes."""

import asyncio
from contextlib import suppress
from typing import Any

from mcp import Client, MCPError, types
from mcp.client import MCPMessage, SendNext
from mcp.shared.inbound import find_invalid_x_mcp_header, x_mcp_header_map
from pydantic import TypeAdapter

from engine.core.literals import Json
from engine.tools.listing import MAX_TOOLS

#: Pages that bring no new tool.
MAX_IDLE_PAGES = 100
_FIRST_PAUSE, _LONGEST_PAUSE, _CANCEL_SECONDS = 0.05, 1.0, 1.0
_TASKS: Json = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
_AS_SENT = "toolgrove/sent"
_ANY_RESULT: TypeAdapter[Any] = TypeAdapter(Json)
_Request = types.Request[Json, str]


class _TaskRequest(types.Request[Json, str]):
    name_param = "taskId"


async def as_sent(message: MCPMessage[Any], forward: SendNext) -> Json:
    """A middleware, which carries replies past the SDK's checks.

    Those would refuse a whole page for one odd tool, and a whole result for one odd part. The SDK is shown only the
    tools that it has to send headers for.
    """
    if types.CLIENT_CAPABILITIES_META_KEY in message.meta:
        message = message.with_meta({types.CLIENT_CAPABILITIES_META_KEY: _TASKS})
    reply = await forward(message)
    if message.method not in ("tools/list", "tools/call"):
        return reply
    tools = [
        {"name": tool["name"], "inputSchema": tool["inputSchema"] | {"type": "object"}}
        for tool in (_tools_of(reply) if message.method == "tools/list" else ())
        if types.CLIENT_CAPABILITIES_META_KEY in message.meta and header_paths(tool.get("inputSchema"))
    ]
    stand_in = {"resultType": "complete", "content": [], "tools": tools, "ttlMs": 0, "cacheScope": "private"}
    # After a page that is both first and last, the SDK would forget the headers of every tool that is not on it.
    return stand_in | {"nextCursor": "", "_meta": {_AS_SENT: reply}}


def header_paths(schema: Any) -> tuple[tuple[str, ...], ...]:
    """The places of the arguments that go into headers too."""
    return () if find_invalid_x_mcp_header(schema) else tuple(x_mcp_header_map(schema))


def _tools_of(page: Json) -> list[Json]:
    tools = page.get("tools")
    if not (isinstance(tools, list) and all(isinstance(t, dict) and isinstance(t.get("name"), str) for t in tools)):
        raise ValueError("a page is not a list of tools with names")
    return tools


async def all_tools(client: Client) -> list[Json]:
    """Those of every page, each once. This also teaches the client their headers. Raises ValueError and MCPError."""
    tools: dict[str, Json] = {}
    cursor, asked, idle = None, set[str | None](), 0
    while True:
        asked.add(cursor)
        known = len(tools)
        try:
            reply = await client.list_tools(cursor=cursor)
        except MCPError as error:
            toolless = cursor is None and client.server_capabilities.tools is None and type(error) is MCPError
            # An empty cursor is a cursor, but some servers end with one. They then refuse it, or start again.
            if toolless or (cursor == "" and error.code == types.INVALID_PARAMS):
                return list(tools.values())
            raise
        page = (reply.meta or {})[_AS_SENT]
        tools |= {repr(tool): tool for tool in _tools_of(page)}
        idle += len(tools) == known
        if not isinstance(cursor := page.get("nextCursor"), str | None):
            raise ValueError("its `nextCursor` is not a string")
        circles = len(tools) == known and cursor in asked
        if cursor is None or (circles and "" in asked):
            return list(tools.values())
        if circles or idle > MAX_IDLE_PAGES or len(tools) > MAX_TOOLS:
            raise ValueError(f"its pages do not end, or hold over {MAX_TOOLS} tools")


class Exchange:
    """One call. Once it has `begun`, no later failure shows that the tool did nothing."""

    def __init__(self, client: Client, name: str, arguments: Json, *, as_task: bool) -> None:
        self.begun = False
        self._client = client
        self._call: Json = {"name": name, "arguments": arguments} | ({"task": {}} if as_task else {})
        self._pause = _FIRST_PAUSE

    async def result(self) -> Json:
        """The last reply: a result, or the server's requests for input. The caller limits the time."""
        reply = await self._send(self._call)
        self.begun = True
        while reply.get("resultType") == "input_required" and not reply.get("inputRequests"):
            if "requestState" not in reply:
                raise ValueError("it asks for input, and does not say which")
            await self._wait()
            reply = await self._send(self._call | {"requestState": reply["requestState"]})
        task = reply if reply.get("resultType") == "task" else reply.get("task") if "task" in self._call else None
        if not isinstance(task, dict):
            return reply
        about = {"taskId": task.get("taskId")}
        try:
            reply = await self._poll(task, about) if task is reply else await self._ask("tasks/result", about)
        except asyncio.CancelledError:
            await self._cancel(about)
            raise
        if reply.get("inputRequests"):
            await self._cancel(about)
        return reply

    async def _send(self, params: Json) -> Json:
        request = _Request(method="tools/call", params=params)
        try:
            reply = await self._client.session.send_request(request, _ANY_RESULT)
        except MCPError as error:
            if error.code != types.HEADER_MISMATCH:
                raise
            await all_tools(self._client)
            reply = await self._client.session.send_request(request, _ANY_RESULT)
        return reply["_meta"][_AS_SENT]

    async def _poll(self, task: Json, about: Json) -> Json:
        while True:
            if task.get("status") == "working":
                await self._wait(task.get("pollIntervalMs"))
            task = await self._ask("tasks/get", about)
            if task.get("status") == "completed":
                return _ANY_RESULT.validate_python(task.get("result"))
            if task.get("status") == "failed":
                raise MCPError.from_error_data(types.ErrorData.model_validate(task.get("error")))
            if task.get("inputRequests"):
                return task
            if task.get("status") != "working":
                ending = f"The task is {task.get('status')}. {task.get('statusMessage') or ''}"
                raise MCPError(types.INTERNAL_ERROR, ending.strip())

    async def _wait(self, milliseconds: Any = None) -> None:
        asked = milliseconds / 1000 if isinstance(milliseconds, int | float) else self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        await asyncio.sleep(max(asked, _FIRST_PAUSE))

    async def _ask(self, method: str, about: Json) -> Json:
        return await self._client.session.send_request(_TaskRequest(method=method, params=about), _ANY_RESULT)

    async def _cancel(self, about: Json) -> None:
        with suppress(MCPError, TimeoutError):
            async with asyncio.timeout(_CANCEL_SECONDS):
                await self._ask("tasks/cancel", about)
