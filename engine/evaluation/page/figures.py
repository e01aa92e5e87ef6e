"""What tables and charts share: the runs' order and marks, the metrics' names, and how a number is written."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from engine.evaluation.results import Rate, Results, Row, Score

#: The style sheet has so many. A run's number tells it apart when they repeat, or cannot be seen.
COLOURS = 10
_TITLES = {"sopr": "SoPR", "sowr": "SoWR", "fac": "FAC", "tooleval_pass_rate": "ToolEval pass rate"}


@dataclass(frozen=True, slots=True)
class Run:
    """`undecided_pairs` makes its win rate a floor, as undecided attempts do its pass rate."""

    number: int
    row: Row
    undecided_pairs: bool = False

    @property
    def colour(self) -> str:
        return f"c{(self.number - 1) % COLOURS}"

    @property
    def pieces(self) -> list[str]:
        """Its name, cut where a line may break."""
        return re.split(r"(?<=[_/])", self.row.name)

    def score(self, subset: str | None = None) -> Score | None:
        return self.row.overall if subset is None else self.row.subsets.get(subset)


@dataclass(frozen=True, slots=True)
class Metric:
    key: str

    @property
    def title(self) -> str:
        return _TITLES.get(self.key) or (self.key if self.key.startswith(("pass@", "pass^")) else words(self.key))

    def of(self, score: Score | None) -> Rate | None:
        if score is None:
            return None
        return {"pass_rate": score.pass_rate, "win_rate": score.win_rate, **score.rates}.get(self.key)

    def text(self, run: Run, subset: str | None = None) -> str:
        score = run.score(subset)
        if score is None or (rate := self.of(score)) is None:
            return UNKNOWN
        floor = run.undecided_pairs if self.key in ("win_rate", "sowr") else score.tally.undecided
        return f"{'≥ ' if floor else ''}{rate.value:.1f}"


PASS_RATE, WIN_RATE = Metric("pass_rate"), Metric("win_rate")
UNKNOWN = "\N{EN DASH}"


def ranked(results: Results) -> list[Run]:
    """By pass rate and then by win rate, with unknown ones last."""

    def standing(row: Row) -> list[float]:
        return [-rate.value if rate else 1 for rate in (row.overall.pass_rate, row.overall.win_rate)]

    undecided = {comparison.run for comparison in results.comparisons if comparison.undecided}
    rows = sorted(results.rows, key=standing)
    return [Run(number, row, row.name in undecided) for number, row in enumerate(rows, 1)]


def metrics(scores: Iterable[Score]) -> list[Metric]:
    """Those that any of the scores has."""
    listed = list(scores)
    candidates = (PASS_RATE, WIN_RATE, *(Metric(key) for score in listed for key in score.rates))
    return [metric for metric in dict.fromkeys(candidates) if any(map(metric.of, listed))]


def words(key: str) -> str:
    return (key[:1].upper() + key[1:]).replace("_", " ")


def interval(rate: Rate | None, form: str = ".1f") -> str:
    if rate is None or rate.low is None or rate.high is None:
        return ""
    return f"{rate.low:{form}} to {rate.high:{form}}"


def amount(value: float | None) -> str:
    """Whole numbers from 100 up, and three significant digits below."""
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
