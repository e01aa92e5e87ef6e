"""One request while it is being generated: its tokens, how the next is chosen, and when it ends."""

import random
from collections.abc import Callable, Collection
from concurrent.futures import Future

import numpy as np
import torch

from engine.core.model import Usage
from engine.models.local.constraint import Constraint
from engine.models.text import Text, TextRequest


class Generation:
    def __init__(
        self,
        request: TextRequest,
        prompt: list[int],
        *,
        max_tokens: int,
        constraint: Constraint | None,
        decode: Callable[[list[int]], str],
        end_tokens: Collection[int],
    ) -> None:
        self.future: Future[Text] = Future()
        self.session = request.session
        self.tokens = list(prompt)
        #: The last token of a prompt is always computed, since its logits are needed.
        self.reusable = np.array(prompt[:-1], np.int32)
        self.limit = len(prompt) + max_tokens
        self.cached = 0
        self.done = False
        self._start = len(prompt)
        self._temperature = request.temperature
        self._random = random.Random(request.seed)
        self._constraint = constraint
        self._decode = decode
        self._end_tokens = end_tokens
        self._stop = () if constraint else request.stop
        self._stop_window = max((len(stop.encode()) + 1 for stop in self._stop), default=0)
        self._cut = False
        if constraint:
            self.tokens += constraint.forced(max_tokens - 1)

    def advance(self, logits: torch.Tensor) -> None:
        """Choose a token from the logits that follow `tokens`, and add those that the grammar then forces."""
        constraint = self._constraint
        token = self._sample(constraint.restrict(logits) if constraint else logits)
        if token in self._end_tokens:
            self.done = True
            return
        self.tokens.append(token)
        if constraint:
            constraint.accept([token])
            self.tokens += constraint.forced(self.limit - len(self.tokens))
            self.done = constraint.complete
        elif self._stop:
            tail = self._decode(self.tokens[max(self._start, len(self.tokens) - self._stop_window) :])
            self.done = any(stop in tail for stop in self._stop)
        if not self.done and len(self.tokens) >= self.limit:
            self.done = self._cut = True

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

    def _sample(self, logits: torch.Tensor) -> int:
        if self._temperature == 0:
            return int(logits.numpy().argmax() if logits.is_cpu and logits.dtype == torch.float32 else logits.argmax())
        cumulative = torch.softmax(logits.double() / self._temperature, 0).cumsum(0)
        return int(torch.searchsorted(cumulative, cumulative[-1] * self._random.random(), right=True))

    def result(self) -> Text:
        output = self.tokens[self._start :]
        closing = self._constraint.close() if self._cut and self._constraint else []
        text = self._decode(output + closing)
        for stop in self._stop:
            text = text.partition(stop)[0]
        return Text(text, Usage(self._start, len(output), self.cached), self._cut)
