"""One query, with everything that it refers to resolved."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from engine.core.tools import ToolSpec


@dataclass(frozen=True, slots=True)
class Binding:
    """An offered tool and where its calls go: the `source` that runs it, and its `address` there.

    `renamed` pairs each parameter that was renamed to be unique with the name that the tool knows.
    """

    spec: ToolSpec
    source: str
    address: tuple[str, ...]
    renamed: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, slots=True)
class Task:
    """`overview` is the list of tools for the system text.

    The answer must state `expected`, if that is known, and with `exact` be nothing else. `case` is the suite's case,
    for a task that comes from one. A run's identity rests on a task's repr.
    """

    id: str
    query: str
    bindings: tuple[Binding, ...]
    overview: str = ""
    expected: str | None = None
    case: Any = None
    exact: bool = field(default=False, repr=False)


def derive_seed(*parts: object) -> int:
    """A 31-bit seed that depends on `parts` alone: the same in every process, and accepted by every server."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4]) >> 1
