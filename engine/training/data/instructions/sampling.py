"""Hold out categories and tools, and then draw the sets of APIs that a model writes queries for.

The split comes first, so that no training query even offers a tool that a test holds out.
"""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from engine.core.task import derive_seed
from engine.toolbench.subsets import SUBSETS
from engine.training.data.instructions.catalog import Api, Tool
from engine.training.data.settings import GenerationSettings

TRAIN = "train"
_KINDS = (*SUBSETS, *(f"{group}_{TRAIN}" for group in ("G1", "G2", "G3")))
_MAX_TOOLS = 5
_MAX_APIS_OF_EACH = 3

#: A sample takes one tool from each of some of these lists.
Pool = list[list[Tool]]


@dataclass(frozen=True, slots=True)
class Sample:
    """`split` is the name of its query file. `number` is unique, and does not change as more samples are drawn."""

    group: str
    split: str
    number: int
    apis: tuple[Api, ...]


@dataclass(frozen=True, slots=True)
class Division:
    seen: list[Tool]
    unseen_tools: list[Tool]
    unseen_categories: list[Tool]


def divide(tools: Sequence[Tool], share: float, seed: int) -> Division:
    """A name that stands in two categories is one tool, and is held out of both."""

    def held(names: Iterable[str]) -> set[str]:
        ranked = sorted(set(names), key=lambda name: (derive_seed(seed, name), name))
        return set(ranked[: min(math.ceil(share * len(ranked)), len(ranked) - 1)])

    categories = held(tool.category for tool in tools)
    apart = [tool for tool in tools if tool.category in categories]
    gone = {tool.name for tool in apart}
    rest = [tool for tool in tools if tool.name not in gone]
    names = held(tool.name for tool in rest)
    return Division([t for t in rest if t.name not in names], [t for t in rest if t.name in names], apart)


def draw_samples(
    division: Division, collections: Sequence[set[str]] | None, settings: GenerationSettings
) -> tuple[list[Sample], list[str]]:
    """The samples, those of the tests first; and warnings. Each tool or category comes once before any comes twice."""
    samples, warnings = [], []
    for rank, kind in enumerate(_KINDS, 1):
        group, _, part = kind.partition("_")
        count = settings.num_samples if part == TRAIN else math.ceil(settings.hold_out * settings.num_samples)
        if group not in settings.groups or not count:
            continue
        tools = {"tool": division.unseen_tools, "category": division.unseen_categories}.get(part, division.seen)
        pools = _pools(group, tools, collections)
        if not pools:
            warnings.append(f"{kind} has no queries: its share of the tools is too small")
            continue
        dice = random.Random(derive_seed(settings.shared.seed, kind))
        dice.shuffle(pools)
        for index in range(count):
            apis = _draw(pools[index % len(pools)], settings.max_apis, dice)
            samples.append(Sample(group, TRAIN if part == TRAIN else kind, rank * 10**6 + index, apis))
    return samples, warnings


def _pools(group: str, tools: Sequence[Tool], collections: Sequence[set[str]] | None) -> list[Pool]:
    if group == "G1":
        return [[[tool]] for tool in tools]
    categories: dict[str, list[Tool]] = {}
    for tool in tools:
        categories.setdefault(tool.category, []).append(tool)
    if group == "G2":
        pools = [[[tool] for tool in members] for members in categories.values()]
    elif collections is None:
        pools = [list(categories.values())]
    else:
        named = {tool.name: tool for tool in tools}
        pools = [[[named[name]] for name in sorted(names) if name in named] for names in collections]
    return [pool for pool in pools if len(pool) > 1]


def _draw(pool: Pool, most: int, dice: random.Random) -> tuple[Api, ...]:
    size = min(dice.randint(2, _MAX_TOOLS), len(pool), most)
    tools = [dice.choice(choices) for choices in dice.sample(pool, size)]
    each = most if size == 1 else _MAX_APIS_OF_EACH
    drawn = [dice.sample(tool.apis, min(each, len(tool.apis))) for tool in tools]
    in_turns = [api for turn in zip_longest(*drawn) for api in turn if api]
    return tuple(sorted(in_turns[:most], key=lambda api: api.entry.tool_name))
