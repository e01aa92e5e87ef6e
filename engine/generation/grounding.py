"""The scorer of `--check`. A model that fills a vague query's gaps by guessing has not solved it."""

import re
from collections.abc import Iterator
from typing import Any

from engine.core.tools import FINISH, Code
from engine.core.trajectory import Trajectory
from engine.tasks.suite import Case

# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"\d+|[^\W\d_\u3040-\u9fff]+|[^\W_]")
#: Of JSON, whose `\n` would else join the word after it.
_ESCAPE = re.compile(r"\\[\\bfnrt]")


class Grounded:
    def score(self, case: Case, trajectory: Trajectory, state: Any) -> tuple[float, str]:
        if not trajectory.solved:
            return 0, (trajectory.score and trajectory.score.reason) or "The search found no answer."
        guess = next(_guesses(trajectory), None)
        return (0, guess) if guess else (1, "")


def _guesses(trajectory: Trajectory) -> Iterator[str]:
    """A value is a guess if no word or number of it is in the query, in an earlier result, or in its default."""
    assert trajectory.answer
    known = set(_words(trajectory.query))
    defaults = {tool.name: tool.defaults() for tool in trajectory.tools}
    for node in trajectory.answer.path():
        made = [(call, result) for call, result in node.calls if call.name != FINISH and result.code == Code.OK]
        for call, _ in made:
            for name, value in call.values_or_empty().items():
                words = set(_words(value))
                if words and value != defaults.get(call.name, {}).get(name) and known.isdisjoint(words):
                    yield f"The {name} of {call.name} is a guess."
        known.update(word for _, result in made for word in _words(_ESCAPE.sub(" ", result.text)))


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _words(each)
    elif value is not None and not isinstance(value, bool):
        yield from (word.lstrip("0") or "0" for word in _WORD.findall(str(value).casefold()))
