"""Fine-tuning, as one function. `toolgrove train` and `jobs/train.py` call it too."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from engine.training.reports import Point, Trained, describe, reporting
from engine.training.settings import load_settings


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
    from engine.training.trainer import Alone, Trainer

    plan = make_plan(loaded)
    overwrite = loaded.overwrite_output_dir
    if not overwrite and (result := plan.output.finished(plan.identity)):
        return Trained(folder=plan.output.name, **result)
    with ExitStack() as stack:
        trainer: Trainer
        if loaded.local:
            trainer = Alone(plan)
        else:
            from engine.distributed.train_group import on_ray

            trainer = stack.enter_context(on_ray(plan))
        counts = trainer.corpus.counts()
        plan.output.open(plan.identity | {"num_workers": trainer.workers}, overwrite=overwrite)
        emit = stack.enter_context(reporting(plan, on_progress))
        emit(describe(counts, plan.kind, plan.tokenising.limit))
        history = trainer.fit(emit)
    result = {"counts": counts, "history": history, "seconds": round(time.monotonic() - started, 1)}
    plan.output.update(result=result)
    return Trained(folder=plan.output.name, **result)
