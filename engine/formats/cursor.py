"""A place in a reply, for the readers of calls. Space before a marker is free, and nothing is read twice."""

import re
from functools import cache
from typing import Any

from engine.core.literals import literal_end, read_literal

_PIECE = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|[^\s<\[]+|[<\[]")
_SPACE = re.compile(r"\s*")


def first_marker(literal: str) -> str:
    return _PIECE.findall(literal)[0]


@cache
def _pattern(literal: str) -> re.Pattern[str]:
    pieces = "".join(r"\s*+" + re.escape(piece) for piece in _PIECE.findall(literal))
    return re.compile(pieces + r"(?:\r?\n)?" * literal.endswith("\n"))


class Cursor:
    """Every method that needs something to come next raises ValueError if it does not."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text = text
        self.position = position

    @property
    def at_end(self) -> bool:
        return self._after_space() == len(self.text)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Pass over the pattern, if it comes next."""
        if found := pattern.match(self.text, self._after_space()):
            self.position = found.end()
        return found

    def take(self, literal: str) -> bool:
        """Pass over a format's own text, if it comes next."""
        if found := _pattern(literal).match(self.text, self.position):
            self.position = found.end()
        return bool(found)

    def expect(self, literal: str) -> None:
        if not self.take(literal):
            raise ValueError(f"expected {' '.join(literal.split())}")

    def until(self, close: str) -> str:
        """The text up to `close`, which is passed over too."""
        start, end = self.position, self.text.find(close, self.position)
        if end < 0:
            raise ValueError(f"{close} is missing")
        self.position = end + len(close)
        return self.text[start:end]

    def json(self) -> Any:
        """An object or an array."""
        start = self._after_space()
        self.position = literal_end(self.text, start)
        return read_literal(self.text[start : self.position])

    def _after_space(self) -> int:
        space = _SPACE.match(self.text, self.position)
        return space.end() if space else self.position
