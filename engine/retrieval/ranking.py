"""Fuse BM25 with embeddings. Each part of a question casts one vote, spread over the APIs that could serve it.

The evidence for an API, given a part, is a weighted sum; a softmax over APIs makes it a share of the vote. So a part
with one clear match puts that API near the top, and small talk, which matches many a little, lifts none. The weights
were fitted on StableToolBench's G1_instruction and G2_instruction alone.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax

from engine.retrieval.documents import Document
from engine.retrieval.lexical import Lexicon
from engine.retrieval.options import Options
from engine.retrieval.vectors import VectorIndex

_WORDS = 3.5
_NAME = 1.5
_MEANING = 0.6
_TOOL = 4.5
# A tool with more APIs matches more words by chance. The fit saw few tools of more than ten.
_TOOL_SIZE, _MAX_TOOL_SIZE = 0.65, 10
_TOOL_AFTER_VOTE = 0.28
_CANDIDATES = 50


class Fusion:
    def __init__(self, documents: Sequence[Document], index: VectorIndex, options: Options) -> None:
        self._lexical_weight, self._dense_weight = options.lexical_weight, options.dense_weight
        tools: dict[tuple[str, ...], int] = {}
        self._tool_of = np.array([tools.setdefault(document.key[:2], len(tools)) for document in documents])
        sizes = np.minimum(np.bincount(self._tool_of), _MAX_TOOL_SIZE)
        self._crowding = (_TOOL_SIZE * np.log(sizes / sizes.min())).astype(np.float32)
        self._lexicon = Lexicon(documents, self._tool_of)
        self._index = index

    def score(
        self, parts: Sequence[str], vectors: np.ndarray, count: int, excluded: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The places of at least `count` documents, if so many are not excluded, and their scores from 0 to 1."""
        words, names, tools = self._lexicon.scores(parts)
        context = (_TOOL * tools - self._crowding)[self._tool_of]
        lexical = self._lexical_weight * (_WORDS * words + _NAME * names + context)
        lexical[:, excluded] = -np.inf
        depth = min(max(count, _CANDIDATES), len(context))
        by_words = np.argpartition(-lexical, depth - 1, axis=1)[:, :depth]
        by_meaning = self._index.nearest(vectors, depth + len(excluded))
        places = np.setdiff1d(np.concatenate([by_words, by_meaning], axis=1), excluded)
        if not len(places):
            return places, np.empty(0)
        meaning = self._index.similarities(vectors, places) / self._index.spread(vectors)
        votes = log_softmax(lexical[:, places].astype(np.float64) + self._dense_weight * _MEANING * meaning, axis=1)
        return places, np.exp(votes.max(axis=0) + self._lexical_weight * _TOOL_AFTER_VOTE * (context[places] - _TOOL))
