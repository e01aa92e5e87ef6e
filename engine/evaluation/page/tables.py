"""The page's sortable tables: one line for each run. A column that no run has a value for is left out."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from engine.evaluation.page.figures import PASS_RATE, UNKNOWN, WIN_RATE, Metric, Run, amount, interval, metrics, words
from engine.evaluation.results import Comparison, Rate, Results, Row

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
    lines: list[tuple[Run, str, list[Cell]]]


def leaderboard(runs: Sequence[Run], results: Results) -> Table:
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
    columns: list[tuple[str, Callable[[Run], Cell]]] = [(f"{m.title}, %", cell) for m, cell in rates.items()]
    columns.insert(sum(metric in rates for metric in (PASS_RATE, WIN_RATE)), ("Solved", _solved))
    columns += [(words(key), partial(_mean, key)) for key in dict.fromkeys(k for s in overall for k in s.means)]
    return _table(((run, remark(run.row), run) for run in runs), columns)


def subsets(runs: Sequence[Run], names: Sequence[str], metric: Metric) -> Table:
    lines = ((run, "", run) for run in runs if any(map(metric.of, run.row.subsets.values())))
    return _table(lines, [(name, partial(_rate, metric, subset=name)) for name in names])


def spending(runs: Sequence[Run]) -> Table:
    def cell(key: str, row: Row) -> Cell:
        return _amount(getattr(row.spend, key))

    lines = ((run, "", run.row) for run in runs if not run.row.imported)
    return _table(lines, [(title, partial(cell, key)) for key, title in _SPENDING.items()])


def comparisons(runs: Sequence[Run], compared: Sequence[Comparison]) -> Table:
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


def _table(lines: Iterable[tuple[Run, str, T]], columns: Sequence[tuple[str, Callable[[T], Cell]]]) -> Table:
    filled = [(run, remark, [cell(item) for _, cell in columns]) for run, remark, item in lines]
    kept = [i for i in range(len(columns)) if any(cells[i].value is not None for _, _, cells in filled)]
    return Table([columns[i][0] for i in kept], [(run, text, [cells[i] for i in kept]) for run, text, cells in filled])


def _rate(metric: Metric, run: Run, *, subset: str | None = None, drawn: bool = False) -> Cell:
    rate = metric.of(run.score(subset))
    return Cell(metric.text(run, subset), rate.value, interval(rate), rate if drawn else None) if rate else Cell()


def _solved(run: Run) -> Cell:
    tally = run.row.overall.tally
    apart = {"unsure": tally.unsure, "missing": tally.missing, "failed": tally.failed, "unjudged": tally.judge_errors}
    note = ", ".join(f"{count:,} {name}" for name, count in apart.items() if count)
    return Cell(f"{tally.solved:,} of {tally.total:,}", tally.solved, note) if tally.total else Cell()


def _mean(key: str, run: Run) -> Cell:
    return _amount(run.row.overall.means.get(key))


def _amount(value: float | None) -> Cell:
    return Cell(amount(value), value)
