"""What a run of `rl` tells its user: a line for each step, and the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from engine.training.reports import LogPoint

_SHOWN = {
    "reward": "reward {:.3f}",
    "eval_reward": "held out {:.3f}",
    "trees_trained": "{} trees trained on",
    "entropy": "entropy {:.3f}",
    "kl": "KL {:.4f}",
    "generated_tokens": "{:,} tokens",
    "rollout_seconds": "rollouts {:.1f} s",
    "train_seconds": "update {:.1f} s",
    "publish_seconds": "weights {:.1f} s",
    "eval_seconds": "validation {:.1f} s",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Reinforced:
    """`folder` holds the best model, which `infer` takes as `model_path`. `seconds` is the last sitting's."""

    folder: str
    history: list[LogPoint]
    seconds: float

    @property
    def summary(self) -> dict[str, Any]:
        first, best, last = self.history[0], best_point(self.history), self.history[-1]
        return {
            "folder": self.folder,
            "steps": last["step"],
            "updates": sum("loss" in point for point in self.history),
            "best_step": best["step"],
            "first_eval_reward": first.get("eval_reward"),
            "eval_reward": best.get("eval_reward"),
            "total_tokens": last["total_tokens"],
            "seconds": self.seconds,
        }


def best_point(history: Sequence[LogPoint]) -> LogPoint:
    """The step, 0 included, with the highest held-out reward; of equals the latest. Without validation it is the last.

    Here alone a task that was left out counts as failed, so that the few which an outage leaves cannot win.
    """
    return max(history, key=lambda point: (point.get("eval_floor", -float("inf")), point["step"]))


def line(point: LogPoint) -> list[str]:
    parts = [form.format(point[name]) for name, form in _SHOWN.items() if name in point] or ["ready"]
    left_out = point.get("left_out", 0) + point.get("eval_left_out", 0)
    return parts + [f"{left_out} attempts left out"] * bool(left_out)
