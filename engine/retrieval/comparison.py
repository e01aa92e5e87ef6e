"""Compare two retrievers on the same queries, subset by subset."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine.retrieval.documents import Document
from engine.retrieval.metrics import estimate, measure
from engine.toolbench.relevance import Labelled

VERSION = 1
ALL = "all"

#: For each of two retrievers, the ranking of each query.
Rankings = Mapping[str, Sequence[Sequence[Document]]]


def compare(queries: Sequence[Labelled], rankings: Rankings, places: Sequence[int], k: int) -> dict[str, Any]:
    """Over the queries at `places`. `difference` is the first retriever less the second, paired by query."""
    scores = {
        name: [measure([document.label for document in found[at]], queries[at].relevant, k) for at in places]
        for name, found in rankings.items()
    }
    scores["difference"] = [{m: a[m] - b[m] for m in a} for a, b in zip(*scores.values(), strict=True)]
    return {"queries": len(places)} | {
        name: {metric: estimate([row[metric] for row in rows]) for metric in rows[0]} for name, rows in scores.items()
    }


def compare_subsets(queries: Sequence[Labelled], rankings: Rankings, k: int) -> dict[str, Any]:
    """With more than one subset, `all` pools their queries."""
    subsets: dict[str, list[int]] = {}
    for place, query in enumerate(queries):
        subsets.setdefault(query.subset, []).append(place)
    if len(subsets) > 1:
        subsets[ALL] = list(range(len(queries)))
    return {subset: compare(queries, rankings, places, k) for subset, places in subsets.items()}
