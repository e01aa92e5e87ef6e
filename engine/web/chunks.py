"""The replies of `/v1/chat/completions` and `/v1/completions`, whole and in chunks."""

import codecs
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from engine.core.literals import Json
from engine.core.scores import Score
from engine.core.streams import Delta
from engine.web.choices import Ending, event
from engine.web.parameters import Sampled
from engine.web.replies import Refusal


def call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def told(endings: Sequence[Ending]) -> Json:
    """How many of the oldest turns did not fit the model's context, if any."""
    dropped = max(ending.dropped_turns for ending in endings)
    return {"dropped_turns": dropped} if dropped else {}


def scored(score: Score) -> Json:
    def entry(each: Score) -> Json:
        return {"token": each.text, "logprob": each.logprob, "bytes": list(each.spelt)}

    return entry(score) | {"top_logprobs": list(map(entry, score.alternatives))}


class _Writer(ABC):
    _PREFIX: str
    _WHOLE: str
    _CHUNK: str

    def __init__(self, asked: Sampled) -> None:
        self._asked = asked
        self._head = {"id": f"{self._PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": asked.model}

    @abstractmethod
    def _choice(self, index: int, ending: Ending) -> Json: ...

    def whole(self, endings: Sequence[Ending]) -> Json:
        choices = [
            {"index": index, **self._choice(index, ending), "finish_reason": ending.reason}
            for index, ending in enumerate(endings)
        ]
        return {**self._head, "object": self._WHOLE, "choices": choices, "usage": self._usage(endings), **told(endings)}

    def closing(self, endings: Sequence[Ending]) -> str:
        usage = self._chunk(choices=[], usage=self._usage(endings)) if self._asked.stream_options.include_usage else ""
        return usage + "data: [DONE]\n\n"

    def failed(self, refusal: Refusal) -> str:
        return event(refusal.body("/v1/"))

    def _part(self, index: int, ending: Ending | None = None, **fields: Any) -> str:
        choice = {"index": index, "logprobs": None, **fields, "finish_reason": ending and ending.reason}
        return self._chunk(choices=[choice], **told([ending]) if ending else {})

    def _chunk(self, **fields: Any) -> str:
        return event({**self._head, "object": self._CHUNK, **fields})

    def _usage(self, endings: Sequence[Ending]) -> Json:
        """A prompt counts once, however many choices it has."""
        prompts = [ending.usage for ending in endings[:: self._asked.n]]
        prompt, completion = sum(usage.prompt for usage in prompts), sum(ending.usage.completion for ending in endings)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached for usage in prompts)},
        }


class ChatWriter(_Writer):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, asked: Sampled, *, logprobs: bool) -> None:
        super().__init__(asked)
        self._logprobs = logprobs
        #: The calls so far of each choice that has begun.
        self._calls: Counter[int] = Counter()

    def _choice(self, index: int, ending: Ending) -> Json:
        message = ending.message
        body: Json = {"role": "assistant", "content": message.content}
        body |= {"reasoning_content": message.reasoning} if message.reasoning is not None else {}
        body |= {"tool_calls": [_call(call.name, call.arguments) for call in message.calls]} if message.calls else {}
        return {"message": body, "logprobs": self._scores(ending)}

    def delta(self, index: int, delta: Delta) -> str:
        opening = "" if index in self._calls else self._part(index, delta={"role": "assistant"})
        self._calls[index] += delta.kind == "call"
        body: Json
        if delta.kind in ("text", "reasoning"):
            body = {"content" if delta.kind == "text" else "reasoning_content": delta.text}
        else:
            call = _call(delta.text, "") if delta.kind == "call" else {"function": {"arguments": delta.text}}
            body = {"tool_calls": [{"index": self._calls[index] - 1, **call}]}
        return opening + self._part(index, delta=body)

    def end(self, index: int, ending: Ending) -> str:
        return self._part(index, ending, delta={}, logprobs=self._scores(ending))

    def _scores(self, ending: Ending) -> Json | None:
        return {"content": list(map(scored, ending.scores)), "refusal": None} if self._logprobs else None


def _call(name: str, arguments: str) -> Json:
    return {"id": call_id(), "type": "function", "function": {"name": name, "arguments": arguments}}


class TextWriter(_Writer):
    """`prompts` has that of each choice."""

    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, asked: Sampled, prompts: Sequence[str], *, echo: bool, logprobs: bool) -> None:
        super().__init__(asked)
        self._prompts, self._logprobs = prompts, logprobs
        self._echoes = dict(enumerate(prompts)) if echo else {}

    def _choice(self, index: int, ending: Ending) -> Json:
        text = self._echoes.get(index, "") + (ending.message.content or "")
        return {"text": text, "logprobs": self._scores(index, ending)}

    def delta(self, index: int, delta: Delta) -> str:
        return self._part(index, text=self._echoes.pop(index, "") + delta.text)

    def end(self, index: int, ending: Ending) -> str:
        return self._part(index, ending, text="", logprobs=self._scores(index, ending))

    def _scores(self, index: int, ending: Ending) -> Json | None:
        if not self._logprobs:
            return None
        scores, decoder = ending.scores, codecs.getincrementaldecoder("utf-8")("replace")
        sizes = (len(decoder.decode(score.spelt)) for score in scores)
        return {
            "tokens": [score.text for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [{each.text: each.logprob for each in (*score.alternatives, score)} for score in scores],
            "text_offset": list(accumulate(sizes, initial=len(self._prompts[index])))[:-1],
        }
