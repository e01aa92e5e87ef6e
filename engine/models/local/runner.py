"""What the scheduler and the cache need from whatever holds the tensors, and the runner that serves any model.

This is for what the packed runner cannot take: ALiBi, soft-capped or sink attention, recurrent layers.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from transformers.cache_utils import DynamicLayer

_PROBE_TOKENS = 8


class State(Protocol):
    """The keys and values of the first `length` tokens of one sequence."""

    length: int

    def crop(self, length: int) -> None:
        """Keep at most `length` tokens. A state that cannot go back starts again from none."""
        ...

    def extend_from(self, other: Any, length: int) -> None:
        """Take the tokens up to `length` from a state with the same prefix, if this kind of state can."""
        ...


@dataclass(frozen=True, slots=True)
class Feed:
    """Tokens to add to a state. Logits are wanted for the last `logits` of them."""

    state: Any
    tokens: list[int]
    logits: int


def flatten(feeds: Sequence[Feed]) -> tuple[list[int], list[int], list[int]]:
    """A step as one row: its tokens, their positions, and the indexes whose logits are wanted."""
    tokens: list[int] = []
    positions: list[int] = []
    wanted: list[int] = []
    for feed in feeds:
        tokens += feed.tokens
        positions += range(feed.state.length, feed.state.length + len(feed.tokens))
        wanted += range(len(tokens) - feed.logits, len(tokens))
    return tokens, positions, wanted


class Runner(Protocol):
    bytes_per_token: int
    #: The most tokens in one step.
    step_tokens: int
    #: Whether a state can drop its last tokens and go on, as a wrong guess needs.
    rewinds: bool

    def new_state(self, capacity: int) -> State: ...

    def forward(self, feeds: Sequence[Feed]) -> torch.Tensor:
        """Advance every state. Returns the wanted logits, one row each, in the order of the feeds."""
        ...


class StockState:
    def __init__(self, reusable: bool) -> None:
        self.length = 0
        self.cache: Any = None
        self._reusable = reusable

    def crop(self, length: int) -> None:
        if not self._reusable or length == 0:
            self.cache, self.length = None, 0
        elif length < self.length:
            self.cache.crop(length - self.length)
            self.length = length

    def extend_from(self, other: "StockState", length: int) -> None:
        if self._reusable:
            self.cache, self.length = copy.deepcopy(other.cache), other.length
            self.crop(length)


class StockRunner:
    """A cache is reused only if it is plain keys and values: a recurrent state or a window cannot go back."""

    def __init__(self, model: Any, context: int, *, reuse: bool = True) -> None:
        self._model = model
        parameters = inspect.signature(model.forward).parameters
        self._argument = next((n for n in ("cache", "past_key_values", "cache_params") if n in parameters), None)
        self._trims_logits = "logits_to_keep" in parameters
        probe = StockState(False)
        self._advance(probe, [0] * _PROBE_TOKENS, 1)
        layers = getattr(probe.cache, "layers", [])
        self.rewinds = reuse and bool(layers) and all(type(layer) is DynamicLayer for layer in layers)
        held = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        self.bytes_per_token = max(sum(t.nbytes for t in held if torch.is_tensor(t)) // _PROBE_TOKENS, 1)
        self.step_tokens = 512 if self.rewinds else context

    def new_state(self, capacity: int) -> StockState:
        return StockState(self.rewinds)

    def forward(self, feeds: Sequence[Feed]) -> torch.Tensor:
        rows = []
        for feed in feeds:
            # Recurrent layers continue from a cache one token at a time.
            whole = self.rewinds or feed.state.length == 0
            parts = [feed.tokens] if whole else [[token] for token in feed.tokens]
            logits = torch.cat([self._advance(feed.state, part, max(feed.logits, 1)) for part in parts])
            rows.append(logits[len(logits) - feed.logits :])
        return torch.cat(rows)

    def _advance(self, state: StockState, tokens: list[int], keep: int) -> torch.Tensor:
        if self._argument is None:
            raise NotImplementedError("the model's forward pass takes no cache")
        options = {self._argument: state.cache} | ({"logits_to_keep": keep} if self._trims_logits else {})
        output = self._model(input_ids=torch.tensor([tokens], device=self._model.device), use_cache=True, **options)
        state.cache = getattr(output, self._argument)
        state.length += len(tokens)
        return output.logits[0, -keep:]
