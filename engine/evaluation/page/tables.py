"""The page's numbers and sortable tables. A column that no run has a value for is left out."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from engine.evaluation.results import Comparison, Rate, Results, Row, Score

#: The style sheet has so many. A run's number tells it apart when they repeat, or cannot be seen.
COLOURS = 10
_TITLES = {"sopr": "SoPR", "sowr": "SoWR", "fac": "FAC", "tooleval_pass_rate": "ToolEval pass rate"}
UNKNOWN = "\N{EN DASH}"
T = TypeVar("T")
_SPENDING = {
    "tokens": "Tokens",
    "prompt_tokens": "Prompt",
    "completion_tokens": "Generated",
    "model_calls": "Model calls",
    "tool_calls": "Tool calls",
    "seconds": "Seconds",
    "cost": "Cost",
    "invented_rate": "Invented tools, %",
    "malformed_rate": "Malformed, %",
}


@dataclass(frozen=True, slots=True)
class RunStyle:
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

    def text(self, run: RunStyle, subset: str | None = None) -> str:
        score = run.score(subset)
        if score is None or (rate := self.of(score)) is None:
            return UNKNOWN
        floor = run.undecided_pairs if self.key in ("win_rate", "sowr") else score.tally.undecided
        return f"{'≥ ' if floor else ''}{rate.value:.1f}"


PASS_RATE, WIN_RATE = Metric("pass_rate"), Metric("win_rate")


def ranked(results: Results) -> list[RunStyle]:
    """By pass rate and then by win rate, with unknown ones last."""

    def standing(row: Row) -> list[float]:
        return [-rate.value if rate else 1 for rate in (row.overall.pass_rate, row.overall.win_rate)]

    undecided = {comparison.run for comparison in results.comparisons if comparison.undecided}
    rows = sorted(results.rows, key=standing)
    return [RunStyle(number, row, row.name in undecided) for number, row in enumerate(rows, 1)]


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


@dataclass(frozen=True, slots=True)
class Cell:
    """Lines sort by `value`. `span` is drawn on a scale from 0 to 100, whose middle is marked if it is `centred`."""

    text: str = UNKNOWN
    value: float | None = None
    note: str = ""
    span: Rate | None = None
    centred: bool = False


@dataclass(frozen=True, slots=True)
class Table:
    """Each line is a run, a remark on it, and its cells."""

    titles: list[str]
    lines: list[tuple[RunStyle, str, list[Cell]]]


def leaderboard(runs: Sequence[RunStyle], results: Results) -> Table:
    overall = [run.row.overall for run in runs]
    several_judges = len({run.row.judge for run in runs if not run.row.imported}) > 1

    def remark(row: Row) -> str:
        remarks = {
            "reference": row.name == results.reference,
            "imported": row.imported,
            f"{len(row.subsets)} of {len(results.subsets)} subsets": 0 < len(row.subsets) < len(results.subsets),
            f"{row.repeats} repeats": row.repeats > 1,
            f"judge: {row.judge}": several_judges and not row.imported,
        }
        return " · ".join(text for text, applies in remarks.items() if applies)

    rates = {m: partial(_rate, m, drawn=m in (PASS_RATE, WIN_RATE)) for m in metrics(overall)}
    columns: list[tuple[str, Callable[[RunStyle], Cell]]] = [(f"{m.title}, %", cell) for m, cell in rates.items()]
    columns.insert(sum(metric in rates for metric in (PASS_RATE, WIN_RATE)), ("Solved", _solved))
    columns += [(words(key), partial(_mean, key)) for key in dict.fromkeys(k for s in overall for k in s.means)]
    return _table(((run, remark(run.row), run) for run in runs), columns)


def subsets(runs: Sequence[RunStyle], names: Sequence[str], metric: Metric) -> Table:
    lines = ((run, "", run) for run in runs if any(map(metric.of, run.row.subsets.values())))
    return _table(lines, [(name, partial(_rate, metric, subset=name)) for name in names])


def spending(runs: Sequence[RunStyle]) -> Table:
    def cell(key: str, row: Row) -> Cell:
        return _amount(getattr(row.spend, key))

    lines = ((run, "", run.row) for run in runs if not run.row.imported)
    return _table(lines, [(title, partial(cell, key)) for key, title in _SPENDING.items()])


def comparisons(runs: Sequence[RunStyle], compared: Sequence[Comparison]) -> Table:
    ends = [abs(end) for c in compared if (d := c.difference) for end in (d.value, d.low, d.high) if end]
    scale = 50 / max(ends, default=1)

    def difference(c: Comparison) -> Cell:
        if not (d := c.difference):
            return Cell()
        low, high = (None if end is None else 50 + end * scale for end in (d.low, d.high))
        return Cell(f"{d.value:+.1f}", d.value, interval(d, "+.1f"), Rate(50 + d.value * scale, low, high), True)

    def chance(c: Comparison) -> Cell:
        return Cell() if c.p_value is None else Cell("< 0.001" if c.p_value < 0.001 else f"{c.p_value:.3f}", c.p_value)

    def flips(c: Comparison) -> Cell:
        return (
            Cell() if c.flip_rate is None else Cell(f"{c.flip_rate:.1f}", c.flip_rate, f"of {c.judged_pairs:,} pairs")
        )

    columns: list[tuple[str, Callable[[Comparison], Cell]]] = [
        ("Pass rate difference", difference),
        ("p", chance),
        ("Queries", lambda c: _amount(c.queries)),
        ("Left out", lambda c: _amount(c.left_out)),
        ("Wins", lambda c: _amount(c.wins)),
        ("Ties", lambda c: _amount(c.ties)),
        ("Losses", lambda c: _amount(c.losses)),
        ("Undecided", lambda c: _amount(c.undecided)),
        ("Flips, %", flips),
    ]
    return _table(((run, "", c) for run in runs for c in compared if c.run == run.row.name), columns)


def _table(lines: Iterable[tuple[RunStyle, str, T]], columns: Sequence[tuple[str, Callable[[T], Cell]]]) -> Table:
    filled = [(run, remark, [cell(item) for _, cell in columns]) for run, remark, item in lines]
    kept = [i for i in range(len(columns)) if any(cells[i].value is not None for _, _, cells in filled)]
    return Table([columns[i][0] for i in kept], [(run, text, [cells[i] for i in kept]) for run, text, cells in filled])


def _rate(metric: Metric, run: RunStyle, *, subset: str | None = None, drawn: bool = False) -> Cell:
    rate = metric.of(run.score(subset))
    return Cell(metric.text(run, subset), rate.value, interval(rate), rate if drawn else None) if rate else Cell()


def _solved(run: RunStyle) -> Cell:
    tally = run.row.overall.tally
    apart = {"unsure": tally.unsure, "missing": tally.missing, "failed": tally.failed, "unjudged": tally.judge_errors}
    note = ", ".join(f"{count:,} {name}" for name, count in apart.items() if count)
    return Cell(f"{tally.solved:,} of {tally.total:,}", tally.solved, note) if tally.total else Cell()


def _mean(key: str, run: RunStyle) -> Cell:
    return _amount(run.row.overall.means.get(key))


def _amount(value: float | None) -> Cell:
    return Cell(amount(value), value)
