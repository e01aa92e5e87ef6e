"""From a tree's rewards to what each of its steps is worth, and to the rows that train on them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np

from engine.core.model import Tokens
from engine.core.trajectory import Node

#: Rewards that differ by less are equal, and an advantage below it is none.
_NOTHING = 1e-9


@dataclass(frozen=True, slots=True)
class Row:
    """A prompt, and from `start` the reply that was sampled after it. `grammar` and `lead` are as in `Tokens`.

    Each token of the reply has the log-probability that it was drawn with, or NaN if it was forced.
    """

    tokens: np.ndarray
    start: int
    logprobs: np.ndarray
    advantage: float
    grammar: str | None = None
    lead: int = 0

    @property
    def chosen(self) -> np.ndarray:
        return ~np.isnan(self.logprobs)


def values(root: Node, rewards: Mapping[Node, float]) -> dict[Node, float]:
    """A leaf's is its reward, and any other node's the mean of its children's, however many paths each child has."""
    found = dict(rewards)
    for node in reversed(list(root.walk())):
        if node.children:
            found[node] = fmean(found[child] for child in node.children)
    return found


def advantages(root: Node, rewards: Mapping[Node, float]) -> dict[Node, float]:
    """A step is measured against its siblings, and against the whole tree. Its advantage is the mean of the two.

    An only child takes over its parent's siblings. With forks at the root alone, this is therefore GRPO's advantage.
    The unit is the standard deviation of the rewards, and a tree with equal rewards has no advantages.
    """
    if len(rewards) < 2 or (spread := stdev(rewards.values())) < _NOTHING:
        return {}
    value = values(root, rewards)
    siblings = {root: value[root]}
    for node in root.walk():
        siblings |= dict.fromkeys(node.children, value[node] if len(node.children) > 1 else siblings[node])
    gains = {node: (value[node] - (siblings[node] + value[root]) / 2) / spread for node in root.walk()}
    return {node: gain for node, gain in gains.items() if abs(gain) > _NOTHING}


def policy_rows(root: Node, rewards: Mapping[Node, float]) -> list[Row]:
    """A reply that was repaired took two draws, and both led to its reward."""
    return [row for node, gain in advantages(root, rewards).items() for row in _rows(node, gain, drafts=True)]


def expert_rows(root: Node, rewards: Mapping[Node, float]) -> list[Row]:
    """The steps of the shortest path that passed, unless all did."""
    passed = [leaf for leaf, reward in rewards.items() if reward >= 1]
    if len(passed) in (0, len(rewards)):
        return []
    best = min(passed, key=lambda leaf: (-rewards[leaf], len(leaf.path())))
    return [row for node in best.path() for row in _rows(node, 1.0, drafts=False)]


def draws(node: Node) -> Iterator[Tokens]:
    """The node's reply, and then any draft that it repairs."""
    yield from filter(None, (node.tokens, node.tokens and node.tokens.draft))


def _rows(node: Node, advantage: float, *, drafts: bool) -> Iterator[Row]:
    for tokens in draws(node):
        ids = node.token_ids() if tokens is node.tokens else tokens.prompt + tokens.reply
        logprobs = np.array(tokens.logprobs, np.float32)
        row = Row(np.array(ids, np.int32), len(ids) - len(logprobs), logprobs, advantage, tokens.grammar, tokens.lead)
        if row.chosen.any() and (drafts or tokens is node.tokens):
            yield row
