"""A reply in the pieces that are sent while it is being written. No piece is ever taken back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Literal

Kind = Literal["reasoning", "text", "call", "arguments"]


@dataclass(frozen=True, slots=True)
class Delta:
    """A `call` begins one, and its text is the function's name. `arguments` add to the latest call."""

    kind: Kind
    text: str


Listener = Callable[[Delta], None]


def merged(deltas: Iterable[Delta]) -> list[Delta]:
    """The same reply in the fewest pieces."""
    result: list[Delta] = []
    for kind, group in groupby(deltas, attrgetter("kind")):
        run = list(group)
        result += run if kind == "call" else [Delta(kind, "".join(delta.text for delta in run))]
    return result


def until_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.find(stop) for stop in stops if stop in text), default=None)]


class StopFilter:
    """Passes on the start of what `until_stop` will leave of a growing text."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._beginnings = {stop[:end] for stop in stops for end in range(1, len(stop))}
        self._longest = max(map(len, stops), default=0)
        self._held: str | None = ""

    def passed(self, piece: str) -> str:
        if self._held is None:
            return ""
        text = self._held + piece
        found = [text.find(stop) for stop in self._stops if stop in text]
        begun = [at for at in range(max(len(text) - self._longest, 0), len(text)) if text[at:] in self._beginnings]
        end = min([*found, *begun, len(text)])
        self._held = None if found else text[end:]
        return text[:end]
