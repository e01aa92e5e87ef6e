"""The routes that search: ToolBench's `/stream` and `/methods`, the whole tree, and retrieval alone."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.responses import Response

from engine.core.concurrency import ON_RETRY
from engine.core.literals import Json
from engine.core.model import Request
from engine.core.tools import Binding, Effect
from engine.core.trajectory import Node, Trajectory, TreeRow, rows_of
from engine.inference.episode import Episode
from engine.retrieval.lookup import Lookup
from engine.search.expand import Observer
from engine.toolbench import stream
from engine.web.agent import MAX_LISTED, Question, Strict, Text, TopK
from engine.web.replies import REFUSALS, Emit, Refusal, Streamed, reply
from engine.web.service import Service

_LINES = "application/x-ndjson"
_STREAMS: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"description": "One JSON object a line", "content": {_LINES: {}}}},
}


class Methods(BaseModel):
    methods: list[str] = Field(description="The first is the default")


class Wanted(Strict):
    query: Text
    top_k: TopK | None = None
    excluded_tools: tuple[str, ...] = Field((), max_length=1000)


class Hit(BaseModel):
    category_name: str
    tool_name: str
    api_name: str
    score: float


class Hits(BaseModel):
    hits: list[Hit]


class OfferedTool(BaseModel):
    name: str
    description: str
    parameters: dict[str, Any]
    effect: Effect
    score: float | None = Field(description="The retriever's, or null for a tool that is always offered")

    @classmethod
    def of(cls, binding: Binding, score: float | None = None) -> "OfferedTool":
        """A browser reads no infinity, which a parameter may have as its default."""
        schema = json.loads(json.dumps(binding.spec.schema()), parse_constant=str)
        return cls(**schema, effect=binding.spec.effect, score=score)


class Tools(BaseModel):
    tools: list[OfferedTool] = Field(description=f"The first {MAX_LISTED}")
    total: int


class Tree(BaseModel):
    version: int = 1
    text: str
    method: str
    answer: str | None
    stop: str = Field(description="answer, exhausted, committed, or the budget that ran out")
    dropped_turns: int = Field(description="How many of the oldest turns were left out, to fit the model's context")
    seconds: float
    counts: dict[str, int]
    tools: list[OfferedTool]
    steps: list[TreeRow]


class LiveRows(Observer):
    """`changed` gets a row of the tree each time that it is new or has changed."""

    def __init__(self, changed: Callable[[TreeRow], None]) -> None:
        self._changed, self._count = changed, 0
        self._parent: int | None = None
        self._last: dict[Node, int] = {}

    def asking(self, node: Node, request: Request) -> None:
        self._parent = self._last.get(node)
        self._changed(TreeRow(id=self._count, parent=self._parent, state="thinking"))

    def replied(self, child: Node) -> None:
        for row in rows_of(child, self._count, self._parent):
            if row.name is not None:
                self._changed(replace(row, state="calling"))

    def added(self, child: Node) -> None:
        for row in rows_of(child, self._count, self._parent):
            self._last[child], self._count = row.id, row.id + 1
            self._changed(row)


def _offered(episode: Episode) -> list[OfferedTool]:
    scores = {hit.document.binding.address: hit.score for hit in episode.hits[::-1] if hit.document.binding}
    return [OfferedTool.of(each, scores.get(each.address)) for each in episode.task.bindings]


def _tree(episode: Episode, done: Trajectory) -> Json:
    ending: Json = {"answer": done.final_answer, "stop": done.stop, "seconds": done.seconds, "counts": done.counts}
    parts: Json = {"tools": _offered(episode), "steps": done.rows(done.answer)}
    parts["dropped_turns"] = done.counts["dropped_turns"]
    return Tree.model_construct(text=done.query, method=done.method, **ending, **parts).model_dump()


def search_routes(service: Service) -> APIRouter:
    router = APIRouter(responses=REFUSALS, tags=["Search"])
    agent = service.agent

    @router.get(stream.ROUTE, summary="The same as POST, body included", operation_id="stream_by_get", **_STREAMS)
    @router.post(stream.ROUTE, summary="Search, and stream ToolBench's events", **_STREAMS)
    async def toolbench_stream(question: Question) -> Response:
        """The last event is `on_request_end` or `error`. Closing the connection cancels the search."""
        agent.check(question)

        async def work(emit: Emit) -> None:
            events = stream.StreamEvents(emit)
            events.retrieving()
            episode = await agent.begin(question)
            tools = episode.pack.offer([each.spec for each in episode.task.bindings], dead_ends=episode.rules.dead_ends)
            events.started(question.text, episode.method, tools)
            done = await agent.run(episode, events)
            events.ended(done.answer, done.stop)

        def failed(error: Exception) -> str:
            return json.dumps(service.refuse(error).body(stream.ROUTE))

        return Streamed(service.gate.ticket(), work, failed, _LINES)

    @router.post("/search", summary="Search, and return the whole tree", response_model=Tree)
    async def search(question: Question) -> Response:
        agent.check(question)
        async with service.gate.passed():
            episode = await agent.begin(question)
            return reply(_tree(episode, await agent.run(episode)))

    @router.post("/search/stream", summary="Search, and stream the tree as it grows", **_STREAMS)
    async def search_stream(question: Question) -> Response:
        """Each line has one key: `tools` first, `step` whenever one is new or changed, and last `tree` or `error`."""
        agent.check(question)

        async def work(emit: Emit) -> None:
            latest: TreeRow | None = None

            def changed(row: TreeRow) -> None:
                nonlocal latest
                emit(_line(step=asdict(latest := row)))

            def tried(outcome: object) -> None:
                cause = Refusal.of(outcome, service.secrets) if isinstance(outcome, Exception) else "the tool is busy"
                if latest and latest.state != "done":
                    changed(replace(latest, retry=str(cause)))

            ON_RETRY.set(tried)
            episode = await agent.begin(question)
            emit(_line(tools=[tool.model_dump() for tool in _offered(episode)]))
            done = await agent.run(episode, LiveRows(changed))
            emit(_line(tree=_tree(episode, done)))

        return Streamed(service.gate.ticket(), work, lambda error: _line(error=str(service.refuse(error))), _LINES)

    @router.get("/methods", summary="Some methods to choose from")
    async def methods() -> Methods:
        return Methods(methods=agent.methods)

    @router.get("/tools", summary="The tools that a question gets, or that are retrieved from", response_model=Tools)
    async def tools() -> Response:
        return reply(Tools(tools=list(map(OfferedTool.of, agent.listed)), total=agent.tool_count).model_dump())

    @router.post("/retrieve", summary="Find the tools for a question", response_model=Hits)
    async def retrieve(wanted: Wanted) -> Response:
        if agent.retriever is None:
            raise Refusal(404, "this service was started without --corpus, so there is nothing to retrieve from")
        async with service.lookups.passed():
            lookup = Lookup(wanted.query, wanted.top_k or agent.top_k, wanted.excluded_tools)
            return reply({"hits": [hit.row() for hit in await agent.retriever.retrieve(lookup)]})

    return router


def _line(**event: Any) -> str:
    return json.dumps(event) + "\n"
