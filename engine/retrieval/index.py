"""A corpus with its vectors: all that a process needs to build a `Searcher`, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from engine.retrieval.documents import Document, render
from engine.retrieval.options import Options
from engine.retrieval.store import Embed, IndexStore, Note
from engine.retrieval.vectors import load_faiss

if TYPE_CHECKING:
    from engine.retrieval.encoder import Encoder
    from engine.retrieval.searcher import Searcher

_ANNOUNCED = 200


@dataclass(frozen=True, slots=True)
class Index:
    """`fresh` counts the texts that were embedded for it, and `path` is where it is saved, if it could be."""

    documents: Sequence[Document]
    vectors: np.ndarray
    options: Options
    fresh: int = 0
    path: str | None = None

    def searcher(self, threads: int | None = None) -> "Searcher":
        from engine.retrieval.searcher import Searcher

        return Searcher(self.documents, self.vectors, self.options, load_encoder(self.options, threads))


def build_index(
    documents: Sequence[Document], options: Options, folder: str | None, note: Note, embed: Embed | None = None
) -> Index:
    """Embeds what `folder` lacks, with `embed` or else in this process."""

    def announced(texts: list[str]) -> np.ndarray:
        if len(texts) >= _ANNOUNCED:
            note(f"embedding {len(texts):,} of {len(documents):,} APIs with {options.model}")
        return embed(texts) if embed else load_encoder(options).documents(texts)

    load_faiss()
    texts = [render(document, options.style) for document in documents]
    saved = IndexStore(folder, options.identity, note).embedded(texts, announced)
    return Index(documents, saved.vectors, options, saved.fresh, saved.path)


def load_encoder(options: Options, threads: int | None = None) -> "Encoder":
    return _encoder(options.model, options.identity, options.device, threads)


@lru_cache(1)
def _encoder(model: str, identity: str, device: str, threads: int | None) -> "Encoder":
    from engine.retrieval.encoder import Encoder

    return Encoder(model, device, threads)
