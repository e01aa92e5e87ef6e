"""StableToolBench's `POST /virtual`: a recorded reply, or else the real service's, or else a simulated one."""

import asyncio
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

import pydantic_core
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from engine.core.errors import InputError, Outage, ToolgroveError, one_line
from engine.core.model import Call
from engine.core.tools import Binding, Code, Effect, Observation
from engine.formats.pack import Pack
from engine.toolbench.queries import ApiEntry, ToolDirectory, category_folder, read_queries
from engine.toolbench.schemas import address_of, bind_api
from engine.tools.recording import Key
from engine.tools.replay import Miss, Replies, reply_in, succeeded
from engine.tools.toolbox import Source

ROUTE = "/virtual"
SIMULATED_HEADER = "X-Toolgrove-Simulated"

_Name = Annotated[str, Field(min_length=1, max_length=512)]


class _Body(BaseModel):
    category: _Name
    tool_name: _Name
    api_name: _Name
    tool_input: str | dict[str, Any] = ""


class ApiDocs:
    """What the simulator knows of each API: from a tool directory, or else from query files."""

    def __init__(self, pack: Pack, query_files: Iterable[str] = (), root: str | None = None) -> None:
        self._pack = pack
        self._directory = ToolDirectory(root) if root else None
        entries = (entry for path in query_files for query in read_queries(path) for entry in query.api_list or ())
        self._inline = {address_of(e.category_name, e.tool_name, e.api_name): e for e in entries if e.documented}

    def find(self, category: str, tool: str, api: str) -> tuple[Binding, bool]:
        """Also says whether the API is documented."""
        bare = ApiEntry(category_name=category, tool_name=tool, api_name=api)
        entry = self._inline.get(address_of(category, tool, api), bare)
        with suppress(OSError):
            entry = self._directory.document(entry) if self._directory else entry
        return bind_api(entry, self._pack, (), compat=False), entry.documented


@dataclass(eq=False)
class VirtualService:
    """Equal requests in flight share one reply. With `simulates`, a call that fails upstream is simulated."""

    replies: Replies
    docs: ApiDocs
    simulates: bool
    upstream: Source | None = None
    timeout: float = 120
    pending: dict[str, asyncio.Task[Observation]] = field(default_factory=dict)

    async def handle(self, request: Request) -> Response:
        """For a request that has passed the guards."""
        try:
            body = _Body.model_validate_json(await request.body())
            tool = body.tool_name.removesuffix(f"_for_{category_folder(body.category)}")
            binding, documented = self.docs.find(body.category, tool, body.api_name)
        except (ValidationError, InputError) as error:
            return _refusal(422, one_line(error))
        try:
            given = body.tool_input
            arguments = Call("", given if isinstance(given, str) else json.dumps(given)).values()
        except ValueError as error:
            return _refusal(200, f"Tool input parse error... {error}")
        try:
            reply = await self._shared(Key(binding.source, binding.address, arguments), binding, documented)
        except ToolgroveError as error:
            return _refusal(404 if isinstance(error, Miss) else 503, one_line(error))
        headers = {SIMULATED_HEADER: "1"} if reply.simulated else {}
        return Response(json.dumps(_whole(reply.text)), headers=headers, media_type="application/json")

    async def _shared(self, key: Key, binding: Binding, documented: bool) -> Observation:
        if key.call not in self.pending:
            task = self.pending[key.call] = asyncio.create_task(self._reply(key, binding, documented))
            task.add_done_callback(lambda _: self.pending.pop(key.call))
        return await asyncio.shield(self.pending[key.call])

    async def _reply(self, key: Key, binding: Binding, documented: bool) -> Observation:
        if reply := await self.replies.find(key, binding, documented=documented):
            return reply
        stand_in = self.simulates and documented
        if self.upstream:
            try:
                reply = await self.upstream.call(
                    key.address, key.arguments, self.timeout, reads=binding.spec.effect == Effect.READ
                )
            except TimeoutError:
                reply = Observation.failure(f"Timeout error... no reply in {self.timeout:g} s", Code.TIMEOUT)
            except Outage:
                if not stand_in:
                    raise
        elif self.simulates and not documented:
            raise Miss(f"{binding.spec.name} has no recorded reply, and no docs to simulate it from")
        if reply is None or (stand_in and not succeeded(reply)):
            reply = await self.replies.simulate(key, binding)
        reply = self.replies.redacted(reply)
        await self.replies.keep(key, reply)
        return reply


def _refusal(status: int, error: str) -> Response:
    return Response(json.dumps({"error": error, "response": ""}), status, media_type="application/json")


def _whole(text: str) -> dict[str, Any]:
    """An observation from an answer file may have been cut short. What is left of it is served."""
    if reply := reply_in(text):
        return reply
    with suppress(ValueError, TypeError):
        partial = pydantic_core.from_json(text.removesuffix("..."), allow_partial="trailing-strings")
        return {"error": "", "response": ""} | partial
    return {"error": "", "response": text}
