"""What a training tells its user: lines on stderr, TensorBoard events, and the result."""

import datetime
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.core.terminal import note

if TYPE_CHECKING:
    from engine.training.plan import LearnerPlan

#: A point of the log: `step`, `steps` and `epoch`, and whichever of `loss`, `eval_loss` and so on were measured.
LogPoint = dict[str, float]
_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_UPLOADS = 10, 30
_PLACE = ("step", "steps")


@dataclass(frozen=True, slots=True, kw_only=True)
class Trained:
    """`folder` is what `infer` takes as `model_path`. `counts` describes the data. `seconds` is the last sitting's.

    `left_out` counts by reason what a data set had that could not be trained on.
    """

    folder: str
    counts: dict[str, int]
    history: list[LogPoint]
    seconds: float
    left_out: dict[str, int] = field(default_factory=dict)

    @property
    def summary(self) -> dict[str, Any]:
        last = self.history[-1]
        ends = {name: last.get(name) for name in ("steps", "loss", "eval_loss")}
        return {"folder": self.folder, **ends, **self.counts, "left_out": self.left_out, "seconds": self.seconds}


def describe(counts: dict[str, int], kind: str, limit: int) -> str:
    dropped = f"; {counts['dropped_rows']:,} dropped for having over {limit} tokens" if counts["dropped_rows"] else ""
    return (
        f"{counts['rows']:,} {kind} to train on and {counts['validation_rows']:,} to validate on{dropped}. "
        f"{counts['supervised_tokens']:,} of {counts['tokens']:,} tokens are supervised, "
        f"and merging leaves at most {counts['merged_tokens']:,}"
    )


@contextmanager
def reporting(
    plan: "LearnerPlan",
    on_progress: Callable[[LogPoint], None] | None,
    line: Callable[[LogPoint], list[str]] | None = None,
) -> Iterator[Callable[[LogPoint | str], None]]:
    """Yields the function that takes the first worker's events. `line` gives what to show of a point."""
    from tensorboardX import SummaryWriter

    from engine.training.output import LOGS

    settings = plan.settings
    first: tuple[float, float] | None = None
    printed, uploaded = -float("inf"), time.monotonic()
    with ExitStack() as stack:
        board, folder = None, ""

        def emit(event: LogPoint | str) -> None:
            nonlocal board, folder, first, printed, uploaded
            if isinstance(event, str):
                note(event)
                return
            step, now = event["step"], time.monotonic()
            first = first or (step, now)
            if settings.report_to == "tensorboard":
                if board is None:
                    # Points that an earlier sitting logged after its last checkpoint are void.
                    folder = stack.enter_context(plan.output.writing(LOGS))
                    board = stack.enter_context(SummaryWriter(folder, purge_step=int(step), flush_secs=10))
                for name in event.keys() - _PLACE:
                    tag = f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}"
                    board.add_scalar(tag, event[name], int(step))
                board.flush()
                if not plan.output.local and now - uploaded >= _SECONDS_BETWEEN_UPLOADS:
                    for file in Path(folder).iterdir():
                        plan.output.write(f"{LOGS}/{file.name}", file.read_bytes())
                    uploaded = now
            validated = any(name.startswith("eval_") for name in event)
            if not settings.disable_tqdm and (now - printed >= _SECONDS_BETWEEN_LINES or validated):
                left = (now - first[1]) / (step - first[0]) * (event["steps"] - step) if step > first[0] else 0
                parts = (line or _line)(event) + [f"{datetime.timedelta(seconds=round(left))} left"] * bool(left)
                note(f"step {step}/{event['steps']}: {', '.join(parts)}")
                printed = now
            if on_progress:
                on_progress(event)

        yield emit


def _line(point: LogPoint) -> list[str]:
    shown = {"loss": "loss", "accuracy": "accuracy", "eval_loss": "validation loss"}
    parts = [f"{label} {point[name]:.4f}" for name, label in shown.items() if name in point]
    if "supervised_tokens_per_second" in point:
        parts.append(f"{point['supervised_tokens_per_second']:,.0f} supervised tokens a second")
    return parts
