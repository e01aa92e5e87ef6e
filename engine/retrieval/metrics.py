"""How good a ranking is, with binary relevance; and 95% intervals over queries."""

import math
from collections.abc import Collection, Hashable, Sequence

import numpy as np
import scipy.stats

Ranked = Sequence[Hashable]
Relevant = Collection[Hashable]

_RESAMPLES = 2000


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
