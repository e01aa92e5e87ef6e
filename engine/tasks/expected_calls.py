"""Score a path by the calls that its query expects: each must have succeeded, and nothing else may have changed."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from engine.core.literals import Json, dump
from engine.core.model import Call
from engine.core.task import ExpectedCall
from engine.core.tools import FINISH, Code, Effect, Observation, clipped
from engine.core.trajectory import Score, Trajectory

_MAX_SHOWN = 400


def successful_calls(trajectory: Trajectory) -> list[tuple[Call, bool]]:
    """Those on the path to the answer, each with whether it may have changed something."""
    return [(call, got.effect != Effect.READ) for call, got in _on_path(trajectory) if got.code == Code.OK]


def _on_path(trajectory: Trajectory) -> list[tuple[Call, Observation]]:
    nodes = trajectory.answer.path() if trajectory.answer else ()
    return [(call, got) for node in nodes for call, got in node.calls if call.name != FINISH]


def check_calls(expected: Sequence[ExpectedCall], trajectory: Trajectory) -> None:
    """Add this check to the trajectory's others."""
    score, fault = trajectory.score or Score(), _fault(expected, trajectory)
    trajectory.expected["calls"] = list(map(asdict, expected))
    trajectory.solved = bool(trajectory.answer) and not fault and trajectory.solved is not False
    reason = score.reason or (fault if trajectory.answer else None)
    trajectory.score = replace(score, solved=trajectory.solved, steps=not fault, reason=reason)


def _fault(expected: Sequence[ExpectedCall], trajectory: Trajectory) -> str | None:
    """An entry with arguments stands for one call. One without stands for any number, of which it needs one."""
    from scipy.optimize import linear_sum_assignment

    made = successful_calls(trajectory)
    defaults = {tool.name: tool.defaults() for tool in trajectory.tools}
    calls = [(call.name, defaults.get(call.name, {}) | call.values_or_empty()) for call, _ in made]
    fits = np.array([[_fits(wanted, *call) for call in calls] for wanted in expected]).reshape(len(expected), len(made))
    # One call may fit several entries.
    rows, columns = linear_sum_assignment(fits, maximize=True)
    paired = {row: column for row, column in zip(rows, columns, strict=True) if fits[row, column]}
    if wanted := next((each for row, each in enumerate(expected) if row not in paired), None):
        shown = f" with {clipped(dump(wanted.arguments), _MAX_SHOWN)}" if wanted.arguments else ""
        return f"No call of {wanted.name}{shown} succeeded."
    free = {each.name for each in expected if each.arguments is None}
    others = [call.name for at, (call, changes) in enumerate(made) if changes and at not in paired.values()]
    others += [call.name for call, got in _on_path(trajectory) if got.code.doubtful and got.effect != Effect.READ]
    return next((f"It also called {name}, which makes a change." for name in others if name not in free), None)


def _fits(wanted: ExpectedCall, name: str, given: Json) -> bool:
    values = (wanted.arguments or {}).items()
    return name == wanted.name and all(_plain(given.get(key)) == _plain(value) for key, value in values)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.strip().casefold() if isinstance(value, str) else value
