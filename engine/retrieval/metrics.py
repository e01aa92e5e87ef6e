"""Measure rankings with binary relevance, and compare two retrievers with 95% intervals over queries."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.stats

from engine.retrieval.documents import Document
from engine.toolbench.corpus import Labelled

Ranked = Sequence[Hashable]
Relevant = Collection[Hashable]
_RESAMPLES = 2000
VERSION = 1
ALL = "all"
#: For each of two retrievers, the ranking of each query.
Rankings = Mapping[str, Sequence[Sequence[Document]]]


def ndcg(ranked: Ranked, relevant: Relevant, k: int) -> float:
    """The ideal ranking holds every relevant item, found or not. An item that is ranked twice gains once."""
    top = list(ranked[:k])
    gain = sum(1 / math.log2(top.index(item) + 2) for item in set(relevant) if item in top)
    return gain / sum(1 / math.log2(rank + 2) for rank in range(min(k, len(set(relevant)))))


def recall(ranked: Ranked, relevant: Relevant, k: int) -> float:
    return len(set(relevant).intersection(ranked[:k])) / len(set(relevant))


def measure(ranked: Ranked, relevant: Relevant, k: int) -> dict[str, float]:
    """Every metric of one query. `complete` is 1 if the first k hold all that it needs."""
    found = recall(ranked, relevant, k)
    gains = {f"ndcg@{depth}": ndcg(ranked, relevant, depth) for depth in (1, 3, 5)}
    return gains | {f"recall@{k}": found, f"complete@{k}": float(found == 1)}


def estimate(values: Sequence[float]) -> dict[str, float | None]:
    """The mean in points, with a seeded bootstrap's interval. Values that are all equal give no interval."""
    points = 100 * np.asarray(values)
    low = high = None
    if np.ptp(points) > 0:
        result = scipy.stats.bootstrap(
            (points,), np.mean, n_resamples=_RESAMPLES, batch=100, method="percentile", rng=0
        )
        low, high = (round(float(end), 2) for end in result.confidence_interval)
    return {"value": round(float(points.mean()), 2), "low": low, "high": high}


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
