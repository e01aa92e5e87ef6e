"""Embed documents with Ray Data, on every GPU or CPU of the cluster."""

import math
from typing import Any

import numpy as np

from engine.core.errors import InputError, one_line
from engine.distributed.cluster import ray_session
from engine.distributed.resources import alive_nodes, gpu_replicas, ray_failures
from engine.retrieval.index import load_encoder
from engine.retrieval.options import Options

_BLOCK_TEXTS = 512
_CORES_FOR_AN_ACTOR = 4


class EmbeddingActor:
    """An error goes back as a value: Ray Data would wrap it in tracebacks, or restart the actor for ever."""

    def __init__(self, options: Options, threads: int) -> None:
        self._options, self._threads = options, threads

    def __call__(self, block: dict[str, np.ndarray]) -> dict[str, Any]:
        try:
            vectors = load_encoder(self._options, self._threads).documents(block["text"].tolist())
        except Exception as error:
            return {"error": [one_line(error)]}
        return {"place": block["place"], "vector": vectors}


def embed_on_ray(texts: list[str], options: Options, address: str | None) -> np.ndarray:
    """One row for each text, in their order."""
    import ray.data

    with ray_session(address), ray_failures("the embedding"):
        gpu, _ = gpu_replicas(options.device, None, "the embedding")
        nodes = alive_nodes()
        cores = max(min(int(max(node.get("CPU", 0) for node in nodes)), _CORES_FOR_AN_ACTOR), 1)
        room = sum(node.get("GPU", 0) if gpu else node.get("CPU", 0) // cores for node in nodes)
        blocks = math.ceil(len(texts) / _BLOCK_TEXTS)
        # A block of texts of like length needs little padding.
        order = sorted(range(len(texts)), key=lambda place: -len(texts[place]))
        dataset = ray.data.from_items([{"place": at, "text": texts[at]} for at in order], override_num_blocks=blocks)
        context = dataset.context
        context.enable_progress_bars = context.enable_operator_progress_bars = False
        context.print_on_execution_start = False
        results = dataset.map_batches(
            EmbeddingActor,
            fn_constructor_args=(options, cores),
            batch_size=_BLOCK_TEXTS,
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=max(min(int(room), blocks), 1)),
            num_cpus=0 if gpu else cores,
            num_gpus=int(gpu),
        )
        rows: dict[int, np.ndarray] = {}
        for block in results.iter_batches(batch_size=None):
            if "error" in block:
                raise InputError(str(block["error"][0]))
            rows |= zip(block["place"].tolist(), block["vector"].copy(), strict=True)
        return np.stack([rows[place] for place in range(len(texts))])
