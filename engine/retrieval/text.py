"""Cut text into what is matched: a question into its requests, and anything into stems and letter runs."""

import math
import re
import threading
from functools import lru_cache

import Stemmer
from bm25s.stopwords import STOPWORDS_EN_PLUS

from engine.retrieval.documents import spaced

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
