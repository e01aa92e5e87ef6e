"""The charts' geometry. Places are percentages of the plot, so text keeps its size on any screen."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from engine.evaluation.page.tables import PASS_RATE, Metric, RunStyle, amount, interval, words
from engine.evaluation.results import Rate

#: The radar's own units: its centre is at the origin.
RADIUS = 100
_MIN_AXES = 3
#: Tokens that differ by more than this factor go on a logarithmic axis.
_MAX_LINEAR = 20


@dataclass(frozen=True, slots=True)
class Bar:
    """`cause` is set on a bar of failures."""

    run: RunStyle
    label: str
    span: Rate
    text: str
    note: str = ""
    cause: str = ""


@dataclass(frozen=True, slots=True)
class Radar:
    """`axes` are names with their ends. A shape's `outline` is a path that breaks where a subset is missing."""

    axes: list[tuple[str, float, float]]
    rings: list[tuple[int, str]]
    shapes: list[tuple[RunStyle, str, list[tuple[float, float]]]]


@dataclass(frozen=True, slots=True)
class Scatter:
    ticks: list[tuple[float, str]]
    logarithmic: bool
    points: list[tuple[float, Bar]]


def percent(place: float) -> str:
    return f"{min(max(place, 0), 100):.2f}%"


def subset_bars(runs: Sequence[RunStyle], names: Sequence[str], metric: Metric) -> dict[str, list[Bar]]:
    panels = {
        name: [
            Bar(run, run.row.name, rate, metric.text(run, name), interval(rate))
            for run in runs
            if (rate := metric.of(run.row.subsets.get(name)))
        ]
        for name in names
    }
    return {name: bars for name, bars in panels.items() if bars}


def failure_bars(runs: Sequence[RunStyle]) -> list[list[Bar]]:
    """One panel for each run. A bar is a share of all its attempts."""

    def panel(run: RunStyle) -> Iterator[Bar]:
        total = max(run.row.overall.tally.total, sum(run.row.failures.values()))
        for cause, count in Counter(run.row.failures).most_common():
            yield Bar(run, words(cause), Rate(100 * count / total), f"{count:,}", f"{count:,} of {total:,}", cause)

    return [list(panel(run)) for run in runs if any(run.row.failures.values())]


def radar(runs: Sequence[RunStyle], names: Sequence[str], metric: Metric) -> Radar | None:
    names = [name for name in names if any(metric.of(run.row.subsets.get(name)) for run in runs)]
    if len(names) < _MIN_AXES:
        return None

    def place(axis: int, value: float) -> tuple[float, float]:
        angle, reach = 2 * math.pi * axis / len(names), RADIUS * value / 100
        return round(reach * math.sin(angle), 1), round(-reach * math.cos(angle), 1)

    shapes = []
    for run in runs:
        rates = [metric.of(run.row.subsets.get(name)) for name in names]
        corners = [place(axis, rate.value) if rate else None for axis, rate in enumerate(rates)]
        if any(corners):
            shapes.append((run, _outline(corners), [corner for corner in corners if corner]))
    rings = [(level, _outline([place(axis, level) for axis in range(len(names))])) for level in (25, 50, 75, 100)]
    return Radar([(name, *place(axis, 100)) for axis, name in enumerate(names)], rings, shapes)


def _outline(corners: Sequence[tuple[float, float] | None]) -> str:
    if all(corners):
        return "M" + " ".join(f"{corner[0]},{corner[1]}" for corner in corners if corner) + "Z"
    sides = zip(corners, (*corners[1:], corners[0]), strict=True)
    return "".join(f"M{a[0]},{a[1]} {b[0]},{b[1]}" for a, b in sides if a and b)


def scatter(runs: Sequence[RunStyle]) -> Scatter | None:
    known = [(run, run.row.spend.tokens, run.row.overall.pass_rate) for run in runs]
    points = [(run, tokens, rate) for run, tokens, rate in known if tokens and rate]
    if not points:
        return None
    least, most = min(point[1] for point in points), max(point[1] for point in points)
    logarithmic = most > _MAX_LINEAR * least
    ticks = _decades(least, most) if logarithmic else _steps(most)
    measure = math.log if logarithmic else float

    def across(tokens: float) -> float:
        return round(100 * (measure(tokens) - measure(ticks[0])) / (measure(ticks[-1]) - measure(ticks[0])), 2)

    return Scatter(
        [(across(tick), _short(tick)) for tick in ticks],
        logarithmic,
        [
            (across(tokens), Bar(run, run.row.name, rate, PASS_RATE.text(run), amount(tokens)))
            for run, tokens, rate in points
        ],
    )


def _steps(most: float) -> list[float]:
    """Round numbers from zero to past `most`, at most six."""
    unit = 10.0 ** math.floor(math.log10(most / 5))
    step = next(factor * unit for factor in (1, 2, 5, 10, 20) if factor * unit * 5 > most)
    return [index * step for index in range(math.floor(most / step) + 2)]


def _decades(least: float, most: float) -> list[float]:
    return [10.0**power for power in range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)]


def _short(value: float) -> str:
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value / 1e3:g}k" if value >= 1e3 else f"{value:g}"
