"""Where to expand next: repeated chains, a vote over them, depth-first search with hints, or best-first search."""

import asyncio
import json
import math
import random
import re
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Iterator
from dataclasses import asdict, dataclass
from itertools import count
from typing import ClassVar, Protocol

from engine.core.model import Message
from engine.core.plugins import Reference, find_plugin
from engine.core.tools import Code, derive_seed
from engine.core.trajectory import Node, Trajectory
from engine.formats.pack import Pack, fill
from engine.search.expand import Search
from engine.search.guides import rank
from engine.search.rules import BudgetSpent
from engine.search.user import User
from engine.search.voting import ballot

MAX_WIDTH = 64
MAX_ATTEMPTS = 1000
#: How many steps to back up. Giving up blames the step before it too.
GIVE_UP_DISTANCE, DEAD_END_DISTANCE = 2, 1
_METHOD = re.compile(r"(CoT|Vote)@(?P<attempts>[0-9]{1,9})|(DFS[A-Za-z0-9_]{0,40}?|BestFirst)_w(?P<width>[0-9]{1,9})")
METHOD_FORMS = "CoT@<n>, Vote@<n>, DFS_woFilter_w<k>, DFS_w<k>, BestFirst_w<k>"


def diversity_hint(node: Node, pack: Pack) -> Message | None:
    """List the first call of each earlier branch. There is no hint if none of them made a call."""
    tried = []
    for branch in node.children:
        while not branch.results and branch.children:
            branch = branch.children[0]
        if branch.reply and branch.results:
            call = (pack.written(branch.reply).calls or branch.reply.calls)[0]
            output = pack.result(branch.results[0].text)
            value = {} if pack.own else {"mento-carlo-action-value": 0.0}
            tried.append({"name": call.name, "arguments": call.arguments, "function_output": output, **value})
    if not tried:
        return None
    last = node.results[-1] if node.results and node.user is None else None
    observation = fill(pack.retry_observation, observation=pack.result(last.text)) if last else ""
    return Message("user", fill(pack.retry, calls=json.dumps(tried, indent=2), observation=observation))


class Strategy(Protocol):
    """Chooses where a tree grows. With `dead_ends = False` it says that the model should not be offered to give up."""

    async def explore(self, search: Search) -> None:
        """Call `search.expand` on open nodes until one answers or nothing is left to try.

        It is called once for each turn of the user's. Of several answers, that with the highest `score` is taken.
        """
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
            if (await attempt(search)).end == "answer" or not search.is_open(search.root):
                return


async def attempt(search: Search) -> Node:
    """Grow one more chain from the root, and return its end."""
    node = await search.expand(search.root)
    while not node.end:
        node = await search.expand(node)
    return node


@dataclass(frozen=True, slots=True)
class Vote:
    """Fresh attempts, until the answer in the lead can no longer be overtaken. Of a tie, the earliest wins.

    Each answer's `score` is the number of attempts that agree with it.
    """

    attempts: int
    dead_ends: ClassVar[bool] = False

    async def explore(self, search: Search) -> None:
        groups: dict[Hashable, list[Node]] = {}
        for left in reversed(range(self.attempts)):
            if (end := await attempt(search)).end == "answer":
                (agreeing := groups.setdefault(ballot(search, end), [])).append(end)
                for node in agreeing:
                    node.score = len(agreeing)
            lead, second, *_ = sorted([0, 0, *map(len, groups.values())], reverse=True)
            if lead - second > left or not search.is_open(search.root):
                return


@dataclass(frozen=True, slots=True)
class BestFirst:
    """Gives `width` children to the node that the guide values most, until that node is an answer.

    At most `width` nodes of one level are expanded, so the cost grows with the depth and not with its power.
    A child that repeats a sibling is pruned.
    """

    width: int
    dead_ends: ClassVar[bool] = False

    async def explore(self, search: Search) -> None:
        frontier, expanded = [search.root], Counter[tuple[Node, int]]()
        while frontier:
            node = max(frontier, key=lambda each: (each.score or 0, each.depth))
            frontier.remove(node)
            if node.end == "answer":
                return
            # What was expanded before an irreversible call does not count against the paths below it.
            expanded[level := (search.floor, len(node.path()))] += 1
            for _ in range(self.width if expanded[level] <= self.width else 0):
                if not search.is_open(node):
                    break
                child = await search.expand(node)
                if child is not search.floor and _deed(child) in map(_deed, node.children[:-1]):
                    child.end = "pruned"
                if not child.pruned:
                    await search.value(child)
                    frontier.append(child)
            frontier = [each for each in frontier if search.floor in each.path()]


def _deed(node: Node) -> list[object]:
    return [(call.name, call.values_or_empty()) for call, _ in node.calls] or [node.reply]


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
        if node.end:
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
                if search.floor in child.path():
                    yield child


BuiltIn = Chains | Vote | DepthFirst | BestFirst


def find_strategy(method: str) -> Reference | None:
    """The code of a strategy of the user's, or None for a built-in method. Raises ValueError if it is neither."""
    if not _METHOD.fullmatch(method) and (own := find_plugin("strategies", method)):
        return own
    strategy_for(method)
    return None


def strategy_for(method: str) -> BuiltIn:
    """The strategy of a built-in method. Raises ValueError."""
    match = _METHOD.fullmatch(method)
    if not match:
        raise ValueError(f"{method!r} is not {METHOD_FORMS} or file.py:name")
    size, limit = (int(match["attempts"]), MAX_ATTEMPTS) if match["attempts"] else (int(match["width"]), MAX_WIDTH)
    if not 1 <= size <= limit:
        raise ValueError(f"the number in {method} must be from 1 to {limit}")
    if method.startswith("DFS"):
        return DepthFirst(size, ranked="woFilter" not in method)
    return Chains(size) if method.startswith("CoT") else Vote(size) if match["attempts"] else BestFirst(size)


async def solve(search: Search, strategy: Strategy, user: User | None = None) -> Trajectory:
    """Run a strategy for each turn of the `user`, within the budget. The trajectory's `stop` says why it ended.

    That is `answer`, `exhausted`, `committed` (exhausted below an irreversible call), or the name of a budget.
    """
    task, rules, spent = search.task, search.rules, None
    try:
        async with asyncio.timeout(rules.budget.seconds) as clock:
            await strategy.explore(search)
            while user and user.may_go_on and (told := _best_answer(search)) and (turn := await user.reply(told)):
                search.tell(told, turn)
                await strategy.explore(search)
    except BudgetSpent as error:
        spent = str(error)
    except TimeoutError:
        if not clock.expired():
            raise
        spent = "seconds"
    for node in search.nodes[1:]:
        node.end = node.end or (None if node.children else spent or "left")
    # An answer in the middle of a conversation does not answer the task.
    chosen = answer = None if spent and user and user.may_go_on else _best_answer(search)
    given_up = [node for node in search.root.walk() if node.code == Code.GAVE_UP]
    if not chosen and given_up and not isinstance(strategy, Chains):
        chosen = random.Random(derive_seed(rules.seed, task.id)).choice(given_up)
    trajectory = search.trajectory(chosen)
    trajectory.search |= asdict(strategy) if isinstance(strategy, BuiltIn) else {}
    trajectory.stop = "answer" if answer else spent or ("exhausted" if search.floor is search.root else "committed")
    return trajectory


def _best_answer(search: Search) -> Node | None:
    """A ranked search can hold answers that it has not visited. The visited one comes first."""
    answers = (node for node in search.floor.walk() if node.end == "answer")
    return max(answers, key=lambda node: (node.visit, -math.inf if node.score is None else node.score), default=None)
