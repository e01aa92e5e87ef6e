"""Fine-tuning on Ray: Ray Data tokenises, and Ray Train runs the loop on a group of workers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
import ray.data
import ray.train

from engine.core.errors import ToolgroveError, one_line
from engine.distributed.cluster import ray_session
from engine.distributed.resources import ray_failures
from engine.distributed.workers import Workers, relayed
from engine.training.loop import Emit, train_worker
from engine.training.plan import Plan
from engine.training.reports import Point
from engine.training.samples import read_blocks


@contextmanager
def on_ray(plan: Plan) -> Iterator["Group"]:
    with ray_session(plan.settings.ray_address), ray_failures("the training"):
        yield Group(plan)


class Group:
    """Workers read Ray Data's blocks in place, one copy on each node, and any of them can read any sample.

    A streamed split would tie the order to the timing, and a resumed run could not find its place in it.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, settings = plan, plan.settings
        self._group = Workers(settings.device, settings.num_workers, settings.cpus_per_worker)
        self.workers = self._group.count
        self._blocks = [_tokenise(plan, path) for path in plan.files]
        self.corpus = plan.corpus(*map(ray.get, self._blocks))

    def fit(self, emit: Emit) -> list[Point]:
        """Restarts are counted here, because Ray Train's own would also repeat a bad setting or a diverged run."""
        restarts = 0
        with relayed(emit) as queue:
            while True:
                try:
                    return self._group.run(_work, {"plan": self._plan, "blocks": self._blocks, "queue": queue})
                except ray.train.WorkerGroupError as error:
                    failures = list(error.worker_failures.values())
                    if expected := next((f for f in failures if isinstance(f, ToolgroveError)), None):
                        raise expected from None
                    cause = one_line(failures[0] if failures else error)[:300]
                    if (restarts := restarts + 1) > self._plan.settings.max_restarts:
                        raise ToolgroveError(f"a worker failed ({cause}); the same command resumes") from error
                    queue.put(f"A worker failed ({cause}); starting the workers again")


def _tokenise(plan: Plan, path: str) -> list[Any]:
    """References to the file's samples, in its order."""
    texts = ray.data.from_arrow_refs([ray.put(block) for block in read_blocks(path, plan.kind)])
    texts.context.execution_options.preserve_order = True
    texts.context.enable_progress_bars = False
    return texts.map_batches(plan.tokenising.table, batch_size=None, batch_format="pyarrow").to_arrow_refs()


def _work(config: dict[str, Any]) -> list[Point]:
    plan = config["plan"]
    return train_worker(plan, plan.corpus(*map(ray.get, config["blocks"])), config["queue"].put)
