"""One request while it is being generated: how its next token is chosen, within a grammar or not, and when it ends."""

import random
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers

from engine.core.model import RETRY_TEMPERATURE, Tokens, Usage
from engine.models.constraint import Constraint
from engine.models.text import Reasoning, Text, TextRequest

# What `generate` takes for a config that samples and names no `top_k`.
_TOP_K = 50


class Sampler:
    """The request's temperature overrules the config's. The choices depend on its seed, and not on the batch."""

    def __init__(self, request: TextRequest, config: Any = None) -> None:
        config = config or transformers.GenerationConfig()
        own = (1.0 if config.temperature is None else config.temperature) if config.do_sample else 0.0
        own = max(own, RETRY_TEMPERATURE) if request.retry else own
        self._temperature = own if request.temperature is None else request.temperature
        self._random = random.Random(request.seed)
        penalty = config.repetition_penalty or 1
        self._penalty = transformers.RepetitionPenaltyLogitsProcessor(float(penalty)) if penalty != 1 else None
        self._top_k, self._cuts = 0, []
        # A `top_k` of 1 is another way to say greedy, which a retry must not be.
        if config.do_sample and not (config.top_k == 1 and request.retry):
            self._top_k = _TOP_K if config.top_k is None else config.top_k
            self._cuts += [transformers.TopPLogitsWarper(config.top_p)] if (config.top_p or 1) < 1 else []
            self._cuts += [transformers.MinPLogitsWarper(config.min_p)] if config.min_p else []

    def choose(self, logits: torch.Tensor, tokens: list[int]) -> int:
        """`logits` are those that follow `tokens`."""
        if self._penalty:
            logits = self._penalty(torch.tensor([tokens], device=logits.device), logits[None].float())[0]
        if self._temperature == 0:
            return int(logits.numpy().argmax() if logits.is_cpu and logits.dtype == torch.float32 else logits.argmax())
        logits, ids = logits.topk(min(self._top_k, len(logits))) if self._top_k else (logits, None)
        scores = logits[None].double() / self._temperature
        for cut in self._cuts:
            scores = cut(None, scores)
        cumulative = torch.softmax(scores[0], 0).cumsum(0)
        index = torch.searchsorted(cumulative, cumulative[-1] * self._random.random(), right=True)
        return int(index if ids is None else ids[index])


class Generation:
    """The reply starts with the tokens of `lead`. `closing` are those that end reasoning which has spent its budget."""

    def __init__(
        self,
        request: TextRequest,
        prompt: list[int],
        *,
        max_tokens: int,
        constraint: Constraint | None,
        decode: Callable[[list[int]], str],
        end_tokens: Collection[int],
        sampler: Sampler,
        lead: Sequence[int] = (),
        closing: Sequence[int] = (),
    ) -> None:
        self.future: Future[Text] = Future()
        self.tokens = [*prompt, *lead]
        #: The last token of a prompt is always computed, since its logits are needed.
        self.reusable = np.array(self.tokens[:-1], np.int32)
        #: The most tokens that there can be, with all the reasoning.
        self.limit = len(prompt) + max_tokens + (request.reasoning.tokens + len(closing) if request.reasoning else 0)
        self.cached = 0
        self.done = False
        self._start = len(prompt)
        self._max_tokens = max_tokens
        self._end = len(prompt) + max_tokens
        self._reasoning = request.reasoning
        self._closing = closing
        self._sampler = sampler
        self._constraint = constraint
        self._decode = decode
        self._end_tokens = end_tokens
        self._stop = () if constraint else request.stop
        self._stop_window = max((len(stop.encode()) + 1 for stop in self._stop), default=0)
        self._cut = False
        #: Each chosen token with its log-probability, by its place, if the request asks for them.
        self._chosen: dict[int, tuple[int, float]] | None = {} if request.logprobs else None
        if constraint:
            self.tokens += constraint.forced(max_tokens - len(lead) - 1)

    def advance(self, logits: torch.Tensor) -> None:
        """Choose a token from the logits that follow `tokens`, and add those that the grammar then forces."""
        constraint = self._constraint
        allowed = constraint and torch.from_numpy(constraint.allowed()[: len(logits)]).to(logits.device)
        token = self._sampler.choose(logits if allowed is None else logits.where(allowed, -torch.inf), self.tokens)
        if self._chosen is not None:
            self._chosen[len(self.tokens)] = token, float(logits.float().log_softmax(0)[token])
        if token in self._end_tokens:
            self.done = True
            return
        self.tokens.append(token)
        if constraint:
            constraint.accept([token])
            self.tokens += constraint.forced(self.limit - len(self.tokens))
            self.done = constraint.complete
        elif self._stop:
            tail = self._tail(self._stop_window)
            self.done = any(stop in tail for stop in self._stop)
        if self._reasoning and not self.done:
            self._follow(self._reasoning)
        if not self.done and len(self.tokens) >= self._end:
            self.done = self._cut = True

    def _follow(self, reasoning: Reasoning) -> None:
        """Keep reasoning to its budget. The reply's own tokens count from where it ends."""
        open, close = reasoning.markers.open, reasoning.markers.close
        if not reasoning.begun:
            start = self._tail(len(self.tokens)).lstrip()
            if not start.startswith(open):
                self._reasoning = reasoning if open.startswith(start) else None
                return
            self._reasoning = replace(reasoning, begun=True)
        self._end = self.limit
        if close not in self._tail(len(close.encode())):
            if len(self.tokens) - self._start < reasoning.tokens:
                return
            self.tokens += self._closing[: self.limit - len(self.tokens)]
        self._reasoning, self._end = None, min(self.limit, len(self.tokens) + self._max_tokens)

    def _tail(self, count: int) -> str:
        return self._decode(self.tokens[max(self._start, len(self.tokens) - count) :])

    def verify(self, logits: torch.Tensor, draft: list[int]) -> int:
        """Advance for as long as the chosen tokens are those of `draft`, which was fed after `tokens`.

        Tokens are chosen as they are without a draft, so the reply is the same. Returns how many of the fed
        tokens belong to it.
        """
        start, kept = len(self.tokens), 0
        while True:
            self.advance(logits[kept])
            added = self.tokens[start:]
            while kept < min(len(added), len(draft)) and added[kept] == draft[kept]:
                kept += 1
            if self.done or kept < len(added):
                return start + kept

    def result(self) -> Text:
        output = self.tokens[self._start :]
        closing = self._constraint.close() if self._cut and self._constraint else []
        text = self._decode(output + closing)
        for stop in self._stop:
            text = text.partition(stop)[0]
        usage = Usage(self._start, len(output), min(self.cached, self._start))
        if self._chosen is None:
            return Text(text, usage, self._cut)
        # The end token is chosen too, though it never joins `tokens`.
        steps = {place: (token, None) for place, token in enumerate(output + closing, self._start)} | self._chosen
        ids, logprobs = zip(*steps.values(), strict=True)
        return Text(text, usage, self._cut, tokens=Tokens(tuple(self.tokens[: self._start]), ids, logprobs))


def advance_all(
    generations: Sequence[Generation], drafts: Sequence[list[int]], logits: torch.Tensor
) -> list[int | Exception]:
    """Each generation has one row of `logits` more than its draft has tokens. Gives its tokens to keep, or its error."""
    results: list[int | Exception] = []
    for generation, draft, rows in zip(generations, drafts, logits.split([1 + len(d) for d in drafts]), strict=True):
        try:
            results.append(generation.verify(rows, draft))
        except Exception as error:
            results.append(error)
    return results
