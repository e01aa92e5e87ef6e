"""What a remote source offers: its tools, under names that every endpoint accepts, and a way to call them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from engine.core.task import Binding
from engine.core.tools import FINISH
from engine.tools.toolbox import Source

MAX_NAME = 64
MAX_DESCRIPTION = 1024
#: Of one spec or server.
MAX_TOOLS = 20_000


@dataclass(frozen=True, slots=True)
class Listing:
    """Plain data, made on the driver. A worker calls `build(max_bytes=…)`, the size limit of one reply.

    `places` tells where each server is, without its keys.
    """

    bindings: tuple[Binding, ...]
    build: Callable[..., Source] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    places: dict[str, str] = field(default_factory=dict, repr=False)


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
