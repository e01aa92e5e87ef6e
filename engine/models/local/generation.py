"""One request in the local runtime: its tokens are chosen from logits, and guesses at them are checked."""

from collections.abc import Sequence
from concurrent.futures import Future
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from engine.models.local.layout import upload
from engine.models.local.sampling import NO_TOKEN, Row, Sampler, choose_all
from engine.models.reply import Reply
from engine.models.text import Text, TextRequest


class Generation(Reply):
    def __init__(self, request: TextRequest, prompt: list[int], *, sampler: Sampler, **options: Any) -> None:
        super().__init__(request, prompt, **options)
        self._alternatives = request.alternatives or 0
        self.future: Future[Text] = Future()
        self.weights = request.weights
        #: The last token is always computed, since its logits are needed.
        self.reusable = np.array([*prompt, *options.get("lead", ())][:-1], np.int32)
        self._sampler = sampler

    @property
    def wants_logprobs(self) -> bool:
        return self._chosen is not None

    def advance(self, logits: torch.Tensor) -> None:
        """Choose a token from the logits on a CPU that follow `tokens`."""
        logits = logits.float()
        allowed = self.constraint.allowed() if self.constraint else None
        token = self._sampler.choose(logits.numpy(), self.tokens, allowed)
        self.take(token, self._sampler.logprob(logits, token, allowed) if self.wants_logprobs else 0.0)
        if self.spell:
            logprobs = logits.log_softmax(0)
            best = logprobs.topk(self._alternatives)
            self.score(token, float(logprobs[token]), zip(best.indices.tolist(), best.values.tolist(), strict=True))

    def rows(self, draft: list[int]) -> list[Row]:
        """How to choose after `tokens`, and after each token of `draft` if it proves right."""
        masks = self.constraint.masks(draft) if self.constraint else {}
        return [Row(self._sampler, self.tokens, draft[:count], masks.get(count)) for count in range(len(draft) + 1)]

    def take(self, token: int, logprob: float | None = None) -> None:
        if token == NO_TOKEN:
            raise RuntimeError("the model's logits are not finite; in float16, try --dtype bfloat16 or float32")
        super().take(token, logprob)

    def verify(self, rows: torch.Tensor | list[tuple[int, float]], draft: list[int]) -> int:
        """Advance for as long as the chosen tokens are those of `draft`, which was fed after `tokens`.

        `rows` are logits, or what was chosen from each. Tokens are chosen as they are without a draft, so the reply
        is the same. Returns how many of the fed tokens belong to it.
        """
        start, kept = len(self.tokens), 0
        while True:
            if isinstance(rows, list):
                self.take(*rows[kept])
            else:
                self.advance(rows[kept])
            added = self.tokens[start:]
            while kept < min(len(added), len(draft)) and added[kept] == draft[kept]:
                kept += 1
            if self.done or kept < len(added):
                return start + kept


def advance_all(
    generations: Sequence[Generation], drafts: Sequence[list[int]], logits: torch.Tensor, starts: Sequence[int] = ()
) -> list[int | Exception]:
    """Each generation has one row of `logits` more than its draft has tokens. Gives its tokens to keep, or its error.

    The rows follow one another, unless `starts` says where each one's begin, so that several can share them.
    A CPU chooses row by row, which spares it the rows after a wrong guess.
    """
    if logits.is_cpu:
        return _verify_all(generations, drafts, logits, starts)
    return advance_together(generations, drafts, logits, starts)


def advance_together(
    generations: Sequence[Generation], drafts: Sequence[list[int]], logits: torch.Tensor, starts: Sequence[int] = ()
) -> list[int | Exception]:
    """The GPU's way. The grammars' masks are computed while it still works on the logits."""
    rows = [row for generation, draft in zip(generations, drafts, strict=True) for row in generation.rows(draft)]
    if len(rows) > len(logits):
        places = [start + row for start, draft in zip(starts, drafts, strict=True) for row in range(len(draft) + 1)]
        logits = logits[upload(np.array(places), logits.device)]
    chosen = choose_all(rows, logits, logprobs=any(generation.wants_logprobs for generation in generations))
    return _verify_all(generations, drafts, logits, (), chosen)


def _verify_all(
    generations: Sequence[Generation],
    drafts: Sequence[list[int]],
    logits: torch.Tensor,
    starts: Sequence[int],
    chosen: list[tuple[int, float]] | None = None,
) -> list[int | Exception]:
    """A generation whose tokens are scored needs its logits, whatever was `chosen` from them."""
    results: list[int | Exception] = []
    starts = starts or list(accumulate((len(draft) + 1 for draft in drafts[:-1]), initial=0))
    for generation, draft, start in zip(generations, drafts, starts, strict=True):
        own = slice(start, start + len(draft) + 1)
        try:
            rows = logits[own].cpu() if chosen is None or generation.spell else chosen[own]
            results.append(generation.verify(rows, draft))
        except Exception as error:
            results.append(error)
    return results
