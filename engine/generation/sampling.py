"""The APIs that queries are generated for: their catalog, its training and test parts, and the sets that are drawn.

The split comes first, so that no training query even offers a tool that a test holds out.
"""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from engine.core.errors import InputError
from engine.core.files import read_object, read_records
from engine.core.tools import derive_seed
from engine.generation.settings import GenerationSettings
from engine.toolbench.queries import ApiEntry, ToolDirectory, parse_queries, standardize
from engine.toolbench.schemas import address_of
from engine.toolbench.subsets import SUBSETS

_TEMPLATE = "template_response"
TRAIN = "train"
_KINDS = (*SUBSETS, *(f"{group}_{TRAIN}" for group in ("G1", "G2", "G3")))
_MAX_TOOLS = 5
_MAX_APIS_OF_EACH = 3


@dataclass(frozen=True, slots=True)
class Api:
    """`template` is the shape of its reply, which a simulated tool needs."""

    entry: ApiEntry
    template: Any = None

    def listed(self) -> dict[str, Any]:
        """As an entry of a query's `api_list`."""
        return self.entry.model_dump(exclude_none=True) | ({_TEMPLATE: self.template} if self.template else {})


@dataclass(frozen=True, slots=True)
class Tool:
    """Both names are standardised."""

    category: str
    name: str
    apis: tuple[Api, ...]


def read_catalog(tool_root_dir: str | None, api_files: Sequence[str]) -> tuple[list[Tool], list[str]]:
    """The tools in a fixed order, and warnings. A tool directory's docs win over a query file's, as in a run."""
    if not (tool_root_dir or api_files):
        raise InputError("give --tool_root_dir, or --api_files: query files with inline API docs")
    found: dict[tuple[str, str, str], Api] = {}
    mentioned = set()
    for api in _apis(tool_root_dir, api_files):
        entry = api.entry
        mentioned.add(address := address_of(entry.category_name, entry.tool_name, entry.api_name))
        if known := found.get(address):
            found[address] = Api(known.entry, known.template or api.template)
        elif entry.documented:
            found[address] = api
    if not found:
        raise InputError(f"{tool_root_dir or api_files[0]}: there is no documented API")
    tools: dict[tuple[str, str], list[Api]] = {}
    for address in sorted(found):
        tools.setdefault(address[:2], []).append(found[address])
    bare = sorted(mentioned - found.keys())
    warnings = [f"{len(bare)} APIs have no docs and are left out, such as {'/'.join(bare[0])}"] if bare else []
    return [Tool(*key, tuple(apis)) for key, apis in tools.items()], warnings


def _apis(tool_root_dir: str | None, api_files: Sequence[str]) -> Iterator[Api]:
    if tool_root_dir:
        yield from map(Api, ToolDirectory(tool_root_dir).entries())
    for path in api_files:
        records = list(read_records(path))
        for query, record in zip(parse_queries(iter(records), path), records, strict=True):
            for entry, raw in zip(query.api_list or (), record.get("api_list") or (), strict=True):
                yield Api(entry, raw.get(_TEMPLATE))


def read_collections(path: str, tools: Sequence[Tool]) -> tuple[list[set[str]], list[str]]:
    """Each collection's standardised tool names, and warnings."""
    collections = []
    for title, names in read_object(path).items():
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise InputError(f"{path}: the collection {title[:80]!r} must be a list of tool names")
        collections.append(set(map(standardize, names)))
    known = {tool.name for tool in tools}
    if not any(len(names & known) > 1 for names in collections):
        raise InputError(f"{path}: no collection names two of the tools")
    unknown = sorted(set().union(*collections) - known)
    return collections, [f"{path}: {len(unknown)} tools are unknown, such as {unknown[0]}"] if unknown else []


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
        dice = random.Random(derive_seed(settings.seed, kind))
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
