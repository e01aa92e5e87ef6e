"""How likely each token of a reply was, and which others the model would have chosen. Only a service asks for these."""

from dataclasses import dataclass

from engine.core.model import Tokens


@dataclass(frozen=True, slots=True)
class Score:
    """A token may hold part of a character, so it is `spelt` in bytes."""

    spelt: bytes
    logprob: float
    alternatives: tuple["Score", ...] = ()

    @property
    def text(self) -> str:
        return self.spelt.decode(errors="backslashreplace")


@dataclass(frozen=True, slots=True)
class ScoredTokens(Tokens):
    """`scores` has the tokens that the model chose, less the end token."""

    scores: tuple[Score, ...] = ()


def scores_of(tokens: Tokens | None) -> tuple[Score, ...]:
    return tokens.scores if isinstance(tokens, ScoredTokens) else ()


def without_end(scores: tuple[Score, ...], end: str) -> tuple[Score, ...]:
    """Leave out the tokens that lie wholly within the `end` of their text."""
    count, size = len(scores), len(end.encode())
    while count and (size := size - len(scores[count - 1].spelt)) >= 0:
        count -= 1
    return scores[:count]
