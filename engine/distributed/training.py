"""Fine-tuning, as one function. `toolgrove train` and `jobs/train.py` call it too."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from engine.training.reports import Point, Trained, describe, reporting
from engine.training.settings import load_settings

if TYPE_CHECKING:
    from engine.training.plan import Plan


def train(
    *,
    config: str | os.PathLike[str] | None = None,
    on_progress: Callable[[Point], None] | None = None,
    **settings: Any,
) -> Trained:
    """Fine-tune `model_name_or_path` on `data_path`, and export the model to `output_dir`.

    The keywords are the flags of `toolgrove train`, and they override `config`, a YAML file. `on_progress` gets
    each point of the log. The same call resumes a stopped training, and returns a finished one's result.
    Bad input raises `InputError`, and a loss that is not finite `ToolgroveError`. A running Ray is used as it is.
    """
    started = time.monotonic()
    loaded = load_settings(settings, config)
    from engine.training.plan import make_plan

    plan = make_plan(loaded)
    overwrite = loaded.overwrite_output_dir
    if not overwrite and (result := plan.output.finished(plan.identity)):
        return Trained(folder=plan.output.name, **result)
    with plan.output.claimed() as check_claim:
        result = _fit(plan, on_progress, check_claim)
        result["seconds"] = round(time.monotonic() - started, 1)
        plan.output.update(result=result)
    return Trained(folder=plan.output.name, **result)


def _fit(plan: "Plan", on_progress: Callable[[Point], None] | None, check_claim: Callable[[], None]) -> dict[str, Any]:
    from engine.training.trainer import Alone, Trainer

    def watched(point: Point) -> None:
        check_claim()
        if on_progress:
            on_progress(point)

    with ExitStack() as stack:
        trainer: Trainer
        if plan.settings.local:
            trainer = Alone(plan)
        else:
            from engine.distributed.train_group import on_ray

            trainer = stack.enter_context(on_ray(plan))
        counts = trainer.corpus.counts()
        plan.output.open(plan.identity | {"num_workers": trainer.workers}, overwrite=plan.settings.overwrite_output_dir)
        emit = stack.enter_context(reporting(plan, watched))
        emit(describe(counts, plan.kind, plan.tokenising.limit))
        return {"counts": counts, "history": trainer.fit(emit)}
