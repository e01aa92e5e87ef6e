"""The OpenAI-compatible routes. One model name is the bare model, and the other is the whole agent."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from engine.core.errors import InputError
from engine.core.literals import Json
from engine.core.model import Usage, assistant
from engine.core.streams import Delta, until_stop
from engine.core.tools import Code
from engine.core.trajectory import TreeRow
from engine.web.agent import Question
from engine.web.chat import NO_ANSWER, Chat, Exchange, agent_question
from engine.web.choices import EVENTS, Ending, Outlet, Writer, ask_model, sending
from engine.web.chunks import ChatWriter, TextWriter
from engine.web.completions import Continuation, Prompts
from engine.web.options import AGENT_NAME
from engine.web.replies import REFUSALS, Emit, Refusal, Streamed, reply
from engine.web.response_events import ResponseWriter
from engine.web.responses import Inputs, renamed
from engine.web.search_routes import LiveRows
from engine.web.service import Service


def chat_routes(service: Service) -> APIRouter:
    router = APIRouter(responses=REFUSALS, tags=["OpenAI"])
    post = partial(router.post, responses={200: {"content": {EVENTS: {}}}})
    created = int(time.time())
    cards = {
        name: {"id": name, "object": "model", "created": created, "owned_by": "toolgrove"}
        for name in (service.model_name, AGENT_NAME)
    }

    class ChatRequest(Chat):
        model: str = Field(json_schema_extra={"enum": list(cards)})

    class ResponseRequest(Inputs):
        model: str = Field(json_schema_extra={"enum": list(cards)})

    class CompletionRequest(Prompts):
        model: str = Field(json_schema_extra={"enum": [service.model_name]})

    def card(name: str) -> Json:
        if name not in cards:
            raise Refusal(404, f"there is no such model; use {' or '.join(cards)}", code="model_not_found")
        return cards[name]

    def is_agent(name: str) -> bool:
        return card(name)["id"] == AGENT_NAME

    @router.get("/v1/models", summary="The bare model, and the agent")
    async def models() -> Json:
        return {"object": "list", "data": list(cards.values())}

    @router.get("/v1/models/{name:path}", summary="One of the two")
    async def model(name: str) -> Json:
        return card(name)

    @post("/v1/chat/completions", summary="Complete a conversation")
    async def chat_completions(chat: ChatRequest) -> Response:
        """The model may call the client's `tools`. The agent retrieves its own, searches, and answers."""
        writer = ChatWriter(chat, logprobs=chat.logprobs)
        if is_agent(chat.model):
            return await _ask_agent(service, chat, writer)
        return await ask_model(service, partial(Exchange, chat, service.plan), writer, stream=chat.stream)

    @post("/v1/responses", summary="The same, in the layout of the Responses API")
    async def responses(asked: ResponseRequest) -> Response:
        """Nothing is stored, so each request holds its whole conversation."""
        writer, shorten = ResponseWriter(asked), asked.truncation == "auto"

        def exchange() -> Exchange:
            with renamed():
                return Exchange(asked.chat(), service.plan, shorten=shorten)

        if not is_agent(asked.model):
            return await ask_model(service, exchange, writer, stream=asked.stream)
        if "truncation" in asked.model_fields_set and not shorten:
            raise InputError("truncation: the agent always leaves out the turns that do not fit")
        with renamed():
            return await _ask_agent(service, asked.chat(), writer)

    @post("/v1/completions", summary="Go on from a text, with no chat template")
    async def completions(asked: CompletionRequest) -> Response:
        if is_agent(asked.model):
            raise InputError("model: the agent takes only messages; use /v1/chat/completions")
        writer = TextWriter(asked, asked.prompts, echo=asked.echo, logprobs=asked.logprobs is not None)
        return await ask_model(service, partial(Continuation, asked, service.plan), writer, stream=asked.stream)

    return router


async def _ask_agent(service: Service, chat: Chat, writer: Writer) -> Response:
    question = agent_question(chat)
    service.agent.check(question)
    if chat.stream:

        async def work(emit: Emit) -> None:
            outlet = Outlet(sending(writer, emit))
            ending = await _search(service, chat, question, lambda text: outlet.hear(Delta("reasoning", text)))
            outlet.finish(ending.message)
            emit(writer.end(0, ending) + writer.closing([ending]))

        return Streamed(service.gate.ticket(), work, lambda error: writer.failed(service.refuse(error)), EVENTS)
    trace: list[str] = []
    async with service.gate.passed():
        try:
            ending = await _search(service, chat, question, trace.append)
        except Exception as error:
            refusal = Refusal.of(error, service.secrets)
            # OpenAI's clients would send the request again, and with it calls that cannot be undone.
            refusal.headers["X-Should-Retry"] = "false"
            raise refusal from None
    return reply(writer.whole([replace(ending, message=replace(ending.message, reasoning="".join(trace)))]))


async def _search(service: Service, chat: Chat, question: Question, note: Callable[[str], None]) -> Ending:
    def changed(step: TreeRow) -> None:
        if step.state == "done":
            seen = step.observation if step.code not in (Code.ANSWER, Code.GAVE_UP) else None
            lines = [step.reasoning, step.thought, step.name and f"{step.name} {step.arguments}", seen and f"→ {seen}"]
            note("\n".join(filter(None, lines)) + "\n\n")

    episode = await service.agent.begin(question, chat.max_completion_tokens or chat.max_tokens)
    if chat.reasoning is not None:
        episode.rules = replace(episode.rules, reasoning=chat.reasoning)
    done, counts = await service.agent.run(episode, LiveRows(changed)), episode.meter.counts
    return Ending(
        assistant(NO_ANSWER if done.final_answer is None else until_stop(done.final_answer, chat.stops)),
        "stop" if done.stop in ("answer", "exhausted", "committed") else "length",
        Usage(counts.prompt_tokens, counts.completion_tokens, counts.cached_tokens),
        counts.dropped_turns,
    )
