"""From a tree's rewards to what each of its steps is worth, and to the rows that train on them."""

from collections.abc import Hashable, Iterator, Mapping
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


def values(root: Node, rewards: Mapping[Node, float], *, pooled: bool) -> dict[Node, float]:
    """A leaf's is its reward, and any other node's the mean of the replies that follow, however many paths each has."""
    found = dict(rewards)
    for nodes, replies in reversed(_states(root, pooled)):
        if replies:
            found |= dict.fromkeys(nodes, fmean(found[reply] for reply in replies))
    return found


def advantages(root: Node, rewards: Mapping[Node, float], *, pooled: bool) -> dict[Node, float]:
    """A step is measured against its siblings, and against the whole tree. Its advantage is the mean of the two.

    Siblings that are all worth the same have none, since the choice among them changed nothing. An only child has its
    parent's. With forks at the root alone and no pooling, this is therefore GRPO's advantage. The unit is the standard
    deviation of the rewards.
    """
    if len(rewards) < 2 or (spread := stdev(rewards.values())) < _NOTHING:
        return {}
    value, gains = values(root, rewards, pooled=pooled), dict.fromkeys(root.walk(), 0.0)
    for (node, *_), replies in _states(root, pooled):
        if len(replies) == 1:
            gains[replies[0]] = gains[node]
        elif any(abs(value[reply] - value[node]) > _NOTHING for reply in replies):
            gains |= {reply: (value[reply] - (value[node] + value[root]) / 2) / spread for reply in replies}
    return {node: gain for node, gain in gains.items() if abs(gain) > _NOTHING}


def _states(root: Node, pooled: bool) -> list[tuple[list[Node], list[Node]]]:
    """The nodes of each state, with the replies that were sampled there. Earlier states come first.

    Paths often begin alike by chance. If they are `pooled`, they are in one state until they part, as if forked there.
    """
    states = [([root], root.children)]
    for _, replies in states:
        alike: dict[Hashable, list[Node]] = {}
        for reply in replies:
            alike.setdefault(_seen(reply) if pooled else reply, []).append(reply)
        states += [(nodes, [child for node in nodes for child in node.children]) for nodes in alike.values()]
    return states


def _seen(step: Node) -> Hashable:
    """What a step adds to the history, but for its calls' ids, and whether the path ends there."""
    calls = [(call.name, call.arguments) for message in step.messages for call in message.calls]
    return *((message.content, message.reasoning) for message in step.messages), *calls, not step.children


def policy_rows(root: Node, rewards: Mapping[Node, float], *, pooled: bool) -> list[Row]:
    """A reply that was repaired took two draws, and both led to its reward."""
    gains = advantages(root, rewards, pooled=pooled)
    return [row for node, gain in gains.items() for row in _rows(node, gain, drafts=True)]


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
