"""The APIs that queries are generated for: their training and test parts, and the sets that are drawn.

The split comes first, so that no training query even offers a tool that a test holds out.
"""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, zip_longest
from typing import Any

from engine.core.errors import InputError
from engine.core.literals import MAX_NESTING
from engine.core.tools import Binding, derive_seed
from engine.generation.catalog import Api, Tool, own_tools
from engine.generation.settings import GenerationSettings
from engine.inference.plan import Plan
from engine.inference.sources import named_bindings
from engine.inference.tasks import suite_tasks
from engine.tasks.suite import Case, load_suite
from engine.toolbench.subsets import SUBSETS

TRAIN = "train"
_KINDS = (*SUBSETS, *(f"{group}_{TRAIN}" for group in ("G1", "G2", "G3")))
_MAX_TOOLS = 5
_MAX_APIS_OF_EACH = 3


#: A sample takes one tool from each of some of these lists.
Pool = list[list[Tool]]


@dataclass(frozen=True, slots=True)
class Sample:
    """`split` is the name of its query file. `number` is unique, and does not change as more samples are drawn.

    One from a suite has the `case` in whose state its queries start.
    """

    group: str
    split: str
    number: int
    apis: tuple[Api, ...]
    case: Case | None = None


@dataclass(frozen=True, slots=True)
class Division:
    seen: list[Tool]
    unseen_tools: list[Tool]
    unseen_categories: list[Tool]


def divide(tools: Sequence[Tool], share: float, seed: int) -> Division:
    """A name that stands in two categories is one tool, and is held out of both. The user's own tools never are."""
    own, tools = [tool for tool in tools if tool.own], [tool for tool in tools if not tool.own]

    def held(names: Iterable[str]) -> set[str]:
        ranked = sorted(set(names), key=lambda name: (derive_seed(seed, name), name))
        return set(ranked[: min(math.ceil(share * len(ranked)), len(ranked) - 1)])

    categories = held(tool.category for tool in tools)
    apart = [tool for tool in tools if tool.category in categories]
    gone = {tool.name for tool in apart}
    rest = [tool for tool in tools if tool.name not in gone]
    names = held(tool.name for tool in rest)
    return Division([t for t in rest if t.name not in names] + own, [t for t in rest if t.name in names], apart)


def draw_samples(
    division: Division, collections: Sequence[set[str]] | None, settings: GenerationSettings
) -> tuple[list[Sample], list[str]]:
    """The samples, those of the tests first; and warnings. Each tool or category comes once before any comes twice."""
    samples, warnings = [], []
    expected = not all(tool.own for tool in division.seen)
    for kind in _KINDS:
        group, _, part = kind.partition("_")
        if group not in settings.groups or not (count := _count(part, settings)):
            continue
        tools = {"tool": division.unseen_tools, "category": division.unseen_categories}.get(part, division.seen)
        pools = _pools(group, tools, collections)
        if not pools:
            warnings += [f"{kind} has no queries: its share of the tools is too small"] * expected
            continue
        dice = random.Random(derive_seed(settings.seed, kind))
        dice.shuffle(pools)
        for index in range(count):
            samples.append(_sample(kind, index, _draw(pools[index % len(pools)], settings.max_apis, dice)))
    return samples, warnings


def suite_samples(plan: Plan, settings: GenerationSettings) -> tuple[list[Sample], list[Binding]]:
    """Each sample has the tools and the state of one case. Those of the test come from the next seed's cases."""
    assert plan.suite
    samples, beside = [], named_bindings(plan)
    bindings: dict[int, Binding] = {}
    for part, seed in (("instruction", settings.task_seed + 1), (TRAIN, settings.task_seed)):
        if not (count := _count(part, settings)):
            continue
        there = len(load_suite(plan.suite).drawn(count, settings.task_split, seed)) or 1
        drawing = plan.settings.model_copy(update={"task_cases": there, "task_seed": seed})
        tasks = suite_tasks(replace(plan, settings=drawing), beside)
        dice = random.Random(derive_seed(settings.seed, part))
        for index, task in zip(range(count), cycle(tasks)):
            if change := next(_changed_by_json(task.case.setup), None):
                raise InputError(
                    f"--task: case {task.id}: a query file would not give its setup back as it is: {change}; "
                    "use only dicts with text keys, lists, text, numbers, booleans and None"
                )
            apis = [api for tool in own_tools(task.bindings) for api in tool.apis]
            chosen = tuple(dice.sample(apis, min(len(apis), settings.max_apis)))
            samples += [replace(_sample(f"G1_{part}", index, chosen), case=task.case)] if chosen else []
            bindings |= {id(binding): binding for binding in task.bindings}
    return samples, list(bindings.values())


def _changed_by_json(value: Any, place: str = "setup", depth: int = 0) -> Iterator[str]:
    """Each part of a setup that JSON would lose, or give back as another type. A subclass comes back as its base."""
    if type(value) not in ((dict, list, str, int, float, bool, type(None)) if depth else (dict,)):
        yield f"{place} is of type {type(value).__name__}"
    elif depth > MAX_NESTING:
        yield f"it is nested more than {MAX_NESTING} levels deep"
    elif isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(value, dict) and type(key) is not str:
                yield f"{place} has the key {key!r}"
            yield from _changed_by_json(each, f"{place}[{key!r}]", depth + 1)


def _count(part: str, settings: GenerationSettings) -> int:
    return settings.num_samples if part == TRAIN else math.ceil(settings.hold_out * settings.num_samples)


def _sample(kind: str, index: int, apis: tuple[Api, ...]) -> Sample:
    group, _, part = kind.partition("_")
    return Sample(group, TRAIN if part == TRAIN else kind, (_KINDS.index(kind) + 1) * 10**6 + index, apis)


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
