"""Run any model with its own cache, one sequence at a time.

This is for what the packed runner cannot take: ALiBi, soft-capped or sink attention, recurrent layers.
"""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from engine.models.local.runner import Feed, State

_PROBE_TOKENS = 8


class StockRunner:
    """A cache is reused only if it is plain keys and values: a recurrent state or a window cannot go back.

    Pages hold nothing here. They only count the memory that the states' own caches take.
    """

    page_tokens = 64
    shares_pages = False

    def __init__(self, model: Any, context: int, *, reuse: bool = True) -> None:
        self._model = model
        parameters = inspect.signature(model.forward).parameters
        self._argument = next((n for n in ("cache", "past_key_values", "cache_params") if n in parameters), None)
        self._trims_logits = "logits_to_keep" in parameters
        probe = State()
        self._advance(probe, [0] * _PROBE_TOKENS, 1)
        layers = getattr(probe.own, "layers", [])
        self.rewinds = reuse and bool(layers) and all(type(layer) is DynamicLayer for layer in layers)
        held = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        self.bytes_per_token = max(sum(t.nbytes for t in held if torch.is_tensor(t)) // _PROBE_TOKENS, 1)
        self.step_tokens = 512 if self.rewinds else context
        self.limits = ["this model runs one sequence at a time"]

    def allocate(self, pages: int) -> None:
        pass

    def inherit(self, state: State, source: State, length: int) -> None:
        state.own, state.length = copy.deepcopy(source.own), length

    def forward(self, feeds: Sequence[Feed]) -> torch.Tensor:
        try:
            return torch.cat([self._feed(feed) for feed in feeds])
        except Exception:
            # Some layers of some caches have grown, so all start again.
            for feed in feeds:
                feed.state.length = 0
            raise

    def _feed(self, feed: Feed) -> torch.Tensor:
        state = feed.state
        if not state.length:
            state.own = None
        elif self.rewinds and (extra := state.own.get_seq_length() - state.length):
            state.own.crop(-extra)
        # Recurrent layers continue from a cache one token at a time.
        parts = [feed.tokens] if self.rewinds or not state.length else [[token] for token in feed.tokens]
        logits = torch.cat([self._advance(state, part, max(feed.logits, 1)) for part in parts])
        return logits[len(logits) - feed.logits :]

    def _advance(self, state: State, tokens: list[int], keep: int) -> torch.Tensor:
        if self._argument is None:
            raise NotImplementedError("the model's forward pass takes no cache")
        options = {self._argument: state.own} | ({"logits_to_keep": keep} if self._trims_logits else {})
        output = self._model(input_ids=torch.tensor([tokens], device=self._model.device), use_cache=True, **options)
        state.own = getattr(output, self._argument)
        state.length += len(tokens)
        return output.logits[0, -keep:]
