"""Where to expand next: repeated chains, DFSDT, or depth-first search over ranked siblings."""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from engine.core.tools import Code
from engine.core.tree import Node
from engine.search.budget import BudgetSpent
from engine.search.diversity import diversity_hint
from engine.search.expand import Search
from engine.search.ranking import rank

MAX_WIDTH = 64
MAX_ATTEMPTS = 1000
#: How many steps to back up. Giving up blames the step before it too.
GIVE_UP_DISTANCE, DEAD_END_DISTANCE = 2, 1
_METHOD = re.compile(r"CoT@(?P<attempts>[0-9]{1,9})|DFS[A-Za-z0-9_]{0,40}?_w(?P<width>[0-9]{1,9})")


class Strategy(Protocol):
    async def explore(self, search: Search) -> None:
        """Grow the tree until a node answers or nothing is left to try."""
        ...


@dataclass(frozen=True, slots=True)
class Chains:
    """Fresh attempts that know nothing of each other. Each is one child of the root.

    An attempt that made an irreversible call is the last.
    """

    attempts: int

    @property
    def dead_ends(self) -> bool:
        return self.attempts > 1

    async def explore(self, search: Search) -> None:
        for _ in range(self.attempts):
            node = await search.expand(search.root)
            while not _is_leaf(search, node):
                node = await search.expand(node)
            if node.code == Code.ANSWER or not search.is_open(search.root):
                return


@dataclass(frozen=True, slots=True)
class DepthFirst:
    """Unranked, this is DFSDT: each child is visited as soon as it is made.

    Backing up stops at the search's floor, which then tries its other children.
    """

    width: int
    ranked: bool = False

    @property
    def dead_ends(self) -> bool:
        return self.width > 1

    async def explore(self, search: Search) -> None:
        await self._visit(search, search.root, count())

    async def _visit(self, search: Search, node: Node, visits: Iterator[int]) -> float:
        """Return how many levels to back up."""
        node.visit = next(visits)
        if _is_leaf(search, node):
            if node.code == Code.ANSWER:
                return math.inf
            return GIVE_UP_DISTANCE if node.code == Code.GAVE_UP else DEAD_END_DISTANCE
        async for child in self._children(search, node):
            distance = await self._visit(search, child, visits)
            if distance == math.inf or (distance > 1 and (node is not search.floor or node is search.root)):
                return distance - 1
        return 1

    async def _children(self, search: Search, node: Node) -> AsyncIterator[Node]:
        for _ in range(self.width):
            child = await search.expand(node, diversity_hint(node, search.pack))
            if not self.ranked:
                yield child
            if not search.is_open(node):
                break
        if self.ranked:
            for child in await rank(search, node) if search.is_open(node) else node.children:
                if search.is_open(child):
                    yield child


def _is_leaf(search: Search, node: Node) -> bool:
    """Whether the path ends here. A path that ends at the depth limit is marked as pruned."""
    if node.code != Code.ANSWER and node.depth >= search.rules.budget.depth:
        node.pruned = True
    return node.pruned or node.code == Code.ANSWER


def strategy_for(method: str) -> Chains | DepthFirst:
    """Raises ValueError."""
    match = _METHOD.fullmatch(method)
    if not match:
        raise ValueError(f"{method!r} is not CoT@<n>, DFS_woFilter_w<k> or DFS_w<k>")
    size, limit = (int(match["attempts"]), MAX_ATTEMPTS) if match["attempts"] else (int(match["width"]), MAX_WIDTH)
    if not 1 <= size <= limit:
        raise ValueError(f"the number in {method} must be from 1 to {limit}")
    return Chains(size) if match["attempts"] else DepthFirst(size, ranked="woFilter" not in method)


@dataclass(frozen=True, slots=True)
class Outcome:
    """`stop` is `answer`, `exhausted`, `committed` (exhausted below an irreversible call), or the name of a budget."""

    answer: Node | None
    stop: str


async def solve(search: Search, strategy: Strategy) -> Outcome:
    try:
        async with asyncio.timeout(search.rules.budget.seconds) as clock:
            await strategy.explore(search)
        stop = "exhausted" if search.floor is search.root else "committed"
    except BudgetSpent as spent:
        stop = str(spent)
    except TimeoutError:
        if not clock.expired():
            raise
        stop = "seconds"
    # A ranked search can hold answers that it has not visited; the visited one comes first.
    answers = [node for node in search.floor.walk() if node.code == Code.ANSWER]
    answer = max(answers, key=lambda node: node.visit, default=None)
    return Outcome(answer, "answer" if answer else stop)
