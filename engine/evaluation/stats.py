"""Intervals and tests over queries. A query's score lies in [0, 1], and subsets weigh equally in a mean."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean

from engine.evaluation.results import Rate

Subsets = Iterable[Sequence[float]]

_Z = NormalDist().inv_cdf(0.975)
# A few queries with like scores are no proof of a small variance, so each subset counts this many more
# that vary as much as scores can.
_DOUBT = 1
_MAX_EXACT = 500
_GRID = 240


def rate(subsets: Subsets) -> Rate | None:
    """The mean of the subsets' means, with Wilson's interval at the effective sample size.

    For one subset of zeros and ones this is the plain Wilson interval. A query's repeats go in as one mean score.
    """
    filled = [scores for scores in subsets if scores]
    if not filled:
        return None
    means = [fmean(scores) for scores in filled]
    mean = fmean(means)
    widest = mean * (1 - mean)

    def weight(scores: Sequence[float], centre: float) -> float:
        squares = math.fsum((score - centre) ** 2 for score in scores)
        return (squares / widest + _DOUBT) / (len(scores) + _DOUBT) if widest else 1

    size = len(filled) ** 2 / sum(weight(s, centre) / len(s) for s, centre in zip(filled, means, strict=True))
    return _wilson(mean, size)


def pooled_rate(groups: Sequence[Sequence[float]]) -> Rate:
    """The mean of all scores, where those of one group, such as several answers to one query, may go together."""
    count = sum(map(len, groups))
    mean = math.fsum(score for group in groups for score in group) / count
    alike = sum(len(group) ** 2 for group in groups)
    spread = math.fsum((sum(group) - mean * len(group)) ** 2 for group in groups)
    return _wilson(mean, count**2 / (max(spread / (mean * (1 - mean)), count) if 0 < mean < 1 else alike))


def _wilson(mean: float, size: float) -> Rate:
    pull = _Z**2 / size
    middle = (mean + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    return Rate(100 * mean, 100 * min(max(middle - reach, 0), mean), 100 * max(min(middle + reach, 1), mean))


def difference(subsets: Subsets) -> Rate | None:
    """As `rate`, for the paired differences of two runs' scores. It excludes zero exactly when the paired test does.

    Where the two would disagree, the end that is nearer zero is the test's own, by Miettinen's test-based limit.
    """
    subsets = list(subsets)
    halved = rate([(change + 1) / 2 for change in changes] for changes in subsets)
    if halved is None or halved.low is None or halved.high is None:
        return None
    value, low, high = (2 * number - 100 for number in (halved.value, halved.low, halved.high))
    p = paired_p_value(subsets)
    if (low > 0 or high < 0) != (p < 0.05):
        near = value * (1 - _Z / max(-NormalDist().inv_cdf(max(p, 1e-300) / 2), 1))
        low, high = (near, high) if value > 0 else (low, near)
    return Rate(value, low, high)


def paired_p_value(subsets: Subsets) -> float:
    """The chance of a mean difference this large if each query's could as well have the other sign.

    For one subset of passes and fails this is McNemar's exact test. Past 500 differences it is the normal
    approximation.
    """
    import numpy as np

    weighted = [change / len(changes) for changes in subsets for change in changes if change]
    if len(weighted) > _MAX_EXACT:
        return 2 * NormalDist().cdf(-abs(math.fsum(weighted)) / math.hypot(*weighted))
    unit = max(map(abs, weighted), default=1) / _GRID
    steps = [round(change / unit) for change in weighted]
    common = math.gcd(*steps) or 1
    chances = np.ones(1)
    for step in steps:
        size = abs(step) // common
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    smaller = min(sum(step for step in steps if step > 0), -sum(step for step in steps if step < 0))
    return min(2 * float(chances[: smaller // common + 1].sum()), 1.0)


def pass_at(k: int, solved: int, repeats: int) -> float:
    """The chance that at least one of k attempts, drawn from these, is solved."""
    return 1 - math.comb(repeats - solved, k) / math.comb(repeats, k)


def pass_all(k: int, solved: int, repeats: int) -> float:
    """The chance that all k are."""
    return math.comb(solved, k) / math.comb(repeats, k)


def kappa(pairs: Sequence[tuple[str, str]]) -> float | None:
    """Cohen's kappa. None if both sides always say the same one thing."""
    first, second = Counter(a for a, _ in pairs), Counter(b for _, b in pairs)
    by_chance = sum(count * second[label] for label, count in first.items()) / len(pairs) ** 2
    return (fmean(a == b for a, b in pairs) - by_chance) / (1 - by_chance) if by_chance < 1 else None
