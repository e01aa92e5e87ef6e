"""One request while it is being generated: the tokens that join it, within a grammar or not, and when it ends."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import torch

from engine.core.model import Tokens, Usage
from engine.models.constraint import Constraint
from engine.models.local.sampling import NO_TOKEN, Row, Sampler, choose_all
from engine.models.text import Reasoning, Text, TextRequest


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

    @property
    def wants_logprobs(self) -> bool:
        return self._chosen is not None

    def advance(self, logits: torch.Tensor) -> None:
        """Choose a token from the logits on a CPU that follow `tokens`."""
        logits = logits.float()
        allowed = self._constraint.allowed() if self._constraint else None
        token = self._sampler.choose(logits.numpy(), self.tokens, allowed)
        self._take(token, float(logits.log_softmax(0)[token]) if self.wants_logprobs else 0.0)

    def rows(self, draft: list[int]) -> list[Row]:
        """How to choose after `tokens`, and after each token of `draft` if it proves right."""
        masks = self._constraint.masks(draft) if self._constraint else {}
        return [Row(self._sampler, self.tokens, draft[:count], masks.get(count)) for count in range(len(draft) + 1)]

    def _take(self, token: int, logprob: float) -> None:
        """Add a chosen token, and those that the grammar then forces."""
        if token == NO_TOKEN:
            raise RuntimeError("the model's logits are not finite; in float16, try --dtype bfloat16 or float32")
        constraint = self._constraint
        if self._chosen is not None:
            self._chosen[len(self.tokens)] = token, logprob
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

    def verify(self, rows: torch.Tensor | list[tuple[int, float]], draft: list[int]) -> int:
        """Advance for as long as the chosen tokens are those of `draft`, which was fed after `tokens`.

        `rows` are logits, or what was chosen from each. Tokens are chosen as they are without a draft, so the reply
        is the same. Returns how many of the fed tokens belong to it.
        """
        start, kept = len(self.tokens), 0
        while True:
            if isinstance(rows, list):
                self._take(*rows[kept])
            else:
                self.advance(rows[kept])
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
    """Each generation has one row of `logits` more than its draft has tokens. Gives its tokens to keep, or its error.

    A CPU chooses row by row, which spares it the rows after a wrong guess.
    """
    return _verify_all(generations, drafts, logits) if logits.is_cpu else advance_together(generations, drafts, logits)


def advance_together(
    generations: Sequence[Generation], drafts: Sequence[list[int]], logits: torch.Tensor
) -> list[int | Exception]:
    """The GPU's way. The grammars' masks are computed while it still works on the logits."""
    rows = [row for generation, draft in zip(generations, drafts, strict=True) for row in generation.rows(draft)]
    chosen = choose_all(rows, logits, logprobs=any(generation.wants_logprobs for generation in generations))
    return _verify_all(generations, drafts, chosen)


def _verify_all(
    generations: Sequence[Generation], drafts: Sequence[list[int]], rows: torch.Tensor | list[tuple[int, float]]
) -> list[int | Exception]:
    results: list[int | Exception] = []
    end = 0
    for generation, draft in zip(generations, drafts, strict=True):
        start, end = end, end + 1 + len(draft)
        try:
            results.append(generation.verify(rows[start:end], draft))
        except Exception as error:
            results.append(error)
    return results
