"""Train a model or a retriever on Ray Train: the workers, their data, and their way to the driver's screen."""

import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.data
import ray.train
from ray.train.torch import TorchConfig, TorchTrainer, prepare_model
from ray.util.placement_group import PlacementGroup
from ray.util.queue import Queue

from engine.cluster.forking import forked_training
from engine.cluster.ray_internals import loopback_torch_config
from engine.cluster.session import (
    awaited_device,
    cpu_share,
    gpu_replicas,
    on_loopback,
    ray_failures,
    ray_session,
    require,
)
from engine.core.errors import InputError, ToolgroveError, one_line
from engine.core.terminal import Note
from engine.retrieval.examples import Data
from engine.retrieval.settings import RetrieverTraining
from engine.training.job import Trainer
from engine.training.loop import Emit, train_worker
from engine.training.plan import TrainingPlan
from engine.training.reports import LogPoint
from engine.training.samples import read_blocks


class Workers:
    """Raises `InputError` if the cluster can never hold them. Each waits `timeout` seconds at most for the others."""

    def __init__(
        self, device: str, count: int | None, cpus: int | None = None, *, gpu_share: float = 1, timeout: int = 1800
    ) -> None:
        self._timeout = timeout
        self._gpu, self.count = gpu_replicas(awaited_device(device), count, "training")
        self.cpus = cpus or (1 if self._gpu else cpu_share(self.count))
        self._each: dict[str, float] = {"CPU": self.cpus, "GPU": self._gpu * gpu_share}
        require("training", self.count, self._each)

    def run(self, work: Callable[[dict[str, Any]], Any], config: dict[str, Any]) -> Any:
        """Call `work` on every worker, in one torch process group. Returns the first worker's result."""
        with tempfile.TemporaryDirectory(prefix="toolgrove-") as scratch, _interruptible():
            timeout = self._timeout
            meeting = loopback_torch_config(scratch, timeout) if on_loopback() else TorchConfig(timeout_s=timeout)
            trainer = TorchTrainer(
                work,
                train_loop_config=config,
                torch_config=meeting,
                scaling_config=ray.train.ScalingConfig(
                    num_workers=self.count, use_gpu=self._gpu, resources_per_worker=self._each
                ),
                run_config=ray.train.RunConfig(storage_path=scratch),
            )
            with nullcontext() if self._gpu else forked_training():
                return trainer.fit().return_value

    def fit(self, work: Callable[[Emit], list[LogPoint]], emit: Emit, max_restarts: int) -> list[LogPoint]:
        """Restarts are counted here, because Ray Train's own would also repeat a bad setting or a diverged run."""
        restarts, held = 0, []

        def receive(event: Any) -> None:
            return held.append(event) if isinstance(event, PlacementGroup) else emit(event)

        with relayed(receive) as queue:
            while True:
                try:
                    return self.run(_work, {"work": work, "queue": queue})
                except ray.train.WorkerGroupError as error:
                    # A node that runs out of memory also loses Ray Train's own actors, and then keeps these reserved.
                    while held:
                        ray.util.remove_placement_group(held.pop())
                    failures = list(error.worker_failures.values())
                    if expected := next((f for f in failures if isinstance(f, ToolgroveError)), None):
                        raise expected from None
                    cause = one_line(failures[0] if failures else error)[:300]
                    if (restarts := restarts + 1) > max_restarts:
                        raise ToolgroveError(f"a worker failed ({cause}); the same command resumes") from error
                    queue.put(f"A worker failed ({cause}); starting the workers again")


def _work(config: dict[str, Any]) -> list[LogPoint]:
    config["queue"].put(ray.util.get_current_placement_group())
    return config["work"](config["queue"].put)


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


@contextmanager
def relayed(receive: Callable[[Any], None]) -> Iterator[Any]:
    """A queue whose items reach `receive`, on another thread. What that raises is raised at the end."""
    queue = Queue(actor_options={"num_cpus": 0})
    errors: list[Exception] = []

    def relay() -> None:
        with suppress(ray.exceptions.RayError):
            for item in iter(queue.get, None):
                try:
                    receive(item)
                except Exception as error:
                    errors.append(error)

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    try:
        yield queue
    finally:
        with suppress(ray.exceptions.RayError):
            queue.put(None)
        reader.join(30)
        queue.shutdown(force=True)
    if errors:
        raise errors[0]


@contextmanager
def training_group(plan: TrainingPlan) -> Iterator["TrainingGroup"]:
    with ray_session(plan.settings.ray_address), ray_failures("the training"):
        yield TrainingGroup(plan)


class TrainingGroup(Trainer):
    """Workers read Ray Data's blocks in place, one copy on each node, and any of them can read any sample.

    A streamed split would tie the order to the timing, and a resumed run could not find its place in it.
    """

    def __init__(self, plan: TrainingPlan) -> None:
        self._plan, settings = plan, plan.settings
        self._group = Workers(settings.device, settings.num_workers, settings.cpus_per_worker)
        self.workers = self._group.count
        self._blocks = [_tokenise(plan, path) for path in plan.files]
        self.corpus = plan.corpus(*map(ray.get, self._blocks))

    def fit(self, emit: Emit) -> list[LogPoint]:
        return self._group.fit(partial(_train, self._plan, self._blocks), emit, self._plan.settings.max_restarts)


def _tokenise(plan: TrainingPlan, path: str) -> list[Any]:
    """References to the file's samples, in its order."""
    texts = ray.data.from_arrow_refs([ray.put(block) for block in read_blocks(path, plan.kind)])
    texts.context.execution_options.preserve_order = True
    texts.context.enable_progress_bars = False
    return texts.map_batches(plan.tokenising.table, batch_size=None, batch_format="pyarrow").to_arrow_refs()


def _train(plan: TrainingPlan, blocks: list[list[Any]], emit: Emit) -> list[LogPoint]:
    return train_worker(plan, plan.corpus(*map(ray.get, blocks)), emit)


def train_retriever_on_ray(
    recipe: RetrieverTraining, data: Data, output: str, address: str | None, note: Note
) -> dict[str, Any]:
    """Leave the best model in `output`, on this machine, and return its report."""
    with ray_session(address), ray_failures("the training"):
        workers = Workers(recipe.device, recipe.num_workers)
        with relayed(note) as queue:
            config = {"job": [ray.put((recipe, data))], "threads": workers.cpus, "queue": queue}
            try:
                report, files = workers.run(_train_retriever, config)
            except ray.train.WorkerGroupError as error:
                causes = (failure for failure in error.worker_failures.values() if isinstance(failure, InputError))
                raise next(causes, error) from None
    for name, content in files.items():
        Path(output, name).parent.mkdir(parents=True, exist_ok=True)
        Path(output, name).write_bytes(content)
    return report


def _train_retriever(config: dict[str, Any]) -> tuple[Any, dict[str, bytes]]:
    """An encoder is small enough to go back as a value, so the nodes need no shared storage."""
    from engine.retrieval.training import Rank, Training

    context = ray.train.get_context()
    recipe, data = ray.get(config["job"][0])
    # BERT's own pooler takes no part in an embedding.
    wrap = partial(prepare_model, move_to_device=False, parallel_strategy_kwargs={"find_unused_parameters": True})
    worker = Rank(rank=context.get_world_rank(), count=context.get_world_size(), threads=config["threads"], wrap=wrap)
    with tempfile.TemporaryDirectory() as folder:
        report = Training(recipe, data, worker, config["queue"].put).run(folder)
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        return report, {str(path.relative_to(folder)): path.read_bytes() for path in files}
