"""Fine-tuning on Ray: Ray Data tokenises, and Ray Train runs the loop on a group of workers."""

import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
import ray.data
import ray.train
from ray.train.torch import TorchTrainer

from engine.core.errors import InputError, ToolgroveError, one_line
from engine.distributed.cluster import ray_session
from engine.distributed.resources import alive_nodes, gpu_replicas, ray_failures
from engine.distributed.workers import LoopbackConfig, relayed
from engine.training.loop import Emit, train_worker
from engine.training.plan import Plan
from engine.training.reports import Point
from engine.training.samples import read_blocks


@contextmanager
def on_ray(plan: Plan) -> Iterator["Group"]:
    with ray_session(plan.settings.ray_address) as embedded, ray_failures("the training"):
        yield Group(plan, embedded=embedded)


class Group:
    """Workers read Ray Data's blocks in place, one copy on each node, and any of them can read any sample.

    A streamed split would tie the order to the timing, and a resumed run could not find its place in it.
    """

    def __init__(self, plan: Plan, *, embedded: bool) -> None:
        self._plan, self._embedded, settings = plan, embedded, plan.settings
        self._gpu, self.workers = gpu_replicas(settings.device, settings.num_workers, embedded, "training")
        cpus = [int(node.get("CPU", 0)) for node in alive_nodes()]
        shares = range(max(cpus), 0, -1)
        share = next((share for share in shares if sum(count // share for count in cpus) >= self.workers), 1)
        self._cpus = settings.cpus_per_worker or (1 if self._gpu else share)
        # A cluster may yet scale up to what is asked; an embedded Ray cannot.
        if embedded and self.workers * self._cpus > sum(cpus):
            raise InputError(f"{self.workers} worker(s) need {self._cpus} CPU(s) each; this machine has {sum(cpus)}")
        self._blocks = [_tokenise(plan, path) for path in plan.files]
        self.corpus = plan.corpus(*map(ray.get, self._blocks))

    def fit(self, emit: Emit) -> list[Point]:
        """Restarts are counted here, because Ray Train's own would also repeat a bad setting or a diverged run."""
        restarts = 0
        with relayed(emit) as queue:
            while True:
                try:
                    return self.run(_work, {"plan": self._plan, "blocks": self._blocks, "queue": queue})
                except ray.train.WorkerGroupError as error:
                    failures = list(error.worker_failures.values())
                    if expected := next((f for f in failures if isinstance(f, ToolgroveError)), None):
                        raise expected from None
                    cause = one_line(failures[0] if failures else error)[:300]
                    if (restarts := restarts + 1) > self._plan.settings.max_restarts:
                        raise ToolgroveError(f"a worker failed ({cause}); the same command resumes") from error
                    queue.put(f"A worker failed ({cause}); starting the workers again")

    def run(self, work: Callable[[dict[str, Any]], Any], config: dict[str, Any]) -> Any:
        """Call `work` on every worker, in one torch process group. Returns the first worker's result."""
        resources = {"CPU": self._cpus, "GPU": int(self._gpu)}
        with tempfile.TemporaryDirectory(prefix="toolgrove-") as scratch, _interruptible():
            trainer = TorchTrainer(
                work,
                train_loop_config=config,
                torch_config=LoopbackConfig(folder=scratch) if self._embedded else None,
                scaling_config=ray.train.ScalingConfig(
                    num_workers=self.workers, use_gpu=self._gpu, resources_per_worker=resources
                ),
                run_config=ray.train.RunConfig(storage_path=scratch),
            )
            return trainer.fit().return_value


def _tokenise(plan: Plan, path: str) -> list[Any]:
    """References to the file's samples, in its order."""
    texts = ray.data.from_arrow_refs([ray.put(block) for block in read_blocks(path, plan.kind)])
    texts.context.execution_options.preserve_order = True
    texts.context.enable_progress_bars = False
    return texts.map_batches(plan.tokenising.table, batch_size=None, batch_format="pyarrow").to_arrow_refs()


def _work(config: dict[str, Any]) -> list[Point]:
    plan = config["plan"]
    return train_worker(plan, plan.corpus(*map(ray.get, config["blocks"])), config["queue"].put)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ray Train answers Ctrl-C by stopping the workers and exiting with success, and leaves its handler in place."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)
