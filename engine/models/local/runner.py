"""What the scheduler and the cache need from whatever holds the tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch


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
