"""Choose the next token as `generate` would with the model's generation config."""

import random
from typing import Any

import torch
import transformers

from engine.core.model import RETRY_TEMPERATURE
from engine.models.text import TextRequest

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
