"""Score a path by the calls that its query expects: each must have succeeded, and nothing else may have changed."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from engine.core.literals import dump
from engine.core.model import Call
from engine.core.task import ExpectedCall
from engine.core.tools import FINISH, Code, Effect, clipped
from engine.core.trajectory import Score, Trajectory

_MAX_SHOWN = 400


def successful_calls(trajectory: Trajectory) -> list[tuple[Call, bool]]:
    """Those on the path to the answer, each with whether it may have changed something."""
    made = (pair for node in (trajectory.answer.path() if trajectory.answer else ()) for pair in node.calls)
    return [(call, got.effect != Effect.READ) for call, got in made if call.name != FINISH and got.code == Code.OK]


def check_calls(expected: Sequence[ExpectedCall], trajectory: Trajectory) -> None:
    """Add this check to the trajectory's others."""
    score, fault = trajectory.score or Score(), _fault(expected, successful_calls(trajectory))
    trajectory.expected["calls"] = list(map(asdict, expected))
    trajectory.solved = bool(trajectory.answer) and not fault and trajectory.solved is not False
    reason = score.reason or (fault if trajectory.answer else None)
    trajectory.score = replace(score, solved=trajectory.solved, steps=not fault, reason=reason)


def _fault(expected: Sequence[ExpectedCall], left: list[tuple[Call, bool]]) -> str | None:
    """An entry with arguments stands for one call, and the strictest chooses first. One without stands for any."""
    for wanted in sorted(expected, key=lambda each: -1 if each.arguments is None else len(each.arguments))[::-1]:
        if not (places := [place for place, (call, _) in enumerate(left) if _fits(wanted, call)]):
            shown = f" with {clipped(dump(wanted.arguments), _MAX_SHOWN)}" if wanted.arguments else ""
            return f"No call of {wanted.name}{shown} succeeded."
        for place in places[::-1] if wanted.arguments is None else places[:1]:
            del left[place]
    return next((f"It also called {call.name}, which makes a change." for call, changes in left if changes), None)


def _fits(wanted: ExpectedCall, call: Call) -> bool:
    given = call.values_or_empty()
    values = (wanted.arguments or {}).items()
    return call.name == wanted.name and all(_plain(given.get(name)) == _plain(value) for name, value in values)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.strip().casefold() if isinstance(value, str) else value
