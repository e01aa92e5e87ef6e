"""Read text that has not all arrived. Each way to read is a generator, which yields when it needs another character.

What is read therefore does not depend on how the text was split.
"""

import json
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from engine.formats.arguments import Cursor

T = TypeVar("T")
Reading = Generator[None, str, T]
Say = Callable[[str], None]
#: No marker is this long, with the space around it.
_MAX_AHEAD = 256


@cache
def _beginnings(texts: tuple[str, ...]) -> frozenset[str]:
    return frozenset(text[:end] for text in texts for end in range(len(text)))


class Incoming:
    """Every method that needs something to come next raises ValueError if it does not."""

    def __init__(self) -> None:
        self._ahead = ""

    def _more(self) -> Reading[None]:
        if len(self._ahead) > _MAX_AHEAD:
            raise ValueError("there is too much space")
        self._ahead += yield

    def pop(self, count: int = 1) -> Reading[str]:
        while len(self._ahead) < count:
            yield from self._more()
        text, self._ahead = self._ahead[:count], self._ahead[count:]
        return text

    def sees(self, *texts: str) -> Reading[bool]:
        """Whether one of these comes next."""
        while not self._ahead.startswith(texts) and self._ahead in _beginnings(texts):
            yield from self._more()
        return self._ahead.startswith(texts)

    def skip(self, text: str) -> Reading[bool]:
        """Pass over this very text, if it comes next."""
        if found := (yield from self.sees(text)):
            self._ahead = self._ahead.removeprefix(text)
        return found

    def run(self, fits: Callable[[str], bool]) -> Reading[str]:
        """Pass over the characters that fit."""
        taken = []
        while fits(character := (yield from self.pop())):
            taken.append(character)
        self._ahead = character + self._ahead
        return "".join(taken)

    def space(self) -> Reading[str]:
        return self.run(str.isspace)

    def take(self, literal: str) -> Reading[bool]:
        """As `Cursor.take`, but a line break after the literal stays."""
        wanted = "".join(literal.split())
        while (seen := "".join(self._ahead.split())) != wanted and wanted.startswith(seen):
            yield from self._more()
        found = (cursor := Cursor(self._ahead)).take(literal.rstrip())
        self._ahead = self._ahead[cursor.position :]
        return found

    def expect(self, *literals: str) -> Reading[None]:
        for literal in literals:
            if not (yield from self.take(literal)):
                raise ValueError(f"expected {literal}")

    def until(self, ends: tuple[str, ...], say: Say) -> Reading[None]:
        """Say the text up to the first of the `ends`, which then comes next."""
        while not (yield from self.sees(*ends)):
            say(self._ahead[0])
            self._ahead = self._ahead[1:]

    def string(self, say: Say) -> Reading[None]:
        """Say the characters of a JSON string whose first quote has been passed."""
        while (character := (yield from self.pop())) != '"':
            if character == "\\":
                character += yield from self.pop()
                character += (yield from self.pop(4)) if character == "\\u" else ""
                # The first half of a surrogate pair.
                character += (yield from self.pop(6)) if "\\ud800" <= character.lower() < "\\udc00" else ""
                character = json.loads(f'"{character}"')
            say(character)

    def quoted(self) -> Reading[str]:
        characters: list[str] = []
        yield from self.expect('"')
        yield from self.string(characters.append)
        return "".join(characters)

    def literal(self, mark: str = "") -> Reading[str]:
        """The text of one value, up to the comma or bracket after it. A string may lie between two `mark`s."""
        taken: list[str] = []
        depth, quote = 0, ""
        while depth or quote or not (yield from self.sees(*",)]}")):
            if mark and not quote and (yield from self.skip(mark)):
                taken.append(mark)
                yield from self.until((mark,), taken.append)
                taken.append((yield from self.pop(len(mark))))
                continue
            taken.append(character := (yield from self.pop()))
            if quote and character == "\\":
                taken.append((yield from self.pop()))
            elif quote or character in "\"'":
                quote = "" if character == quote else quote or character
            else:
                depth += (character in "[{") - (character in "]}")
        return "".join(taken)
