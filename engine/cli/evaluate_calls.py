"""`toolgrove evaluate calls`: the call accuracy of several models, side by side."""

import argparse
import asyncio
import datetime
import json
import sys
from contextlib import nullcontext, redirect_stdout
from typing import Any, get_args

from rich.console import Console
from rich.table import Table

from engine.cli.flags import add_command, add_settings, given_settings
from engine.cli.output import label
from engine.core.claims import claimed
from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.core.terminal import note
from engine.evaluation.calls.cases import (
    BUNDLED_CASES,
    BUNDLED_FUNCTIONS,
    KINDS,
    TODAY,
    CallCase,
    read_cases,
    read_functions,
)
from engine.evaluation.calls.contenders import contenders
from engine.evaluation.calls.files import write_results
from engine.evaluation.calls.running import evaluate_calls
from engine.runs.catalog import list_tools
from engine.runs.options import LOCAL, MODEL, REMOTE
from engine.runs.settings import FormatName, Settings, load_settings

_SETTINGS = [
    *(n for n in Settings.model_fields if Settings.note(n, "group") in (MODEL, LOCAL, REMOTE) and n != "today"),
    "tools",
    "limit",
    "seed",
    "max_parallel_calls",
    "num_thread",
]


def register(steps: Any) -> None:
    about = "check which calls models make for single questions, side by side"
    parser = add_command(steps, "calls", about, run)
    add = parser.add_argument
    add("--cases", metavar="FILE", help="{question, tool_calls} as JSON or JSON Lines (default: the bundled suite)")
    add("--functions", metavar="FILE", help="the function schemas for your cases")
    add("--today", dest="day", type=date, metavar="DATE", help=f"the date that models are told (default: {TODAY})")
    add("--models", metavar="FILE", help="a YAML file of names, each with a model's settings; flags are their defaults")
    add("--formats", nargs="+", choices=get_args(FormatName), default=(), help="run each model in each of these")
    add("--judge", metavar="FILE", help="a YAML file with the settings of a model that judges inexact arguments")
    add("--output", metavar="FOLDER", help="write every reply to calls.json, calls.csv and calls.parquet")
    add("--json", action="store_true", help="print only the summary, as JSON")
    add_settings(parser, _SETTINGS)


def date(text: str) -> datetime.date:
    return datetime.date.fromisoformat(text)


def run(arguments: argparse.Namespace) -> int:
    given = given_settings(arguments)
    shared = load_settings(given, arguments.config)
    today = arguments.day or shared.today or TODAY
    with redirect_stdout(sys.stderr):
        cases = _cases(arguments, shared, today)[: shared.limit]
    models = contenders(given, arguments.config, arguments.models, arguments.formats)
    judge = load_settings({}, arguments.judge) if arguments.judge else None
    folder = Folder(arguments.output) if arguments.output else None
    with claimed(folder) if folder else nullcontext(), redirect_stdout(sys.stderr):
        results = asyncio.run(evaluate_calls(cases, models, today, judge, lambda name: note(f"Asking {name}")))
        if folder:
            write_results(folder, results)
    summary = results.summary()
    if arguments.json:
        print(json.dumps(summary))
    else:
        Console().print(_table(summary["rows"]))
    for row in summary["rows"]:
        for cause, count in row["errors"].items():
            note(f"{row['name']}: {count} undecided: {cause}")
    if folder:
        note(f"Results: {folder.name}")
    return 0 if results.ok else 1


def _cases(arguments: argparse.Namespace, settings: Settings, today: datetime.date) -> list[CallCase]:
    if not arguments.cases:
        if arguments.functions or settings.tools or today != TODAY:
            raise InputError("--functions, --tools and --today need --cases: the bundled cases have their own")
        return read_cases(BUNDLED_CASES, read_functions(BUNDLED_FUNCTIONS))
    if arguments.functions and settings.tools:
        raise InputError("give --functions or --tools, not both")
    if arguments.functions:
        return read_cases(arguments.cases, read_functions(arguments.functions))
    return read_cases(arguments.cases, [binding.spec for binding in list_tools(settings)[1]])


def _table(rows: list[dict[str, Any]]) -> Table:
    """A column for each model, which keeps a long list of outcomes readable."""
    table = Table("")
    for row in rows:
        table.add_column(label(row["name"]), justify="right", overflow="fold")
    table.add_row("Accuracy, % (95% interval)", *map(_accuracy, rows), style="bold")
    if len(rows) > 1:
        table.add_row("Points over the first", *map(_difference, rows))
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


def _difference(row: dict[str, Any]) -> str:
    return f"{row['difference']['value']:+.1f} (p = {row['p_value']:.2g})" if row["difference"] else "-"
