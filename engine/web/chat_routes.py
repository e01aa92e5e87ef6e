"""The OpenAI-compatible routes. One model name is the bare model, and the other is the whole agent."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from engine.core.literals import Json
from engine.core.model import Message, Usage, assistant
from engine.core.tools import Code
from engine.core.trajectory import TreeRow
from engine.web.agent import Question
from engine.web.chat import NO_ANSWER, Chat, Exchange, agent_question, until_stop
from engine.web.options import AGENT_NAME
from engine.web.replies import REFUSALS, Emit, Refusal, Streamed, reply
from engine.web.search_routes import LiveRows
from engine.web.service import Service

_ROUTE = "/v1/chat/completions"
_EVENTS = "text/event-stream"


def chat_routes(service: Service) -> APIRouter:
    router = APIRouter(responses=REFUSALS, tags=["OpenAI"])
    created = int(time.time())
    cards = {
        name: {"id": name, "object": "model", "created": created, "owned_by": "toolgrove"}
        for name in (service.model_name, AGENT_NAME)
    }

    class ChatRequest(Chat):
        model: str = Field(json_schema_extra={"enum": list(cards)})

    def card(name: str) -> Json:
        if name not in cards:
            raise Refusal(404, f"there is no such model; use {' or '.join(cards)}", code="model_not_found")
        return cards[name]

    @router.get("/v1/models", summary="The bare model, and the agent")
    async def models() -> Json:
        return {"object": "list", "data": list(cards.values())}

    @router.get("/v1/models/{name:path}", summary="One of the two")
    async def model(name: str) -> Json:
        return card(name)

    @router.post(_ROUTE, summary="Complete a conversation", responses={200: {"content": {_EVENTS: {}}}})
    async def chat_completions(chat: ChatRequest) -> Response:
        """The model may call the client's `tools`. The agent retrieves its own, searches, and answers."""
        card(chat.model)
        return await (_ask_agent if chat.model == AGENT_NAME else _ask_model)(service, chat)

    return router


async def _ask_model(service: Service, chat: Chat) -> Response:
    """A reply is parsed whole, so a stream starts only then, and its errors keep their status."""
    seconds = service.plan.settings.request_timeout
    async with service.gate.passed():
        # Checking the schemas of a large request takes long enough to stall other streams.
        exchange = await asyncio.to_thread(Exchange, chat, service.plan)
        try:
            completion = await asyncio.wait_for(service.model.complete(exchange.request), seconds)
        except TimeoutError:
            raise Refusal(504, f"the model gave no reply in {seconds:g} s") from None
    writer, ending = _Writer(chat), (*exchange.reply(completion), completion.usage, completion.dropped_turns)
    if chat.stream:
        return Response(writer.opening() + writer.closing(*ending), media_type=_EVENTS)
    return reply(writer.whole(*ending))


async def _ask_agent(service: Service, chat: Chat) -> Response:
    question, writer = agent_question(chat), _Writer(chat)
    service.agent.check(question)
    if chat.stream:

        async def work(emit: Emit) -> None:
            emit(writer.opening())
            ending = await _search(service, chat, question, lambda text: emit(writer.delta(reasoning_content=text)))
            emit(writer.closing(*ending))

        return Streamed(service.gate.ticket(), work, lambda e: _event(service.refuse(e).body(_ROUTE)), _EVENTS)
    trace: list[str] = []
    async with service.gate.passed():
        try:
            ending = await _search(service, chat, question, trace.append)
        except Exception as error:
            refusal = Refusal.of(error, service.secrets)
            # OpenAI's clients would send the request again, and with it calls that cannot be undone.
            refusal.headers["X-Should-Retry"] = "false"
            raise refusal from None
    return reply(writer.whole(replace(ending[0], reasoning="".join(trace)), *ending[1:]))


async def _search(
    service: Service, chat: Chat, question: Question, note: Callable[[str], None]
) -> tuple[Message, str, Usage, int]:
    def changed(step: TreeRow) -> None:
        if step.state == "done":
            seen = step.observation if step.code not in (Code.ANSWER, Code.GAVE_UP) else None
            lines = [step.reasoning, step.thought, step.name and f"{step.name} {step.arguments}", seen and f"→ {seen}"]
            note("\n".join(filter(None, lines)) + "\n\n")

    episode = await service.agent.begin(question, chat.max_completion_tokens or chat.max_tokens)
    done, counts = await service.agent.run(episode, LiveRows(changed)), episode.meter.counts
    return (
        assistant(NO_ANSWER if done.final_answer is None else until_stop(done.final_answer, chat)),
        "stop" if done.stop in ("answer", "exhausted", "committed") else "length",
        Usage(counts.prompt_tokens, counts.completion_tokens, counts.cached_tokens),
        counts.dropped_turns,
    )


class _Writer:
    """One reply, whole or as server-sent events."""

    def __init__(self, chat: Chat) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": chat.model}
        self._with_usage = bool(chat.stream_options and chat.stream_options.include_usage)

    def whole(self, message: Message, reason: str, usage: Usage, dropped: int) -> Json:
        body: Json = {"role": "assistant", "content": message.content}
        body |= {"reasoning_content": message.reasoning} if message.reasoning is not None else {}
        body |= {"tool_calls": _calls(message)} if message.calls else {}
        choice = {"index": 0, "message": body, "logprobs": None, "finish_reason": reason}
        return {
            **self._head,
            "object": "chat.completion",
            "choices": [choice],
            "usage": _usage(usage),
            **_told(dropped),
        }

    def opening(self) -> str:
        return self.delta(role="assistant")

    def delta(self, **delta: Any) -> str:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": None}])

    def closing(self, message: Message, reason: str, usage: Usage, dropped: int) -> str:
        chunks = [self.delta(reasoning_content=message.reasoning)] if message.reasoning else []
        chunks += [] if message.content is None else [self.delta(content=message.content)]
        chunks += [self.delta(tool_calls=[{"index": index, **call}]) for index, call in enumerate(_calls(message))]
        chunks.append(self._chunk(choices=[{"index": 0, "delta": {}, "finish_reason": reason}], **_told(dropped)))
        chunks += [self._chunk(choices=[], usage=_usage(usage))] if self._with_usage else []
        return "".join(chunks) + "data: [DONE]\n\n"

    def _chunk(self, **fields: Any) -> str:
        return _event({**self._head, "object": "chat.completion.chunk", **fields})


def _told(dropped: int) -> Json:
    """How many of the oldest turns did not fit the model's context, if any."""
    return {"dropped_turns": dropped} if dropped else {}


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _calls(message: Message) -> list[Json]:
    functions = ({"name": call.name, "arguments": call.arguments} for call in message.calls)
    return [{"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": each} for each in functions]


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }
