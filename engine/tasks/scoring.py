"""Checks of an attempt: its answer, the state that it left, and its calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from engine.tasks.stating import states
from engine.tasks.suite import Case


@dataclass(frozen=True, slots=True, kw_only=True)
class Score:
    """Each check is None where the case expects nothing of it.

    `solved` needs the answer and the state to be right. Only a case that expects neither is solved by its
    steps, since a longer way to the right end is still a solution. `step_ratio` is calls made over calls expected.
    """

    solved: bool | None = None
    answer: bool | None = None
    state: bool | None = None
    steps: bool | None = None
    step_ratio: float | None = None


def score(case: Case, *, answer: str | None, calls: Sequence[str] = (), state: Any = None) -> Score:
    """`calls` are the tools' names on the answer's path, without Finish. No `answer` is never a solution."""
    right_answer = is_right(answer, case.answer, case.question, exact=case.exact)
    right_state = None if case.state is None else bool(state == case.state)
    right_steps = ratio = None
    if case.steps is not None:
        expected = [step.name for step in case.steps]
        right_steps = list(calls) == expected if case.ordered else sorted(calls) == sorted(expected)
        ratio = len(calls) / len(expected) if expected and answer is not None else None
    deciding = (right_steps,) if case.answer is None and case.state is None else (right_answer, right_state)
    checks = [check for check in deciding if check is not None]
    solved = answer is not None and all(checks) if checks else None
    return Score(solved=solved, answer=right_answer, state=right_state, steps=right_steps, step_ratio=ratio)


def read_state(environment: object) -> Any:
    """What the environment's `read_state()` gives, or None if it has no such method."""
    read = getattr(environment, "read_state", None)
    return read() if read else None


def is_right(answer: str | None, expected: str | None, question: str, *, exact: bool) -> bool | None:
    """None if nothing is expected. An answer in prose is right if it states the value, unless it must be `exact`."""
    if expected is None:
        return None
    return matches(answer, expected) or (not exact and states(answer or "", expected, question))


def matches(answer: str | None, expected: str) -> bool:
    """The whole answer must be the expected one, apart from case, outer spaces and a final full stop.

    Numbers are compared by value, so `12.0` matches `12`.
    """
    if answer is None:
        return False
    given, wanted = (text.strip().removesuffix(".").casefold() for text in (answer, expected))
    try:
        return given == wanted or Decimal(given) == Decimal(wanted)
    except InvalidOperation:
        return False
