"""`toolgrove tune`: sweep settings, and test the best."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from engine.cli.flags import add_command, add_flag
from engine.core.errors import InputError
from engine.core.terminal import note
from engine.distributed.tuning import tune
from engine.runs.settings import Settings
from engine.tuning.outcome import Tuned


def register(commands: Any) -> None:
    about = "sweep search, retrieval or training settings on one split, and test the best on another"
    parser = add_command(commands, "tune", about, run, "FILE --output_dir FOLDER [FLAG ...]")
    parser.add_argument("sweep", metavar="FILE", help="the sweep, as YAML")
    add_flag(parser, "output_dir", "a path or a URI; the same one resumes", metavar="FOLDER")
    add_flag(parser, "overwrite", "delete the folder's trials instead of resuming", action="store_true")
    add_flag(parser, "forget_calls", str(Settings.model_fields["forget_calls"].description), action="store_true")
    add_flag(parser, "json", "print the summary as JSON on stdout", action="store_true")
    add_flag(parser, "ray_address", str(Settings.model_fields["ray_address"].description), metavar="ADDRESS")


def run(given: argparse.Namespace) -> int:
    if not given.output_dir:
        raise InputError("--output_dir is needed")
    with redirect_stdout(sys.stderr):
        tuned = tune(
            given.sweep,
            output_dir=given.output_dir,
            overwrite=given.overwrite,
            forget_calls=given.forget_calls,
            ray_address=given.ray_address,
        )
        _print(tuned)
    if given.json:
        print(json.dumps(tuned.summary))
    return 0 if tuned.ok else 1


def _print(tuned: Tuned) -> None:
    table = Table("Trial", "Status", "Queries", "Pass rate", "Win rate", "Tokens")
    for trial in tuned.trials:
        cells = [
            cell
            for last in trial.measures[-1:]
            for cell in (str(last.queries), f"{last.pass_rate:.1f}", f"{last.win_rate:.1f}", f"{last.tokens:,.0f}")
        ]
        table.add_row(Text(trial.label), "best" if trial == tuned.best else trial.status, *cells)
    Console().print(table)
    for row in tuned.test.rows:
        if rate := row.overall.pass_rate:
            span = f"{rate.value:.1f}% ({rate.low:.1f} to {rate.high:.1f})"
            print(f"On the test split, {row.name}: {span}, {row.spend.tokens or 0:,.0f} tokens a query")
    for gain in filter(None, (comparison.difference for comparison in tuned.test.comparisons)):
        print(f"Gain: {gain.value:+.1f} points (paired 95% interval {gain.low:+.1f} to {gain.high:+.1f})")
    note(f"Settings: {tuned.folder}/infer.yaml", f"Chart: {tuned.folder}/tune/report.html")
