"""The results of an evaluation, and of a retriever, as tables for a terminal."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from engine.cli.output import label
from engine.core.terminal import note, printable
from engine.evaluation.calls.cases import KINDS
from engine.evaluation.results import Rate, Results, Row, Score

_UNKNOWN = "-"
_PIPED_WIDTH = 240


def print_results(results: Results, place: str, *, as_json: bool) -> int:
    """Tables on stdout, or with `as_json` on stderr beside the JSON. Returns the exit code."""
    console = Console(stderr=as_json, highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    for table in _tables(results):
        console.print(table)
    for line in _remarks(results):
        console.print(Text(printable(line)), soft_wrap=True)
    lines = [*(f"Warning: {warning}" for warning in results.warnings), f"Results: {place}"]
    note(*lines)
    if as_json:
        print(json.dumps(results.summary()))
    return 0 if results.ok else 1


def _tables(results: Results) -> Iterator[Table]:
    """Runs go down the first table and across the others, so that each fits a narrow terminal."""
    rows = [row for row in results.rows if not row.imported]
    yield _table(
        ("Run", "Pass rate (95%)", "Win rate (95%)", "Tokens"),
        (
            (row.name, _passes(row.overall), _win_rate(row, results), _number(row.spend.tokens, 0))
            for row in results.rows
        ),
    )
    if not rows:
        return
    names = [row.name for row in rows]
    if len(subsets := [subset for subset in results.subsets if any(subset in row.subsets for row in rows)]) > 1:
        yield _table(("Pass rate", *names), ((s, *(_passes(row.subsets.get(s)) for row in rows)) for s in subsets))
    cells = [dict(_details(row, results)) for row in rows]
    measures = dict.fromkeys(name for own in cells for name in own)
    lines = [(name, *(own.get(name, _UNKNOWN) for own in cells)) for name in measures]
    yield _table(("", *names), (line for line in lines if set(line[1:]) - {_UNKNOWN, "0"}))


def _details(row: Row, results: Results) -> Iterator[tuple[str, str]]:
    yield from ((name.replace("_", " "), str(count)) for name, count in asdict(row.overall.tally).items())
    for name, rate in row.overall.rates.items():
        floor = _has_open_pairs(row, results) if name == "sowr" else row.overall.tally.undecided
        yield name, ("≥ " if floor else "") + _rate(rate)
    yield from ((name, _number(mean, 2)) for name, mean in row.overall.means.items())
    spend = row.spend
    yield "invented calls, %", _number(spend.invented_rate, 1)
    yield "malformed replies, %", _number(spend.malformed_rate, 1)
    yield "model calls a query", _number(spend.model_calls, 1)
    yield "tool calls a query", _number(spend.tool_calls, 1)
    yield "seconds a query", _number(spend.seconds, 1)
    yield "cost a query", _number(spend.cost, 5)


def _remarks(results: Results) -> Iterator[str]:
    for c in results.comparisons:
        parts = []
        if c.difference and c.p_value is not None:
            parts.append(f"{_rate(c.difference, '+')} points over {c.queries} queries, p = {c.p_value:.2g}")
        if c.left_out:
            parts.append(f"{c.left_out} queries left out, as one of the two has no result for them")
        if c.wins + c.ties + c.losses + c.undecided:
            lacking = f", {c.undecided} undecided" if c.undecided else ""
            parts.append(f"{c.wins} won, {c.ties} tied, {c.losses} lost{lacking}")
        if c.flip_rate is not None:
            parts.append(f"the order flipped {c.flip_rate:.1f}% of {c.judged_pairs} judged pairs")
        yield f"{c.run} against {c.reference}: {'; '.join(parts) or 'undecided'}"
        yield c.sentence
    for a in results.agreements:
        yield (
            f"The judge agrees with {a.against} on {_rate(a.rate)}% of {a.answers} answers; "
            f"the commonest label would score {a.baseline:.1f}%; kappa {_number(a.kappa, 2)}"
        )
    if j := results.judging:
        cost = "" if j.cost is None else f", cost {j.cost:.4f}"
        yield (
            f"Judge: {j.judge}; {j.asked} calls, {j.reused} stored verdicts, {j.errors} errors, "
            f"{j.prompt_tokens + j.completion_tokens:,} tokens{cost}"
        )


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(label(title), justify="right" if index else "left", overflow="fold")
    for line in lines:
        table.add_row(*map(label, line))
    return table


def _passes(score: Score | None) -> str:
    if score is None or score.pass_rate is None:
        return _UNKNOWN
    return ("≥ " if score.tally.undecided else "") + _rate(score.pass_rate)


def _win_rate(row: Row, results: Results) -> str:
    if row.name == results.reference:
        return "reference"
    return ("≥ " if _has_open_pairs(row, results) and row.overall.win_rate else "") + _rate(row.overall.win_rate)


def _has_open_pairs(row: Row, results: Results) -> bool:
    return any(c.undecided for c in results.comparisons if c.run == row.name)


def _rate(rate: Rate | None, sign: str = "") -> str:
    if rate is None:
        return _UNKNOWN
    ends = "" if rate.low is None else f" [{rate.low:{sign}.1f}, {rate.high:{sign}.1f}]"
    return f"{rate.value:{sign}.1f}{ends}"


def _number(value: float | None, digits: int) -> str:
    return _UNKNOWN if value is None else f"{value:,.{digits}f}"


def print_comparison(title: str, subsets: dict[str, Any]) -> None:
    """Plain columns, so that nothing is cut in a narrow terminal or a job's log."""
    print(printable(title) + "; points, with 95% intervals")
    blocks = []
    for name, subset in subsets.items():
        rows = {key: figures for key, figures in subset.items() if key != "queries"}
        block = [[f"{printable(name)} ({subset['queries']})", *rows["difference"]]]
        for key, figures in rows.items():
            block.append([f"  {key}", *(_cell(each, "+" * (key == "difference")) for each in figures.values())])
        blocks.append(block)
    widths = [max(map(len, column)) for column in zip(*(row for block in blocks for row in block), strict=True)]
    for block in blocks:
        print()
        for row in block:
            print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _cell(figure: dict[str, Any], sign: str) -> str:
    value = f"{figure['value']:{sign}.1f}"
    return value if figure["low"] is None else f"{value} [{figure['low']:.1f}, {figure['high']:.1f}]"


