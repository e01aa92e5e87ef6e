"""`toolgrove evaluate`: from run folders to a report, with upstream's separate steps as subcommands."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from engine.cli import evaluate_calls, evaluate_steps
from engine.cli.evaluate_flags import add_flags, given_flags
from engine.cli.evaluate_table import print_results
from engine.core.folder import Folder
from engine.distributed.evaluation import evaluate
from engine.evaluation.commands import REPORT
from engine.evaluation.settings import OWN, load_evaluation

_DEFAULT = "report"


def register(commands: Any) -> None:
    about = "judge and compare runs, and write a report"
    parser = commands.add_parser("evaluate", help=about)
    steps = parser.add_subparsers(required=True, metavar="STEP")
    report = steps.add_parser(
        _DEFAULT,
        prog=parser.prog,
        description=about.capitalize() + ".",
        usage="%(prog)s RUN [RUN ...] [FLAG ...]\n       %(prog)s STEP [FLAG ...]",
    )
    report.add_argument(
        "runs", nargs="*", metavar="RUN", help="a run, answer files or converted answers; NAME=PATH names it"
    )
    add_flags(report, OWN)
    report.set_defaults(run=run)
    evaluate_steps.register(steps)
    evaluate_calls.register(steps)
    report.epilog = f"Steps, each with its own --help: {', '.join(name for name in steps.choices if name != _DEFAULT)}."
    parse = parser.parse_known_args

    def with_default_step(words: Sequence[str], namespace: Any = None) -> Any:
        return parse(words if words and words[0] in steps.choices else [_DEFAULT, *words], namespace)

    parser.parse_known_args = with_default_step


def run(arguments: argparse.Namespace) -> int:
    given = given_flags(arguments)
    # Whatever an evaluator prints must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        results = evaluate(arguments.runs, config=arguments.config, **given)
    folder = Folder(load_evaluation(given, arguments.config).output)
    return print_results(results, f"{folder.name}/{REPORT}", as_json=arguments.json)
