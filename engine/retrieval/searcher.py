"""A retriever in this process. It fuses BM25 with embeddings, and each part of a question casts one vote.

The evidence for an API is a sum: how well the part matches the API, and how well the whole question matches its tool,
each in words and in meaning. A softmax over APIs makes that a share of the vote. So a part with one clear match puts
that API near the top, and small talk, which matches many a little, lifts none.

BM25 is not scaled to its best hit, so a weak match of words stays weak, and meaning decides. The four weights were
fitted on the development halves of `benchmarks/retrieval_sets.py`, for two encoders at once.
"""

import asyncio
import threading
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import log_softmax

from engine.core.errors import InputError
from engine.retrieval.documents import Document, render
from engine.retrieval.encoder import Encoder, Reranker
from engine.retrieval.index import VectorIndex, cosines, unit_sums
from engine.retrieval.lexical import Lexicon, parts
from engine.retrieval.lookup import Hit, Lookup, ToolNames
from engine.retrieval.settings import RetrieverPlan

_WORDS = 0.23
_NAME = 0.046
_MEANING = 0.42
# A tool with more APIs matches more words by chance. The fit saw few tools of more than ten.
_TOOL_SIZE, _MAX_TOOL_SIZE = 0.48, 10
_CANDIDATES = 50
_BATCH = 64
_RERANKED = 10
_RERANKER_WEIGHT = 0.2


class Fusion:
    def __init__(self, documents: Sequence[Document], index: VectorIndex, options: RetrieverPlan) -> None:
        self._lexical_weight, self._dense_weight = options.lexical_weight, options.dense_weight
        tools: dict[tuple[str, ...], int] = {}
        self._tool_of = np.array([tools.setdefault(document.key[:2], len(tools)) for document in documents])
        sizes = np.minimum(np.bincount(self._tool_of), _MAX_TOOL_SIZE)
        self._crowding = (_TOOL_SIZE * np.log(sizes / sizes.min())).astype(np.float32)
        self._lexicon = Lexicon(documents, self._tool_of)
        self._index = index
        self._tool_vectors = unit_sums(index.vectors, self._tool_of)

    def score(
        self, parts: Sequence[str], vectors: np.ndarray, count: int, excluded: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The places of at least `count` documents, if so many are not excluded, and their scores from 0 to 1.

        The first of `vectors` is the whole question's, and the others are those of its parts.
        """
        words, names, tools = self._lexicon.scores(parts)
        context = (_WORDS * tools - self._crowding)[self._tool_of]
        lexical = self._lexical_weight * (_WORDS * words + _NAME * names + context)
        lexical[:, excluded] = -np.inf
        depth = min(max(count, _CANDIDATES), len(context))
        by_words = np.argpartition(-lexical, depth - 1, axis=1)[:, :depth]
        by_meaning = self._index.nearest(vectors, depth + len(excluded))
        places = np.setdiff1d(np.concatenate([by_words, by_meaning], axis=None), excluded)
        if not len(places):
            return places, np.empty(0)
        meaning = cosines(vectors[1:], self._index.vectors[places])
        meaning += cosines(vectors[:1], self._tool_vectors[self._tool_of[places]])
        evidence = lexical[:, places] + self._dense_weight * _MEANING * meaning / self._index.spread(vectors)
        votes = log_softmax(evidence.astype(np.float64), axis=1).max(axis=0)
        # Sorted as logarithms, since under a heavy weight most shares round to zero.
        order = np.argsort(-votes, kind="stable")
        return places[order], np.exp(votes[order])


class Searcher:
    """`vectors` has a row for each document. Any thread may search; they take turns."""

    def __init__(
        self, documents: Sequence[Document], vectors: np.ndarray, options: RetrieverPlan, encoder: Encoder
    ) -> None:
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
        asked = [[lookup.question, *(parts(lookup.question) if self._fusion else ())] for lookup in lookups]
        distinct = list(dict.fromkeys(text for texts in asked for text in texts))
        with self._turn:
            encoded = dict(zip(distinct, self._encoder.questions(distinct), strict=True))
            return [
                self._hits(lookup, texts[1:], np.stack([encoded[text] for text in texts]))
                for lookup, texts in zip(lookups, asked, strict=True)
            ]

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
            scores = cosines(vectors, self._index.vectors[places])[0]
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
