"""What the scheduler and the cache need from whatever holds the tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch


@dataclass(eq=False, slots=True)
class State:
    """The keys and values of the first `length` tokens of one sequence lie in these `pages` of the runner's pool.

    Lowering `length` forgets tokens. A runner without a pool keeps its tensors in `own`.
    """

    pages: list[int] = field(default_factory=list)
    length: int = 0
    own: Any = None


@dataclass(frozen=True, slots=True)
class Feed:
    """Tokens to add to a state. Logits are wanted for the last `logits` of them."""

    state: State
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
    page_tokens: int
    bytes_per_token: int
    #: The most tokens in one step.
    step_tokens: int
    #: Whether a state can drop its last tokens and go on, as a wrong guess or a shared prefix needs.
    rewinds: bool
    #: Whether states with one prefix can read the same pages.
    shares_pages: bool
    #: Each way in which it is slower than it could be, with the cause.
    limits: list[str]

    def allocate(self, pages: int) -> None:
        """Make the pool, in place of any earlier one."""
        ...

    def inherit(self, state: State, source: State, length: int) -> None:
        """Give a new state the first `length` tokens of `source`, whose whole pages it has already.

        The page in which those tokens end is copied, unless the state has taken that very page over.
        """
        ...

    def forward(self, feeds: Sequence[Feed]) -> torch.Tensor:
        """Advance every state, or on a failure none.

        Returns the wanted logits, in the order of the feeds. The next step may write over them.
        """
        ...
