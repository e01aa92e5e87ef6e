"""Mark a trajectory: by what its case expects, and then by a scorer. A stored one can be marked again."""

import json
import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, cast

import pydantic_core

from engine.core.errors import ToolgroveError, redact
from engine.core.tools import FINISH
from engine.core.trajectory import Score, Trajectory
from engine.tasks.scoring import score
from engine.tasks.suite import Case, Scorer, Step
from engine.tools.function import invoke


def check(case: Case, trajectory: Trajectory, state: Any, secrets: Collection[str] = ()) -> None:
    """Compare the path to the answer with what the case expects, and keep both that and the state in the trajectory."""
    steps = None if case.steps is None else [{"name": step.name, "arguments": step.arguments} for step in case.steps]
    expected = {"answer": case.answer, "exact": case.exact or None, "state": case.state, "steps": steps}
    expected |= {"ordered": None if case.ordered else False, "setup": case.setup or None}
    trajectory.expected = {name: _data(value, secrets) for name, value in expected.items() if value is not None}
    trajectory.state = _data(state, secrets)
    path = trajectory.answer.path() if trajectory.answer else ()
    calls = [call.name for node in path for call, _ in node.calls if call.name != FINISH]
    checks = score(case, answer=trajectory.final_answer, calls=calls, state=state)
    trajectory.solved = checks.solved
    trajectory.score = replace(checks, reason=checks.reason and redact(checks.reason, secrets))


def _data(value: Any, secrets: Collection[str]) -> Any:
    def without_secrets(item: Any) -> Any:
        if isinstance(item, dict):
            return {redact(key, secrets): without_secrets(each) for key, each in item.items()}
        if isinstance(item, list):
            return list(map(without_secrets, item))
        return redact(item, secrets) if isinstance(item, str) else item

    try:
        return without_secrets(json.loads(pydantic_core.to_json(value, fallback=repr, bytes_mode="base64")))
    except ValueError:
        return without_secrets(repr(value))


def stored_case(trajectory: Trajectory) -> Case:
    """The case as every scorer gets it, during a run or later: with its question and what it expects, as JSON data."""
    known = ("answer", "exact", "state", "ordered", "setup")
    fields = {name: value for name, value in trajectory.expected.items() if name in known}
    if "steps" in trajectory.expected:
        fields["steps"] = [Step(**step) for step in trajectory.expected["steps"]]
    return Case(trajectory.query, id=trajectory.query_id, **fields)


async def apply_scorer(scorer: Scorer, trajectory: Trajectory) -> None:
    """The scorer overrules the checks. Raises what it raises."""
    given = await invoke(partial(scorer.score, stored_case(trajectory), trajectory, trajectory.state), {})
    value, reason = given if isinstance(given, tuple) else (given, None)
    if not math.isfinite(value):
        raise ToolgroveError(f"the scorer gave {value}, which is no score")
    trajectory.solved = bool(value >= 1)
    marks = {"solved": trajectory.solved, "value": float(value), "reason": str(reason) if reason else None}
    trajectory.score = replace(trajectory.score or Score(), **cast(Any, marks))
