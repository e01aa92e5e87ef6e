"""The routes that search: ToolBench's `/stream` and `/methods`, the whole tree, and retrieval alone."""

import json
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.responses import Response

from engine.retrieval.lookup import Lookup
from engine.toolbench import stream
from engine.web.questions import Question, Strict, Text, TopK
from engine.web.replies import REFUSALS, Emit, Refusal, Streamed, reply
from engine.web.service import Service
from engine.web.steps import Steps, Tree, offered_tools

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
            offer = await agent.offer(question)
            events.started(question.text, offer.method, offer.tools)
            outcome = (await agent.solve(offer, events)).outcome
            events.ended(outcome.answer, outcome.stop)

        def failed(error: Exception) -> str:
            return json.dumps(service.refuse(error).body(stream.ROUTE))

        return Streamed(service.gate.ticket(), work, failed, _LINES)

    @router.post("/search", summary="Search, and return the whole tree", response_model=Tree)
    async def search(question: Question) -> Response:
        agent.check(question)
        async with service.gate.passed():
            offer = await agent.offer(question)
            steps = Steps(offer.rules.budget.depth)
            return reply(steps.tree(offer, await agent.solve(offer, steps)).model_dump())

    @router.post("/search/stream", summary="Search, and stream the tree as it grows", **_STREAMS)
    async def search_stream(question: Question) -> Response:
        """Each line has one key: `tools` first, `step` whenever one is new or changed, and last `tree` or `error`."""
        agent.check(question)

        async def work(emit: Emit) -> None:
            offer = await agent.offer(question)
            emit(_line(tools=[tool.model_dump() for tool in offered_tools(offer)]))
            steps = Steps(offer.rules.budget.depth, lambda step: emit(_line(step=step.model_dump())))
            emit(_line(tree=steps.tree(offer, await agent.solve(offer, steps)).model_dump()))

        return Streamed(service.gate.ticket(), work, lambda error: _line(error=str(service.refuse(error))), _LINES)

    @router.get("/methods", summary="Some methods to choose from")
    async def methods() -> Methods:
        return Methods(methods=agent.methods)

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
