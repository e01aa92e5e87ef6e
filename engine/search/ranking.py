"""Order sibling steps by asking the model to compare each pair, in both orders."""

import re
from collections.abc import Iterable
from itertools import permutations

from engine.core.errors import ContextOverflow
from engine.core.messages import Message
from engine.core.model import Request
from engine.core.task import derive_seed
from engine.core.tree import Node
from engine.formats.pack import fill
from engine.search.expand import Search

_VERDICT = re.compile(r"\b([AB])\W*\Z", re.IGNORECASE)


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
    question = fill(
        search.pack.rank,
        task=search.task.query,
        shared=_trace(node.path()),
        a=_trace([first]),
        b=_trace([second]),
    )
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
        for call, result in zip(node.reply.calls, node.results, strict=True):
            lines += [
                f"Action: {call.name}",
                f"Action Input: {call.arguments}",
                f"Observation: {result.text}",
            ]
    return "".join(f"step_{number}: {line}\n\n" for number, line in enumerate(lines, 1))
