"""Train a retriever on Ray Train, with data-parallel workers."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.train.torch import prepare_model

from engine.core.errors import InputError
from engine.distributed.cluster import ray_session
from engine.distributed.resources import ray_failures
from engine.distributed.workers import Workers, relayed
from engine.retrieval.examples import Data
from engine.retrieval.recipe import Recipe
from engine.retrieval.store import Note


def train_on_ray(recipe: Recipe, data: Data, output: str, address: str | None, note: Note) -> dict[str, Any]:
    """Leave the best model in `output`, on this machine, and return its report."""
    with ray_session(address), ray_failures("the training"):
        workers = Workers(recipe.device, recipe.num_workers)
        with relayed(note) as queue:
            config = {"job": [ray.put((recipe, data))], "threads": workers.cpus, "queue": queue}
            try:
                report, files = workers.run(_work, config)
            except ray.train.WorkerGroupError as error:
                causes = (failure for failure in error.worker_failures.values() if isinstance(failure, InputError))
                raise next(causes, error) from None
    for name, content in files.items():
        Path(output, name).parent.mkdir(parents=True, exist_ok=True)
        Path(output, name).write_bytes(content)
    return report


def _work(config: dict[str, Any]) -> tuple[Any, dict[str, bytes]]:
    """An encoder is small enough to go back as a value, so the nodes need no shared storage."""
    from engine.retrieval.training import Training, Worker

    context = ray.train.get_context()
    recipe, data = ray.get(config["job"][0])
    # BERT's own pooler takes no part in an embedding.
    wrap = partial(prepare_model, move_to_device=False, parallel_strategy_kwargs={"find_unused_parameters": True})
    worker = Worker(rank=context.get_world_rank(), count=context.get_world_size(), threads=config["threads"], wrap=wrap)
    with tempfile.TemporaryDirectory() as folder:
        report = Training(recipe, data, worker, config["queue"].put).run(folder)
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        return report, {str(path.relative_to(folder)): path.read_bytes() for path in files}
