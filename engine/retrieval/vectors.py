"""Nearest unit vectors with FAISS: exact for a small corpus or on a GPU, and approximate otherwise."""

import importlib.metadata
import re
from functools import cache
from typing import Any

import numpy as np

from engine.core.errors import InputError, one_line

MAX_EXACT = 50_000
_MAX_GPU_NEIGHBOURS = 2048
_TRAINING_VECTORS = 4096
_EXTRA_CANDIDATES = 192
_SPREAD_SAMPLE = 256


@cache
def load_faiss() -> Any:
    """The CPU and GPU builds write to the same files, so with both installed neither can be trusted."""
    builds = set(importlib.metadata.packages_distributions().get("faiss", ()))
    if len({re.sub(r"[-_.]+", "-", name.lower()) for name in builds}) > 1:
        names = " ".join(sorted(builds))
        raise InputError(f"more than one FAISS is installed: run `pip uninstall {names}`, then install one of them")
    try:
        import faiss
    except ImportError as error:
        raise InputError(f"FAISS cannot be loaded ({one_line(error)}): install faiss-cpu, or faiss-gpu") from None
    return faiss


class VectorIndex:
    """The approximate index scans two bits for each dimension, and then scores its best candidates exactly.

    Unlike a graph or inverted lists, it needs no clusters in the data, and is built in seconds.
    """

    def __init__(self, vectors: np.ndarray, *, exact: bool | None = None, gpu: bool = False) -> None:
        faiss = load_faiss()
        self.vectors = np.ascontiguousarray(vectors, np.float32)
        count, width = self.vectors.shape
        self._on_gpu = gpu and faiss.get_num_gpus() > 0
        self.exact = self._on_gpu or (count <= MAX_EXACT if exact is None else exact)
        self._sample = self.vectors[:: -(-count // _SPREAD_SAMPLE)].copy()
        if self.exact:
            self._index = faiss.IndexFlatIP(width)
        else:
            self._index = faiss.IndexPQFastScan(
                width, width if width % 2 else width // 2, 4, faiss.METRIC_INNER_PRODUCT
            )
            self._index.train(self.vectors[:: max(count // _TRAINING_VECTORS, 1)])
        if self._on_gpu:
            self._resources = faiss.StandardGpuResources()
            self._index = faiss.index_cpu_to_gpu(self._resources, 0, self._index)
        self._index.add(self.vectors)

    def nearest(self, queries: np.ndarray, count: int) -> np.ndarray:
        """For each query the places of the `count` nearest vectors, or of all, best first."""
        count = min(count, len(self.vectors))
        if self._on_gpu and count > _MAX_GPU_NEIGHBOURS:
            return np.argsort(-(queries @ self.vectors.T), axis=1, kind="stable")[:, :count]
        if self.exact:
            return self._index.search(queries, count)[1]
        wanted = 2 * count + _EXTRA_CANDIDATES
        if 2 * wanted > len(self.vectors):
            rows = [np.arange(len(self.vectors))] * len(queries)
        else:
            rows = list(self._index.search(queries, wanted)[1])
        best = (
            np.argsort(-(self.vectors[row] @ query), kind="stable") for query, row in zip(queries, rows, strict=True)
        )
        return np.stack([row[order[:count]] for row, order in zip(rows, best, strict=True)])

    def similarities(self, queries: np.ndarray, places: np.ndarray) -> np.ndarray:
        return _products(queries, self.vectors[places])

    def spread(self, queries: np.ndarray) -> float:
        """The usual deviation of these queries' cosines over the corpus. Models differ in it several times over."""
        return max(float(_products(queries, self._sample).std(axis=1).mean()), 0.01)


def _products(queries: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Without BLAS, whose threads would go on spinning and take the cores from the encoder's."""
    return np.einsum("qd,vd->qv", queries, vectors)
