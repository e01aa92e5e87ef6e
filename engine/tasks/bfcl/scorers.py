"""The leaderboard's verdict on a trajectory. It rests on the calls that the model wrote, as the leaderboard's does."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from engine.core.literals import Json
from engine.core.tools import FINISH, clipped
from engine.core.trajectory import Node, Trajectory
from engine.tasks.bfcl.matching import mismatch
from engine.tasks.bfcl.world import World
from engine.tasks.suite import Case

Calls = list[tuple[str, Json]]
_MAX_SHOWN = 200


def calls_in(nodes: Iterable[Node]) -> Calls:
    """A reply with arguments that cannot be read counts as making no call."""
    calls: Calls = []
    for node in nodes:
        with suppress(ValueError):
            calls += [(call.name, call.values()) for call, _ in node.calls if call.name != FINISH]
    return calls


def judged_calls(trajectory: Trajectory) -> Calls:
    """Of a single-turn case. If the search took no reply as its answer, the first one stands."""
    return calls_in([trajectory.answer] if trajectory.answer else trajectory.root.children[:1])


def single_turn_fault(setup: Json, calls: Calls) -> str | None:
    if "irrelevance" in setup["category"]:
        return f"It called {calls[0][0]}, and no function fits the request." if calls else None
    if "relevance" in setup["category"]:
        return None if calls else "It made no call."
    return mismatch(calls, setup["ground_truth"], setup["function"], setup["language"])


def multi_turn_fault(sources: Mapping[str, str], setup: Json, turns: Sequence[Calls]) -> str | None:
    """The model's calls and the reference's run on worlds of their own. A turn with no reference is not checked."""
    if len(turns) < len(setup["ground_truth"]):
        return f"Turn {len(turns)} of {len(setup['ground_truth'])} did not come to an end."
    ours, theirs, results = World(sources, setup), World(sources, setup), Counter[str]()
    for number, (calls, reference) in enumerate(zip(turns, setup["ground_truth"], strict=True), 1):
        results.update(ours.call(*call) for call in calls)
        wanted = [theirs.call(*theirs.reference_call(text)) for text in reference]
        if not reference:
            continue
        if not calls:
            return f"Turn {number}: it made no call, and the reference makes {_listed(reference)}"
        state, right = ours.read_state(), theirs.read_state()
        if wrong := [
            f"{kind}.{name}" for kind in right for name in right[kind] if state[kind].get(name) != right[kind][name]
        ]:
            return f"Turn {number}: {', '.join(wrong)} is not as after {_listed(reference)}"
        if lacking := Counter(wanted) - results:
            return (
                f"Turn {number}: no call gave the result of {_listed([reference[wanted.index(next(iter(lacking)))]])}"
            )
    return None


def _listed(calls: Sequence[str]) -> str:
    return clipped("; ".join(calls), _MAX_SHOWN) + "."


@dataclass(frozen=True, slots=True)
class Leaderboard:
    """`sources` are the modules of the multi-turn classes, and None for a single-turn category."""

    sources: Mapping[str, str] | None = None

    def score(self, case: Case, trajectory: Trajectory, state: Any) -> float | tuple[float, str]:
        if self.sources is None:
            fault = single_turn_fault(case.setup, judged_calls(trajectory))
        else:
            fault = multi_turn_fault(self.sources, case.setup, list(map(calls_in, trajectory.turns())))
        return (0, fault) if fault else 1
