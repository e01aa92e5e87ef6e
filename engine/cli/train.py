"""`toolgrove train` fine-tunes a model, `rl` trains it on rewards, and `tune` sweeps settings and tests the best."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from engine.api import rl, train, tune
from engine.cli.flags import Arguments, add_command, add_flag, flag_values, require_flags
from engine.core.terminal import note
from engine.inference.plan import Settings
from engine.reinforcement.settings import RlSettings
from engine.training.settings import TrainSettings
from engine.tuning.trials import Tuned


def register(commands: Any) -> None:
    about = "fine-tune a model on rows (SFT) or preference pairs (DPO), and export it for infer"
    add_command(commands, "train", about, _train, TrainSettings, valued_switches=True)
    about = "train a model on the rewards of its own attempts at tasks, and export the best for infer"
    add_command(commands, "rl", about, _rl, RlSettings)
    about = "sweep search, retrieval or training settings on one split, and test the best on another"
    names, usage = ("overwrite", "forget_calls", "ray_address"), "FILE --output FOLDER "
    parser = add_command(commands, "tune", about, _tune, Settings, names, usage=usage, config=False)
    parser.add_argument("sweep", metavar="FILE", help="the sweep, as YAML")
    add_flag(parser, "output", "a path or a URI; the same one resumes", aliases=["output_dir"], metavar="FOLDER")


def _train(arguments: Arguments) -> int:
    given = flag_values(arguments, TrainSettings)
    with redirect_stdout(sys.stderr):
        summary = train(config=arguments.config, **given).summary
    validation = "" if summary["eval_loss"] is None else f", validation loss {summary['eval_loss']:.4f}"
    note(f"{summary['steps']} steps in {summary['seconds']:.0f} s: loss {summary['loss']:.4f}{validation}")
    note(f"Model: {summary['folder']}")
    if arguments.json:
        print(json.dumps(summary))
    return 0


def _rl(arguments: Arguments) -> int:
    with redirect_stdout(sys.stderr):
        summary = rl(config=arguments.config, **flag_values(arguments, RlSettings)).summary
    note("{steps} steps in {seconds:.0f} s: {updates} updates, {total_tokens:,} tokens generated".format_map(summary))
    if summary["eval_reward"] is not None:
        note("Held-out reward: {first_eval_reward:.3f} at the start, {eval_reward:.3f} at best".format_map(summary))
        if summary["eval_reward"] <= summary["first_eval_reward"]:
            note("No step did better than the starting model")
    note("Model, as of step {best_step}: {folder}".format_map(summary))
    if arguments.json:
        print(json.dumps(summary))
    return 0


def _tune(arguments: Arguments) -> int:
    require_flags(arguments, "output")
    with redirect_stdout(sys.stderr):
        tuned = tune(arguments.sweep, output_dir=arguments.output, **flag_values(arguments, Settings))
        _print(tuned)
    if arguments.json:
        print(json.dumps(tuned.summary))
    return 0 if tuned.ok else 1


def _print(tuned: Tuned) -> None:
    table = Table("Trial", "Status", "Queries", "Pass rate", "Win rate", "Tokens")
    for trial in tuned.trials:
        last = trial.measures[-1] if trial.measures else None
        cells = (
            "{queries} {pass_rate:.1f} {win_rate:.1f} {tokens:,.0f}".format_map(asdict(last)).split() if last else []
        )
        table.add_row(Text(trial.label), "best" if trial == tuned.best else trial.status, *cells)
    Console().print(table)
    for row in tuned.test.rows:
        if rate := row.overall.pass_rate:
            span = f"{rate.value:.1f}% ({rate.low:.1f} to {rate.high:.1f})"
            print(f"On the test split, {row.name}: {span}, {row.spend.tokens or 0:,.0f} tokens a query")
    for gain in filter(None, (comparison.difference for comparison in tuned.test.comparisons)):
        print(f"Gain: {gain.value:+.1f} points (paired 95% interval {gain.low:+.1f} to {gain.high:+.1f})")
    note(f"Settings: {tuned.folder}/infer.yaml", f"Chart: {tuned.folder}/tune/report.html")
