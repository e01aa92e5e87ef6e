"""Suites in which a tiny random model earns rewards: light the red lamp under the grammar, or write a capital."""

from dataclasses import replace
from itertools import count
from typing import Literal

from engine import Case, Suite, Tool, action


class Lamps(Tool):
    def __init__(self):
        super().__init__()
        self._lit = []

    @action(irreversible=False)
    def light(self, colour: Literal["red", "blue", "green"]) -> str:
        """Light a lamp."""
        self._lit.append(colour)
        return f"{len(self._lit)} lit"

    def read_state(self):
        return self._lit


class RedFirst:
    def score(self, case, trajectory, state):
        lit = [call.values_or_empty().get("colour") for node in trajectory.main_path() for call, _ in node.calls]
        # The length of the first reply makes the rewards of every tree differ, whatever is sampled.
        return (lit[:1] == ["red"]) + len(trajectory.nodes[1].reply.content or "") / 1000


class Capital:
    def score(self, case, trajectory, state):
        return float((trajectory.final_answer or "").strip()[:1].isupper())


SUITE = Suite(
    draw=lambda dice, split: (Case(f"Light lamp {number} of {split}.") for number in count()),
    environment=lambda case: Lamps(),
    scorer=RedFirst(),
    system="Light it.",
    defaults={"protocol": "finish", "text_is_answer": False, "max_turn_steps": 2, "max_new_tokens": 56},
)
CAPITALS = replace(SUITE, scorer=Capital(), defaults={"max_new_tokens": 1, "max_turn_steps": 1})
SETTINGS = {
    "task": f"{__file__}:SUITE",
    "task_cases": 24,
    "format": "hermes",
    "device": "cpu",
    "tasks_per_step": 2,
    "rollouts": 6,
    "eval_cases": 0,
    "temperature": 0.7,
    "learning_rate": 3e-3,
    "cache_gb": 0.1,
    "disable_tqdm": True,
}
