"""One request while it is being generated: its tokens, how the next is chosen, and when it ends."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import torch

from engine.core.model import Usage
from engine.models.local.constraint import Constraint
from engine.models.local.sampling import Sampler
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
        self.session = request.session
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
        if constraint:
            self.tokens += constraint.forced(max_tokens - len(lead) - 1)

    def advance(self, logits: torch.Tensor) -> None:
        """Choose a token from the logits that follow `tokens`, and add those that the grammar then forces."""
        constraint = self._constraint
        token = self._sampler.choose(constraint.restrict(logits) if constraint else logits, self.tokens)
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
        return Text(text, Usage(self._start, len(output), min(self.cached, self._start)), self._cut)
