"""Reinforcement learning from start to end, in this process or on whatever group of workers the caller starts."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from engine.core.model import WEIGHTS
from engine.core.task import Task
from engine.execution import Host, Services
from engine.inference.job import Queries
from engine.inference.sources import start_recording
from engine.models.local.loading import choose_device
from engine.reinforcement.loop import rl_worker
from engine.reinforcement.output import START
from engine.reinforcement.plan import SHARED_GPU, RlPlan, make_plan
from engine.reinforcement.reports import Reinforced, best_point, line
from engine.reinforcement.settings import RlSettings
from engine.training.job import only_worker
from engine.training.loop import Emit
from engine.training.reports import LogPoint, reporting


class RlTrainer:
    """This process as the model, the searches and the only worker."""

    workers: int = 1

    def __init__(self, plan: RlPlan) -> None:
        self._plan = plan

    def fit(self, emit: Emit) -> list[LogPoint]:
        plan, work = self._plan, self._plan.work(gpu_share=SHARED_GPU)
        with only_worker(choose_device(plan.settings.device)):
            in_flight, staleness = work.settings.num_thread or 1, plan.settings.max_staleness or 0
            return rl_worker(plan, Host(work, Services()), in_flight, staleness, emit)


def run_rl(
    settings: RlSettings,
    start: Callable[[RlPlan], AbstractContextManager[RlTrainer]],
    queries: Queries | None = None,
    on_progress: Callable[[LogPoint], None] | None = None,
    free: Callable[[Task], bool] | None = None,
) -> Reinforced:
    """`start` gives the workers, unless the settings ask for this process alone."""
    started, plan = time.monotonic(), make_plan(settings, queries, free)
    output, overwrite = plan.output, settings.overwrite_output_dir
    result = None if overwrite else output.finished(plan.identity, settings.unchanged)
    if result and result["history"][-1]["step"] >= settings.max_steps:
        return Reinforced(folder=output.name, **result)
    latest: list[LogPoint] = []

    def watched(point: LogPoint) -> None:
        """Workers that resume tell their last point again, as they cannot know whether it arrived."""
        check_claim()
        if on_progress and latest != [point]:
            on_progress(point)
        latest[:] = [point]

    with output.claimed() as check_claim:
        with nullcontext(RlTrainer(plan)) if settings.local else start(plan) as trainer:
            identity = plan.identity | {"num_workers": trainer.workers}
            output.open(identity, overwrite=overwrite, unchanged=settings.unchanged)
            output.update(result=None)
            start_recording(plan.job.plan)
            with reporting(plan, watched, line) as emit:
                emit(plan.describe())
                history = trainer.fit(emit)
        if best_point(history)["step"] == 0:
            output.export_start()
        for name in (START, WEIGHTS):
            output.delete_folder(name)
        result = {"history": history, "seconds": round(time.monotonic() - started, 1)}
        output.update(result=result)
    return Reinforced(folder=output.name, **result)
