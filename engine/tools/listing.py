"""What a source offers: its tools, under names that every endpoint accepts, and a way to call them."""

import asyncio
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, Protocol

from engine.core.plugins import Reference, code_digest, require_plugin
from engine.core.tools import FINISH, Binding, Effect, Observation, ToolSpec
from engine.tools.function import observed
from engine.tools.toolbox import Source

MAX_NAME = 64
MAX_DESCRIPTION = 1024
#: Of one spec or server.
MAX_TOOLS = 20_000


@dataclass(frozen=True, slots=True)
class Listing:
    """Plain data, made on the driver. A worker calls `build(max_bytes=…)`, the size limit of one reply.

    `places` tells where each server is, without its keys. `uncallable` says, by address, why a tool can only be listed.
    """

    bindings: tuple[Binding, ...]
    build: Callable[..., Source] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    places: dict[str, str] = field(default_factory=dict, repr=False)
    uncallable: dict[tuple[str, ...], str] = field(default_factory=dict, repr=False)


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {FINISH, *taken}
        self._numbers: dict[str, count[int]] = {}

    def claim(self, title: str, owner: str = "") -> str:
        """The title as an identifier. If that is taken, its owner's name goes before it, and then a number after."""
        name = _identifier(title)
        if name in self._taken and owner:
            name = _identifier(f"{owner}_{title}")
        stem, numbers = name, self._numbers.setdefault(name, count(2))
        while name in self._taken:
            suffix = f"_{next(numbers)}"
            name = stem[: MAX_NAME - len(suffix)] + suffix
        self._taken.add(name)
        return name


def _identifier(title: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", title).strip("_")[:MAX_NAME] or "tool"


class ToolSource(Protocol):
    """A source of the user's. It is made once to list its tools, and once in each process that calls them."""

    def tools(self) -> Iterable[ToolSpec]: ...

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        """Give the result as JSON data. It may be async, and the model is told of an exception."""
        ...


class OwnSources:
    """The address of a tool is its source's name and its own."""

    def __init__(self, references: Mapping[str, Reference], *, max_bytes: int = 0) -> None:
        self.made: dict[str, ToolSource] = {name: reference.make("call") for name, reference in references.items()}

    async def call(
        self, address: tuple[str, ...], arguments: dict[str, Any], timeout: float, *, reads: bool
    ) -> Observation:
        async with asyncio.timeout(timeout):
            return await observed(self.made[address[0]].call, {"name": address[1], "arguments": arguments})


def list_own_sources(names: Sequence[str], taken: Iterable[str]) -> Listing:
    references, claim = {os.path.basename(name): require_plugin("sources", name) for name in names}, Names(taken).claim
    bindings = tuple(
        Binding(replace(spec, name=claim(spec.name), effect=Effect(spec.effect)), "own", (owner, spec.name))
        for owner, source in OwnSources(references).made.items()
        for spec in source.tools()
    )
    return Listing(bindings, partial(OwnSources, references), (), {"code": code_digest(references.values())})