def calls_table(rows: list[dict[str, Any]]) -> Table:
    """A column for each model, which keeps a long list of outcomes readable."""
    table = Table("")
    for row in rows:
        table.add_column(label(row["name"]), justify="right", overflow="fold")
    table.add_row("Accuracy, % (95% interval)", *map(_accuracy, rows), style="bold")
    if len(rows) > 1:
        gains = (f"{r['difference']['value']:+.1f} (p = {r['p_value']:.2g})" if r["difference"] else "-" for r in rows)
        table.add_row("Points over the first", *gains)
    table.add_section()
    for kind in filter(rows[0]["kinds"].get, KINDS):
        title = "No call is right" if kind == "none" else f"{kind.capitalize()} calls"
        table.add_row(title, *("{right} of {cases}".format_map(row["kinds"][kind]) for row in rows))
    table.add_section()
    for outcome in dict.fromkeys(outcome for row in rows for outcome in row["outcomes"]):
        table.add_row(outcome.replace("_", " "), *(str(row["outcomes"].get(outcome, 0)) for row in rows))
    return table


def _accuracy(row: dict[str, Any]) -> str:
    if row["accuracy"] is None:
        return "-"
    return ("≥ " if row["undecided"] else "") + "{value:.1f} ({low:.0f} to {high:.0f})".format_map(row["accuracy"])


def bfcl_table(summary: dict[str, Any]) -> Table:
    lines = []
    for name, each in summary["categories"].items():
        rate = _rate(None if each["accuracy"] is None else Rate(each["accuracy"], each["low"], each["high"]))
        floor = "≥ " if each["undecided"] and each["accuracy"] is not None else ""
        lines.append((name, floor + rate, "{right} of {cases}".format_map(each)))
    lines += [(name.replace("_", " "), _number(value, 1), "") for name, value in summary["columns"].items()]
    return _table(("BFCL", "Accuracy, % (95%)", "Right"), lines)
