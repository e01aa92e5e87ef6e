"""Where to expand next: repeated chains, DFSDT with its hints, or depth-first search over siblings that are ranked."""

import asyncio
import json
import math
import random
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import count, permutations
from typing import Protocol

from engine.core.errors import ContextOverflow
from engine.core.model import Message, Request
from engine.core.plugins import Reference, find_plugin
from engine.core.tools import Code, derive_seed
from engine.core.trajectory import Node, Trajectory
from engine.formats.pack import Pack, fill
from engine.search.expand import Search
from engine.search.rules import BudgetSpent

_VERDICT = re.compile(r"\b([AB])\W*\Z", re.IGNORECASE)
MAX_WIDTH = 64
MAX_ATTEMPTS = 1000
#: How many steps to back up. Giving up blames the step before it too.
GIVE_UP_DISTANCE, DEAD_END_DISTANCE = 2, 1
_METHOD = re.compile(r"CoT@(?P<attempts>[0-9]{1,9})|DFS[A-Za-z0-9_]{0,40}?_w(?P<width>[0-9]{1,9})")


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
    observation = fill(pack.retry_observation, observation=pack.result(node.results[-1].text)) if node.results else ""
    return Message("user", fill(pack.retry, calls=json.dumps(tried, indent=2), observation=observation))


async def rank(search: Search, node: Node) -> list[Node]:
    """Score the children of `node` and return them best first: 1 for winning both orders, ½ for a split."""
    if len(node.children) < 2:
        return node.children
    scores = dict.fromkeys(node.children, 0.0)
    for first, second in permutations(node.children, 2):
        share = await _share_of_first(search, node, first, second)
        scores[first] += share / 2
        scores[second] += (1 - share) / 2
    for child, score in scores.items():
        child.score = score
    return sorted(scores, key=lambda child: -scores[child])


async def _share_of_first(search: Search, node: Node, first: Node, second: Node) -> float:
    """1 or 0, or ½ if the model gives no verdict."""
    traces = {"shared": _trace(node.path()), "a": _trace([first]), "b": _trace([second])}
    question = fill(search.pack.rank, task=search.task.query, **traces)
    request = Request(
        messages=(Message("system", search.pack.rank_system), Message("user", question)),
        choices=("A", "B"),
        temperature=search.rules.temperature,
        max_tokens=search.rules.max_tokens,
        seed=derive_seed(search.rules.seed, search.task.id, first.address(), second.address()),
        session=f"{search.task.id}/rank",
        reasoning=search.rules.reasoning,
        reasoning_tokens=search.rules.reasoning_tokens,
    )
    try:
        reply = ((await search.ask(request)).message.content or "").strip()
    except ContextOverflow:
        search.meter.counts.overflows += 1
        return 0.5
    if search.rules.compat:
        return float(reply.endswith(("a", "A")))
    verdict = _VERDICT.search(reply[-200:])
    return float(verdict[1].upper() == "A") if verdict else 0.5


def _trace(nodes: Iterable[Node]) -> str:
    lines = []
    for node in nodes:
        if node.reply is None:
            continue
        if node.reply.content is not None:
            lines.append(f"Thought: {node.reply.content}")
        for call, result in node.calls:
            lines += [f"Action: {call.name}", f"Action Input: {call.arguments}", f"Observation: {result.text}"]
    return "".join(f"step_{number}: {line}\n\n" for number, line in enumerate(lines, 1))


class Strategy(Protocol):
    """Chooses where a tree grows. With `dead_ends = False` it says that the model should not be offered to give up."""

    async def explore(self, search: Search) -> None:
        """Call `search.expand` on open nodes until one answers or nothing is left to try."""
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
            while not node.end:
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


def find_strategy(method: str) -> Reference | None:
    """The code of a strategy of the user's, or None for a built-in method. Raises ValueError if it is neither."""
    if not _METHOD.fullmatch(method) and (own := find_plugin("strategies", method)):
        return own
    strategy_for(method)
    return None


def strategy_for(method: str) -> Chains | DepthFirst:
    """The strategy of a built-in method. Raises ValueError."""
    match = _METHOD.fullmatch(method)
    if not match:
        raise ValueError(f"{method!r} is not CoT@<n>, DFS_woFilter_w<k>, DFS_w<k> or file.py:name")
    size, limit = (int(match["attempts"]), MAX_ATTEMPTS) if match["attempts"] else (int(match["width"]), MAX_WIDTH)
    if not 1 <= size <= limit:
        raise ValueError(f"the number in {method} must be from 1 to {limit}")
    return Chains(size) if match["attempts"] else DepthFirst(size, ranked="woFilter" not in method)


async def solve(search: Search, strategy: Strategy) -> Trajectory:
    """Run a strategy within the budget. The trajectory's `stop` says why the search ended.

    That is `answer`, `exhausted`, `committed` (exhausted below an irreversible call), or the name of a budget.
    """
    task, rules, spent = search.task, search.rules, None
    try:
        async with asyncio.timeout(rules.budget.seconds) as clock:
            await strategy.explore(search)
    except BudgetSpent as error:
        spent = str(error)
    except TimeoutError:
        if not clock.expired():
            raise
        spent = "seconds"
    for node in search.nodes[1:]:
        node.end = node.end or (None if node.children else spent or "left")
    # A ranked search can hold answers that it has not visited; the visited one comes first.
    answers = [node for node in search.floor.walk() if node.code == Code.ANSWER]
    chosen = max(answers, key=lambda node: node.visit, default=None)
    given_up = [node for node in search.root.walk() if node.code == Code.GAVE_UP]
    if not chosen and given_up and not isinstance(strategy, Chains):
        chosen = random.Random(derive_seed(rules.seed, task.id)).choice(given_up)
    limits = {"depth": rules.budget.depth, "model_calls": rules.budget.model_calls}
    return Trajectory(
        query_id=task.id,
        query=task.query,
        search=limits | (asdict(strategy) if isinstance(strategy, Chains | DepthFirst) else {}),
        protocol="own" if search.pack.own else "finish",
        compat=rules.compat,
        tools=search.tools,
        nodes=search.nodes,
        chosen=chosen,
        stop="answer" if answers else spent or ("exhausted" if search.floor is search.root else "committed"),
        counts=asdict(search.meter.counts),
    )
