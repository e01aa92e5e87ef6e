"""From votes to outcomes and rates, with their intervals and paired tests. Nothing here is left to chance."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import NormalDist, fmean, pstdev

from engine.evaluation.results import Outcome, Preference, Rate, Tally
from engine.toolbench.verdict_files import JUDGE_ERROR, SOLVABLE, SOLVED, UNSOLVABLE, UNSOLVED, UNSURE, Ballot, Votes

Subsets = Iterable[Sequence[float]]
_Z = NormalDist().inv_cdf(0.975)
# A few queries with like scores are no proof of a small variance, so each subset counts this many more
# that vary as much as scores can.
_DOUBT = 1
_MAX_EXACT = 500
_GRID = 240
#: A query's score in each repeat, with None where an outage or a judge error left it open.
Scores = Sequence[float | None]
WORTH = {SOLVED: 1.0, UNSURE: 0.5, UNSOLVED: 0.0}
PASSED: dict[Outcome, float | None] = {
    "solved": 1.0,
    "unsolved": 0.0,
    "unsure": 0.0,
    "missing": 0.0,
    "failed": None,
    "judge_error": None,
}
WON: dict[Preference, float | None] = {"win": 1.0, "tie": 0.5, "loss": 0.0, "undecided": None}
WON_OUTRIGHT: dict[Preference, float | None] = WON | {"tie": 0.0}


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


def outcome(votes: Votes) -> Outcome:
    """More than half of the rounds decide. Without that it is unsure, or a judge error if a round had one."""
    if votes.outage:
        return "failed"
    counts, half = Counter(votes.statuses), len(votes.statuses) / 2
    if counts[SOLVED] > half:
        return "solved"
    if counts[UNSOLVED] > half:
        return "unsolved"
    return "judge_error" if counts[JUDGE_ERROR] and counts[UNSURE] <= half else "unsure"


def preference(ballot: Ballot) -> Preference:
    """More votes win, unless the rounds without one could change that."""
    lead = sum(2 * share - 1 for share in ballot.shares if share is not None)
    lacking = ballot.shares.count(None)
    if abs(lead) > lacking + 1e-9:
        return "win" if lead > 0 else "loss"
    return "undecided" if lacking or not ballot.shares else "tie"


def tally(outcomes: Iterable[Outcome]) -> Tally:
    counts: Counter[str] = Counter(outcomes)
    return Tally(judge_errors=counts.pop("judge_error", 0), **counts)


def soft_score(votes: Votes) -> float | None:
    """A query's share of SoPR: 1 for Solved and a half for Unsure, over the rounds that have a vote."""
    worths = [WORTH[status] for status in votes.statuses if status in WORTH]
    return fmean(worths) if worths else None


def soft_spread(all_votes: Sequence[Votes], total: int) -> float:
    """SoPR's deviation over the rounds, in points. In a round without its vote, a query has its own mean."""

    def worth(votes: Votes, round: int) -> float:
        status = votes.statuses[round] if round < len(votes.statuses) else JUDGE_ERROR
        return WORTH.get(status, soft_score(votes) or 0.0)

    rounds = range(max((len(votes.statuses) for votes in all_votes), default=1))
    return 100 * pstdev(sum(worth(votes, round) for votes in all_votes) / total for round in rounds)


def tooleval_chance(votes: Votes) -> float | None:
    """The chance that ToolEval passes the query, with every toss of its coins worked out."""
    if votes.passed is not None:
        return float(votes.passed)
    passes = [1.0]
    for round, status in enumerate(votes.statuses):
        task = votes.solvable[round] if round < len(votes.solvable) else SOLVABLE
        if JUDGE_ERROR in (status, task):
            return None
        if status == SOLVED or task == UNSOLVABLE:
            chance = 1.0
        else:
            chance = 0.0 if (status, task) == (UNSOLVED, SOLVABLE) else 0.5
        passes = [(1 - chance) * a + chance * b for a, b in zip([*passes, 0.0], [0.0, *passes], strict=True)]
    return sum(passes[(len(votes.statuses) + 1) // 2 :])


def floor_rate(subsets: Sequence[Sequence[Scores]]) -> Rate | None:
    """The rate with every open score as 0, and an interval that reaches up to their all being 1.

    None where that would say nothing of the run: most scores are open, or some are and none of the rest is 1.
    """

    def filled(value: float) -> Rate | None:
        return rate([fmean(value if s is None else s for s in query) for query in queries] for queries in subsets)

    scores = [score for queries in subsets for query in queries for score in query]
    lacking = scores.count(None)
    if not lacking:
        return filled(0)
    floor, ceiling = filled(0), filled(1)
    if not (floor and ceiling and 1 in scores) or lacking > len(scores) / 2:
        return None
    return replace(floor, high=ceiling.high)
