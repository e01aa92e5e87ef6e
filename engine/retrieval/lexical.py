"""Match a question by its words: cut text into requests, stems and letter runs, and score them with BM25."""

import math
import re
import threading
from collections.abc import Iterable, Sequence
from functools import lru_cache

import bm25s
import numpy as np
import scipy.sparse
import Stemmer
from bm25s.stopwords import STOPWORDS_EN_PLUS

from engine.retrieval.documents import Document, spaced

MAX_PARTS = 16
# Chinese and Japanese are written without spaces, so each of their characters is a word.
_UNSPACED = r"\u3040-\u30ff\u4e00-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]{{2,}}")
# The words of asking say nothing of the need, and in a small corpus they would pass for rare.
_ASKING = ("also", "could", "fetch", "get", "give", "need", "please", "provide", "retrieve", "want", "would")
_STOP_WORDS = frozenset((*STOPWORDS_EN_PLUS, *_ASKING))
_NEXT_REQUEST = re.compile(
    r"(?<=[.?!]) (?=[A-Z])|(?<=[?!;]) |(?<=[\u3002\uff01\uff1f])"
    r"|,? (?:and|as well as|along with) (?=(?:also|then|I|the|a|an|get|fetch|provide|retrieve|check|find|give|show)\b)"
)
_RUN = 4
_stemmer = Stemmer.Stemmer("english")
_stemming = threading.Lock()
_MAX_FIELD = 2000
_MAX_EXAMPLE = 100
# BM25 weighs a word by how rare it is, and in a handful of APIs none can look rare. They are scaled up to so many.
_FEW_APIS = 100


def stems(text: str) -> list[str]:
    return [_stem(word) for word in _WORD.findall(spaced(text).lower()) if word not in _STOP_WORDS]


@lru_cache(1 << 16)
def _stem(word: str) -> str:
    with _stemming:
        return _stemmer.stemWord(word)


def letter_runs(text: str) -> list[str]:
    """Every four letters in a row. They match names that are run together or misspelt."""
    line = " " + " ".join(re.findall(r"\w+", text.lower())) + " "
    return [line[start : start + _RUN] for start in range(len(line) - _RUN + 1)]


def parts(question: str) -> list[str]:
    """The sentences and clauses of a question, each of which may need its own API. Never empty."""
    question = " ".join(question.split())
    found: list[str] = []
    for piece in filter(None, _NEXT_REQUEST.split(question)):
        if found and piece.isascii() and " " not in piece:
            found[-1] += f" {piece}"
        else:
            found.append(piece)
    size = math.ceil(len(found) / MAX_PARTS) or 1
    return [" ".join(found[start : start + size]) for start in range(0, len(found), size)] or [question]


class Bm25:
    """Scores many queries in one sparse product. A term counts once, however often a query repeats it."""

    def __init__(self, documents: Sequence[list[str]], k1: float) -> None:
        self._columns: dict[str, int] = {}
        self._weights = scipy.sparse.csr_array((0, len(documents)), dtype=np.float32)
        if any(documents):
            index = bm25s.BM25(k1=k1)
            index.index(documents, create_empty_token=False, show_progress=False)
            self._columns = index.vocab_dict
            arrays = (index.scores["data"], index.scores["indices"], index.scores["indptr"])
            self._weights = scipy.sparse.csr_array(arrays, shape=(len(self._columns), len(documents)))

    def knows(self, term: str) -> bool:
        return term in self._columns

    def scores(self, queries: Sequence[Iterable[str]]) -> np.ndarray:
        """One row for each query, and one column for each document."""
        rows = [{self._columns[term] for term in query if term in self._columns} for query in queries]
        terms = sorted(set().union(*rows))
        present = np.array([[term in row for row in rows] for term in terms], np.float32).reshape(-1, len(rows))
        return (self._weights[terms].T @ present).T


class Lexicon:
    def __init__(self, documents: Sequence[Document], tool_of: np.ndarray) -> None:
        terms = [_terms(document) for document in documents]
        tools: list[list[str]] = [[] for _ in range(tool_of.max() + 1)]
        for tool, own in zip(tool_of, terms, strict=True):
            tools[tool] += own
        self._scale = max(math.log1p(_FEW_APIS) / math.log1p(len(documents)), 1)
        self._words = Bm25(terms, k1=1.2)
        self._tools = Bm25(tools, k1=2.5)
        self._names = Bm25([letter_runs(spaced(" ".join(document.label))) for document in documents], k1=1.2)

    def scores(self, parts: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each part against each API's words and against its name, and all parts against each tool.

        The scores are scaled by the share of the question's words that the corpus has. Where that is low, the question
        is put in other words than the docs, and a word that does match may do so by chance.
        """
        words = [stems(part) for part in parts]
        asked = set().union(*words)
        trust = self._scale * (sum(map(self._words.knows, asked)) + 0.5) / (len(asked) + 1)
        return (
            trust * self._words.scores(words),
            trust * self._names.scores([letter_runs(part) for part in parts]),
            trust * self._tools.scores([asked])[0],
        )


def _terms(document: Document) -> list[str]:
    """A field is repeated to weigh more. Example values count, since a question often holds one like them."""
    api, parameters = document.api, document.parameters
    fields = (
        (3, api.tool_name),
        (3, api.api_name),
        (2, api.api_description),
        (2, " ".join(parameter.name for parameter in parameters)),
        (1, api.category_name),
        (1, api.tool_description),
        (1, " ".join(parameter.description for parameter in parameters)),
        (1, " ".join(str(parameter.default or "")[:_MAX_EXAMPLE] for parameter in parameters)),
        (1, " ".join(document.result_keys())),
        (1, " ".join(document.likely_queries)),
    )
    return [term for weight, text in fields if text for term in stems(text[:_MAX_FIELD]) * weight]


def plain_bm25(documents: Sequence[Document], questions: Sequence[str], top_k: int) -> list[list[Document]]:
    """The baseline: bm25s as it comes, with stop words and stemming, over names, description and parameter names."""
    texts = [
        " ".join([*d.key, d.api.api_description or "", *(parameter.name for parameter in d.parameters)])
        for d in documents
    ]

    def tokens(lines: Sequence[str]) -> list[list[str]]:
        stemmer = Stemmer.Stemmer("english")
        return bm25s.tokenize(list(lines), stopwords="en", stemmer=stemmer, return_ids=False, show_progress=False)

    if not any(terms := tokens(texts)):
        return [list(documents[:top_k]) for _ in questions]
    index = bm25s.BM25()
    index.index(terms, show_progress=False)
    found = index.retrieve(tokens(questions), k=min(top_k, len(documents)), show_progress=False)
    return [[documents[place] for place in places] for places in found.documents]
