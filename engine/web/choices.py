"""Run the choices of one request to any of OpenAI's APIs, and give them whole or as server-sent events."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, Self

from starlette.responses import Response

from engine.core.concurrency import for_each
from engine.core.literals import Json
from engine.core.model import Completion, Message, Request, Usage
from engine.core.scores import Score, scores_of
from engine.core.streams import Delta, Listener, StopFilter, until_stop
from engine.formats.sent import Interrupted
from engine.web.replies import Emit, Refusal, Streamed, reply
from engine.web.service import Service

EVENTS = "text/event-stream"


@dataclass(frozen=True, slots=True)
class Ending:
    """One choice, as the client gets it. With a `lead`, only so many characters of its text come before its calls."""

    message: Message
    reason: Literal["stop", "length", "tool_calls"]
    usage: Usage
    dropped_turns: int = 0
    scores: tuple[Score, ...] = ()
    lead: int | None = None

    @classmethod
    def of(cls, completion: Completion, stops: Sequence[str]) -> Self:
        message, whole = completion.message, completion.message.content or ""
        text = until_stop(whole, stops)
        cut = completion.cut and (bool(message.calls) or text == whole)
        return cls(
            replace(message, content=text or (None if message.calls else "")),
            "length" if cut else "tool_calls" if message.calls else "stop",
            completion.usage,
            completion.dropped_turns,
            scores_of(completion.tokens),
            completion.lead if isinstance(completion, Interrupted) else None,
        )


def pieces(message: Message, lead: int | None = None) -> Iterator[Delta]:
    """A whole message, as a stream would carry it."""
    if message.reasoning:
        yield Delta("reasoning", message.reasoning)
    if message.content is not None and lead != 0:
        yield Delta("text", message.content[:lead])
    for call in message.calls:
        yield from (Delta("call", call.name), Delta("arguments", call.arguments))
    if message.content and lead is not None:
        yield Delta("text", message.content[lead:])


class Outlet:
    """Sends those of a model's pieces that are part of its `Ending`, and at last whatever of that is left.

    With `thought_waits`, text is sent only once a call shows that no answer will take its place.
    """

    def __init__(
        self, send: Listener, stops: Sequence[str] = (), *, one_call: bool = False, thought_waits: bool = False
    ) -> None:
        self._send, self._stops, self._one_call = send, StopFilter(stops), one_call
        self._thought: list[str] | None = [] if thought_waits else None
        self._heard_calls = self._calls = 0
        #: The characters that have been sent of each part.
        self._sizes: Counter[tuple[str, int]] = Counter()

    def hear(self, delta: Delta) -> None:
        self._heard_calls += delta.kind == "call"
        if delta.kind == "call" and self._thought is not None:
            thought, self._thought = "".join(self._thought), None
            self.hear(Delta("text", thought))
        if delta.kind == "text" and self._thought is not None:
            self._thought.append(delta.text)
        elif not (self._one_call and self._heard_calls > 1):
            self._pass(Delta("text", self._stops.passed(delta.text)) if delta.kind == "text" else delta)

    def _pass(self, delta: Delta) -> None:
        if delta.text:
            self._calls += delta.kind == "call"
            self._sizes[_part(delta, self._calls)] += len(delta.text)
            self._send(delta)

    def finish(self, message: Message) -> None:
        """A call that is begun is finished before any more text."""
        rest, calls = [], 0
        for delta in pieces(message):
            calls += delta.kind == "call"
            sent = self._sizes.get(_part(delta, calls))
            if sent is None or sent < len(delta.text):
                rest.append(Delta(delta.kind, delta.text[sent:]))
        for delta in sorted(rest, key=lambda delta: bool(self._calls) and delta.kind == "text"):
            self._send(delta)


def _part(delta: Delta, calls: int) -> tuple[str, int]:
    return delta.kind, calls if delta.kind in ("call", "arguments") else 0


class Job(Protocol):
    """What one request asks of the bare model."""

    requests: list[Request]

    def outlet(self, send: Listener) -> Outlet: ...

    def ending(self, completion: Completion) -> Ending: ...


class Writer(Protocol):
    """The wire format of one reply. All but `whole` give events, and `index` is that of a choice."""

    def whole(self, endings: Sequence[Ending]) -> Json: ...

    def delta(self, index: int, delta: Delta) -> str: ...

    def end(self, index: int, ending: Ending) -> str: ...

    def closing(self, endings: Sequence[Ending]) -> str: ...

    def failed(self, refusal: Refusal) -> str: ...


def event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def sending(writer: Writer, emit: Emit, index: int = 0) -> Listener:
    return lambda delta: emit(writer.delta(index, delta))


async def ask_model(service: Service, prepare: Callable[[], Job], writer: Writer, *, stream: bool) -> Response:
    """A stream starts with its first piece, so an error before that keeps its status."""
    if not stream:
        async with service.gate.passed():
            return reply(writer.whole(await _choices(service, prepare, writer, None)))

    async def work(emit: Emit) -> None:
        emit(writer.closing(await _choices(service, prepare, writer, emit)))

    def failed(error: Exception) -> str:
        return writer.failed(service.refuse(error))

    return Streamed(service.gate.ticket(), work, failed, EVENTS, at_once=False)


async def _choices(service: Service, prepare: Callable[[], Job], writer: Writer, emit: Emit | None) -> list[Ending]:
    # Checking the schemas of a large request takes long enough to stall other streams.
    job = await asyncio.to_thread(prepare)
    endings: dict[int, Ending] = {}

    async def choose(index: int) -> None:
        outlet = job.outlet(sending(writer, emit, index)) if emit else None
        request = replace(job.requests[index], listener=outlet.hear if outlet else None)
        endings[index] = ending = job.ending(await service.model.complete(request))
        if outlet and emit:
            outlet.finish(ending.message)
            emit(writer.end(index, ending))

    places, seconds = range(len(job.requests)), service.plan.settings.request_timeout
    try:
        await asyncio.wait_for(for_each(choose, places, len(places)), seconds)
    except TimeoutError:
        raise Refusal(504, f"the model did not finish its reply in {seconds:g} s") from None
    return [endings[index] for index in places]
