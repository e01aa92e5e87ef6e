"""A corpus with its vectors, and FAISS's search of them.

Vectors are saved as `<folder>/<model key>/<corpus key>.npz`, by the hash of each text.

A vector is found by its text, so none can be stale, and a corpus takes what it can from the model's other files.
The word indexes and FAISS's are built from the corpus at each start.
"""

import hashlib
import importlib.metadata
import io
import os
import re
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.core.errors import InputError, one_line
from engine.core.folder import Folder, StorageError, below
from engine.core.terminal import Note
from engine.models.checkpoint import cache_folder
from engine.retrieval.documents import Document, render
from engine.retrieval.likely_queries import with_likely_queries
from engine.retrieval.settings import RetrieverPlan

if TYPE_CHECKING:
    from engine.retrieval.encoder import Encoder
    from engine.retrieval.searcher import Searcher


MAX_EXACT = 50_000
_MAX_GPU_NEIGHBOURS = 2048
_TRAINING_VECTORS = 4096
_EXTRA_CANDIDATES = 192
_SPREAD_SAMPLE = 256
VERSION = 1
KEPT_FOR_A_MODEL = 16
_NAME = re.compile(r"[0-9a-f]{16}\.npz")
Embed = Callable[[list[str]], np.ndarray]
_ANNOUNCED = 200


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
            parts = width if width % 2 else width // 2
            self._index = faiss.IndexPQFastScan(width, parts, 4, faiss.METRIC_INNER_PRODUCT)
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

    def spread(self, queries: np.ndarray) -> float:
        """The usual deviation of these queries' cosines over the corpus. Models differ in it several times over."""
        return max(float(cosines(queries, self._sample).std(axis=1).mean()), 0.01)


def cosines(queries: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Without BLAS, whose threads would go on spinning and take the cores from the encoder's."""
    return np.einsum("qd,vd->qv", queries, vectors)


def unit_sums(vectors: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each group, the direction of the sum of its vectors. `groups` has each vector's, numbered from 0."""
    sums = np.zeros((groups.max() + 1, vectors.shape[1]), np.float32)
    np.add.at(sums, groups, vectors)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-12)


class IndexStore:
    def __init__(self, folder: str, model: str, note: Note) -> None:
        """`model` is the model's identity, and `note` is told of each file that is of no use."""
        self._folder = Folder(below(folder, _hash(model)[:16]))
        self._model = model
        self._note = note

    def embedded(self, texts: Sequence[str], embed: Embed) -> tuple[np.ndarray, int, str | None]:
        """A vector for each text, the number that `embed` was called for, and the file if it could be saved."""
        hashes = [_hash(text) for text in texts]
        wanted = dict(zip(hashes, texts, strict=True))
        name = f"{_hash(''.join(sorted(wanted)))[:16]}.npz"
        path, files = f"{self._folder.name}/{name}", self._files()
        known = self._read(name, wanted) if name in files else {}
        whole = len(known) == len(wanted)
        for other in files:
            if other != name and (missing := {key: text for key, text in wanted.items() if key not in known}):
                known |= self._read(other, missing)
        if fresh := [key for key in wanted if key not in known]:
            known |= zip(fresh, embed([wanted[key] for key in fresh]), strict=True)
        if whole and self._folder.local:
            with suppress(OSError):
                os.utime(path)
        saved = whole or self._write(name, known)
        return np.stack([known[key] for key in hashes]), len(fresh), path if saved else None

    def _files(self) -> list[str]:
        """The last used first; on a remote store, the last written."""
        with suppress(StorageError):
            ours = [info for info in self._folder.entries() if _NAME.fullmatch(info.base_name)]
            return [info.base_name for info in sorted(ours, key=lambda info: info.mtime_ns, reverse=True)]
        return []

    def _read(self, name: str, wanted: dict[str, str]) -> dict[str, np.ndarray]:
        """The zip format's checksums show a file that is cut off or changed."""
        if (data := self._folder.read(name)) is None:
            return {}
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(data)) as file:
                if (version := file["toolgrove_index"].item()) != VERSION:
                    raise ValueError(f"its format is version {version}, not {VERSION}")
                if file["model"].item() != self._model:
                    raise ValueError("another model made it")
                hashes = file["hashes"].astype(str).tolist()
                if wanted.keys().isdisjoint(hashes):
                    return {}
                return {key: row for key, row in zip(hashes, file["vectors"], strict=True) if key in wanted}
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
            cause = f"this index is cut off, damaged or stale, and is discarded ({one_line(error)})"
            self._note(f"{self._folder.name}/{name}: {cause}")
            with suppress(StorageError):
                self._folder.delete(name)
            return {}

    def _write(self, name: str, known: dict[str, np.ndarray]) -> bool:
        stream = io.BytesIO()
        hashes, vectors = np.array(list(known), "S"), np.stack(list(known.values()))
        np.savez(stream, toolgrove_index=VERSION, model=self._model, hashes=hashes, vectors=vectors)
        try:
            self._folder.make()
            self._folder.write(name, stream.getvalue())
            for old in [other for other in self._files() if other != name][KEPT_FOR_A_MODEL - 1 :]:
                self._folder.delete(old)
        except StorageError as error:
            self._note(f"the index is not saved: {error}")
            return False
        return True


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class Index:
    """`fresh` counts the texts that were embedded for it, and `path` is where it is saved, if it could be."""

    documents: Sequence[Document]
    vectors: np.ndarray
    options: RetrieverPlan
    fresh: int = 0
    path: str | None = None

    def searcher(self, threads: int | None = None) -> "Searcher":
        from engine.retrieval.searcher import Searcher

        return Searcher(self.documents, self.vectors, self.options, load_encoder(self.options, threads))


def build_index(
    documents: Sequence[Document], options: RetrieverPlan, folder: str | None, note: Note, embed: Embed | None = None
) -> Index:
    """Embeds what `folder` lacks, with `embed` or else in this process.

    An API's vector lies halfway between that of its docs and that of its likely queries, if it has any.
    """

    def announced(texts: list[str]) -> np.ndarray:
        if len(texts) >= _ANNOUNCED:
            note(f"embedding {len(texts):,} new texts for {len(documents):,} APIs with {options.model}")
        return embed(texts) if embed else load_encoder(options).documents(texts)

    load_faiss()
    folder = folder or str(cache_folder("indexes"))
    if options.writer:
        documents = with_likely_queries(documents, options.writer, folder, note)
    texts = [render(document, options.style) for document in documents]
    queries = [query for document in documents for query in document.likely_queries]
    vectors, fresh, path = IndexStore(folder, options.model_identity, note).embedded(texts + queries, announced)
    if queries:
        counts, places = np.array([len(document.likely_queries) for document in documents]), np.arange(len(texts))
        vectors[len(texts) :] /= counts.repeat(counts)[:, None]
        vectors = unit_sums(vectors, np.concatenate([places, places.repeat(counts)]))
    return Index(documents, vectors, options, fresh, path)


def load_encoder(options: RetrieverPlan, threads: int | None = None) -> "Encoder":
    return _encoder(options.model, options.model_identity, options.device, threads)


@lru_cache(1)
def _encoder(model: str, identity: str, device: str, threads: int | None) -> "Encoder":
    from engine.retrieval.encoder import Encoder

    return Encoder(model, device, threads)
