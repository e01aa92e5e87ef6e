"""Train a retriever on Ray Train, with data-parallel workers."""

import json
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from engine.core.errors import InputError
from engine.distributed.cluster import ray_session
from engine.distributed.resources import alive_nodes, gpu_count, gpu_replicas, ray_failures
from engine.retrieval.examples import Data
from engine.retrieval.options import MARKER
from engine.retrieval.recipe import Recipe
from engine.retrieval.store import Note


def train_on_ray(recipe: Recipe, data: Data, output: str, address: str | None, note: Note) -> dict[str, Any]:
    """Leave the best model in `output`, on this machine, and return its report."""
    import ray.train
    from ray.train.torch import TorchTrainer

    with (
        ray_session(address) as embedded,
        ray_failures("the training"),
        tempfile.TemporaryDirectory(prefix="toolgrove-") as scratch,
    ):
        gpu, workers = gpu_replicas(recipe.device, recipe.num_workers, embedded, "training")
        nodes = alive_nodes()
        room = gpu_count() if gpu else int(sum(node.get("CPU", 0) for node in nodes))
        if embedded and workers > room:
            raise InputError(f"--num_workers {workers}: this machine has {room} CPU(s)")
        if (len(nodes) > 1 or workers > room) and not recipe.storage_path:
            raise InputError("on several nodes, training needs --storage_path: a folder or URI that all of them share")
        cores = 1 if gpu else max(int(max(node.get("CPU", 0) for node in nodes)) // workers, 1)
        storage = recipe.storage_path or scratch
        with _relayed(note) as queue:
            trainer = TorchTrainer(
                _work,
                train_loop_config={"job": [ray.put((recipe, data))], "threads": cores, "queue": queue},
                scaling_config=ray.train.ScalingConfig(
                    num_workers=workers, use_gpu=gpu, resources_per_worker={"CPU": cores, "GPU": int(gpu)}
                ),
                run_config=ray.train.RunConfig(
                    name=f"retriever-{uuid.uuid4().hex[:12]}",
                    storage_path=storage if "://" in storage else str(Path(storage).absolute()),
                ),
            )
            try:
                checkpoint = trainer.fit().checkpoint
            except ray.train.WorkerGroupError as error:
                causes = (failure for failure in error.worker_failures.values() if isinstance(failure, InputError))
                raise next(causes, error) from None
        with checkpoint.as_directory() as folder:
            shutil.copytree(folder, output, dirs_exist_ok=True)
    return json.loads(Path(output, MARKER).read_text(encoding="utf-8"))


def _work(config: dict[str, Any]) -> None:
    import ray.train
    from ray.train.torch import prepare_model

    from engine.retrieval.training import Training, Worker

    context = ray.train.get_context()
    recipe, data = ray.get(config["job"][0])
    # BERT's own pooler takes no part in an embedding.
    wrap = partial(prepare_model, move_to_device=False, parallel_strategy_kwargs={"find_unused_parameters": True})
    worker = Worker(rank=context.get_world_rank(), count=context.get_world_size(), threads=config["threads"], wrap=wrap)
    with tempfile.TemporaryDirectory() as folder:
        report = Training(recipe, data, worker, config["queue"].put).run(folder)
        metrics = report["epochs"][report["best_epoch"]] if report else {}
        ray.train.report(metrics, checkpoint=ray.train.Checkpoint.from_directory(folder) if report else None)


@contextmanager
def _relayed(note: Note) -> Iterator[Any]:
    """A queue whose lines reach `note`. Workers' own output is not forwarded."""
    import ray
    from ray.util.queue import Queue

    queue = Queue(actor_options={"num_cpus": 0})

    def relay() -> None:
        with suppress(ray.exceptions.RayError):
            for line in iter(queue.get, None):
                note(line)

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    try:
        yield queue
    finally:
        queue.put(None)
        reader.join(10)
        queue.shutdown(force=True)
