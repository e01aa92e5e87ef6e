"""A retriever in this process: the corpus, its indexes and its models."""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from engine.core.errors import InputError
from engine.retrieval.documents import Document, render
from engine.retrieval.encoder import Encoder, Reranker
from engine.retrieval.lookup import Hit, Lookup, ToolNames
from engine.retrieval.options import Options
from engine.retrieval.ranking import Fusion
from engine.retrieval.text import parts
from engine.retrieval.vectors import VectorIndex

_BATCH = 64
_RERANKED = 10
_RERANKER_WEIGHT = 0.2


class Searcher:
    """`vectors` has a row for each document. Any thread may search; they take turns."""

    def __init__(self, documents: Sequence[Document], vectors: np.ndarray, options: Options, encoder: Encoder) -> None:
        self._documents = documents
        self._encoder = encoder
        self._tools = ToolNames(documents)
        self._index = VectorIndex(vectors, gpu=encoder.on_gpu)
        self._fusion = Fusion(documents, self._index, options) if options.ranking == "hybrid" else None
        self._reranker = Reranker(options.reranker, options.device) if options.reranker else None
        self._turn = threading.Lock()

    async def retrieve(self, lookup: Lookup) -> list[Hit]:
        return (await asyncio.to_thread(self.search, [lookup]))[0]

    def check(self, lookup: Lookup) -> None:
        if not lookup.question.strip():
            raise InputError("the question is blank")
        if lookup.top_k < 1:
            raise InputError("top_k must be 1 or more")
        self._tools.places(lookup.excluded_tools)

    def search(self, lookups: Sequence[Lookup]) -> list[list[Hit]]:
        """The questions are encoded together. A lookup gets `top_k` hits, or every API if there are fewer."""
        for lookup in lookups:
            self.check(lookup)
        pieces = [parts(lookup.question) if self._fusion else [lookup.question] for lookup in lookups]
        with self._turn:
            encoded = self._encoder.questions([piece for own in pieces for piece in own])
            vectors = np.split(encoded, list(accumulate(map(len, pieces))))
            return [self._hits(*each) for each in zip(lookups, pieces, vectors, strict=False)]

    def stream(self, lookups: Sequence[Lookup]) -> Iterator[list[Hit]]:
        """As `search`, for any number of lookups."""
        for start in range(0, len(lookups), _BATCH):
            yield from self.search(lookups[start : start + _BATCH])

    def _hits(self, lookup: Lookup, pieces: list[str], vectors: np.ndarray) -> list[Hit]:
        excluded = np.array(self._tools.places(lookup.excluded_tools), np.int64)
        count = max(lookup.top_k, _RERANKED) if self._reranker else lookup.top_k
        if self._fusion:
            places, scores = self._fusion.score(pieces, vectors, count, excluded)
        else:
            places = np.setdiff1d(self._index.nearest(vectors, count + len(excluded)), excluded)
            scores = self._index.similarities(vectors, places)[0]
        best = np.argsort(-scores, kind="stable")[:count]
        hits = [Hit(self._documents[places[at]], float(scores[at])) for at in best]
        return self._reranked(lookup.question, hits)[: lookup.top_k]

    def _reranked(self, question: str, hits: list[Hit]) -> list[Hit]:
        """The cross-encoder's verdict scales the first score. Alone, it ranks APIs worse than the first stage."""
        if not (self._reranker and hits):
            return hits
        logits = self._reranker.logits([(question, render(hit.document, "plain")) for hit in hits])
        factors = np.exp(_RERANKER_WEIGHT * (logits - logits.max()))
        scaled = [Hit(hit.document, max(hit.score, 0) * float(f)) for hit, f in zip(hits, factors, strict=True)]
        return sorted(scaled, key=lambda hit: -hit.score)
