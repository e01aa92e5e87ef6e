"""From votes to outcomes and rates. Nothing here is left to chance."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean, pstdev

from engine.evaluation import stats
from engine.evaluation.results import Outcome, Preference, Rate, Tally
from engine.toolbench.verdict_files import JUDGE_ERROR, SOLVABLE, SOLVED, UNSOLVABLE, UNSOLVED, UNSURE, Ballot, Votes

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
        return stats.rate([fmean(value if s is None else s for s in query) for query in queries] for queries in subsets)

    scores = [score for queries in subsets for query in queries for score in query]
    lacking = scores.count(None)
    if not lacking:
        return filled(0)
    floor, ceiling = filled(0), filled(1)
    if not (floor and ceiling and 1 in scores) or lacking > len(scores) / 2:
        return None
    return replace(floor, high=ceiling.high)
