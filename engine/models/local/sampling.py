"""Choose tokens from logits: row by row on a CPU, and a whole step at once on a GPU.

Both keep the tokens whose score reaches a threshold, weigh them in whole numbers, and walk through them in the
vocabulary's order. The sums are then exact and ties have no order, so a choice does not depend on the batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import transformers

from engine.core.tools import derive_seed
from engine.models.local.layout import upload
from engine.models.sampling import COLDEST, sampling_for
from engine.models.text import TextRequest

#: What is chosen from logits that are not numbers.
NO_TOKEN = -1
# The weight of the likeliest token. Millions of these add up within 64 bits.
_UNIT = 2.0**40


class Sampler:
    """The request's temperature overrules the config's. A choice depends on its seed and on the token's place."""

    def __init__(self, request: TextRequest, config: Any = None) -> None:
        how = sampling_for(request, config or transformers.GenerationConfig())
        self.temperature, self.penalty = how.temperature, how.repetition_penalty
        self.top_k, self.top_p, self.min_p = how.top_k, how.top_p, how.min_p
        self.on_policy = request.on_policy
        self._seed = request.seed
        self._seen, self._noted = np.zeros(0, bool), 0

    def draw(self, place: int) -> float:
        return derive_seed(self._seed, place) / 2**31 if self.temperature else 0.0

    def ranked(self, vocabulary: int) -> int:
        """How many of the best scores decide the threshold."""
        return min(self.top_k, vocabulary) or (vocabulary if self.top_p < 1 else 0)

    def seen(self, tokens: list[int], vocabulary: int) -> np.ndarray:
        """Which tokens are among `tokens`, a list that only grows."""
        if not self._noted:
            self._seen = np.zeros(vocabulary, bool)
        self._seen[tokens[self._noted :]] = True
        self._noted = len(tokens)
        return self._seen

    def choose(self, logits: np.ndarray, tokens: list[int], allowed: np.ndarray | None = None) -> int:
        """`logits` are those that follow `tokens`."""
        scores, ids = logits, None
        if self.penalty != 1:
            scores, seen = logits.copy(), np.flatnonzero(self.seen(tokens, len(logits)))
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * self.penalty, scores[seen] / self.penalty)
        best = int(scores.argmax())
        if allowed is not None and (self.temperature or not allowed[best]):
            scores = np.where(allowed[: len(scores)], scores, -np.inf)
            best = int(scores.argmax())
        if not np.isfinite(top := scores[best]):
            return NO_TOKEN
        if not self.temperature:
            return best

        if count := self.ranked(len(scores)):
            # The best `count` scores are no lower than the worst of the best of as many slices.
            slices = scores[: len(scores) // count * count].reshape(count, -1)
            ids = np.flatnonzero((scores >= slices.max(1).min()) & (scores > -np.inf))
            ranked = np.sort(scores[ids])[::-1][:count]
            weights = self._weights(ranked - top)
            kept = np.count_nonzero(weights.cumsum() - weights < weights.sum() * self.top_p)
            ids = ids[scores[ids] >= ranked[kept - 1]]
            scores = scores[ids]
        weights = self._weights(scores - top)
        if self.min_p:
            weights[weights < int(self.min_p * _UNIT)] = 0
        sums = weights.cumsum()
        index = int(sums.searchsorted(int(sums[-1] * self.draw(len(tokens))), side="right"))
        return index if ids is None else int(ids[index])

    def logprob(self, logits: torch.Tensor, token: int, allowed: np.ndarray | None) -> float:
        """The model's own, or on policy that of the draw."""
        if self.on_policy:
            logits = logits / self.temperature
            if allowed is not None:
                logits = logits.where(torch.from_numpy(allowed[: len(logits)]), -torch.inf)
        return float(logits.log_softmax(0)[token])

    def _weights(self, below_top: np.ndarray) -> np.ndarray:
        return (np.exp(below_top / self.temperature) * _UNIT).astype(np.int64)


@dataclass(frozen=True, slots=True)
class Row:
    """Logits that follow `tokens` and then `guessed`. A grammar's `mask` has a bit for each token, lowest first."""

    sampler: Sampler
    tokens: list[int]
    guessed: list[int]
    mask: bytes | None = None


def choose_all(rows: Sequence[Row], logits: torch.Tensor, *, logprobs: bool) -> list[tuple[int, float]]:
    """What `Sampler.choose` gives for each row, with its log-probability if wanted. It waits for the device once."""
    vocabulary = logits.shape[1]
    settings, allowed, seen = _upload_rows(rows, vocabulary, logits.device)
    scores = logits = logits.float()
    if seen is not None:
        penalty = settings[:, :1].float()
        scores = torch.where(seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
    if allowed is not None:
        scores = torch.where(allowed, scores, -torch.inf)
    top, tokens = scores.max(1, keepdim=True)
    if any(row.sampler.temperature for row in rows):
        count = max(row.sampler.ranked(vocabulary) for row in rows)
        tokens = torch.where(settings[:, 1:2] > 0, _sample(scores, top, settings, count), tokens)
    if logprobs and any(row.sampler.on_policy for row in rows):
        logits = torch.where(settings[:, 6:] > 0, scores / settings[:, 1:2].float(), logits)
    chances = logits.gather(1, tokens) - logits.logsumexp(1, keepdim=True) if logprobs else top
    tokens = torch.where(top.isfinite(), tokens, NO_TOKEN)
    return [(int(token), chance) for token, chance in torch.cat([tokens.double(), chances.double()], 1).tolist()]


def _sample(scores: torch.Tensor, top: torch.Tensor, settings: torch.Tensor, count: int) -> torch.Tensor:
    """Every index stays in range whatever the scores, since a GPU does not recover from one that is not."""
    _, temperature, ranked, top_p, min_p, draw, _ = settings.split(1, 1)
    temperature = temperature.float().clamp(min=COLDEST)

    def weigh(scores: torch.Tensor) -> torch.Tensor:
        return (scores - top).div_(temperature).exp_().mul_(_UNIT).long()

    weights = weigh(scores)
    dropped = weights < (min_p * _UNIT).long()
    if count:
        best = scores.topk(count).values
        ranks = weigh(best) * (torch.arange(count, device=scores.device) < ranked)
        kept = (ranks.cumsum(1) - ranks < ranks.sum(1, keepdim=True) * top_p).sum(1, keepdim=True)
        dropped |= scores < torch.where(ranked > 0, best.gather(1, (kept - 1).clamp(min=0)), -torch.inf)
    sums = weights.masked_fill_(dropped, 0).cumsum_(1)
    return torch.searchsorted(sums, (sums[:, -1:] * draw).long(), right=True).clamp(max=scores.shape[1] - 1)


def _upload_rows(
    rows: Sequence[Row], vocabulary: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """The rows' settings, and the tokens that each allows and has seen if any row needs that. All go in one copy."""
    width = -(-vocabulary // 8)
    masked, penalised = any(row.mask for row in rows), any(row.sampler.penalty != 1 for row in rows)
    sizes = [len(rows) * 7 * 8, len(rows) * width * masked, len(rows) * width * penalised]
    array = np.zeros(sum(sizes), np.uint8)
    settings, allowed, seen = (part.reshape(len(rows), -1) for part in np.split(array, list(accumulate(sizes[:-1]))))
    allowed[:] = 255
    for index, row in enumerate(rows):
        own, place = row.sampler, len(row.tokens) + len(row.guessed)
        values = own.penalty, own.temperature, own.ranked(vocabulary), own.top_p, own.min_p, own.draw(place)
        settings[index].view(np.float64)[:] = *values, own.on_policy
        if row.mask:
            allowed[index] = np.frombuffer(row.mask, np.uint8, width)
        if own.penalty != 1:
            seen[index] = np.packbits(own.seen(row.tokens, vocabulary), bitorder="little")
            for token in row.guessed:
                seen[index, token // 8] |= 1 << token % 8

    def unpack(bits: torch.Tensor) -> torch.Tensor | None:
        if not len(bits):
            return None
        shifts = torch.arange(8, dtype=torch.uint8, device=device)
        return (bits[:, None] >> shifts & 1).bool().view(len(rows), -1)[:, :vocabulary]

    numbers, *bits = upload(array, device).split(sizes)
    return numbers.view(torch.float64).view(len(rows), -1), unpack(bits[0]), unpack(bits[1])
