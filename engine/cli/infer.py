"""`toolgrove infer`: the main job."""

import argparse
import sys
from contextlib import redirect_stdout
from typing import Any

from engine.api import infer
from engine.cli.flags import add_settings, given_settings
from engine.cli.output import print_summary


def register(commands: Any) -> None:
    about = "search for an answer to each query, and store one tree for each"
    parser = commands.add_parser("infer", help=about, description=about.capitalize() + ".", usage="%(prog)s [FLAG ...]")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON on stdout")
    add_settings(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    # Whatever a tool prints must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        result = infer(config=arguments.config, **given_settings(arguments))
    print_summary(result, as_json=arguments.json)
    return 0 if result.ok else 1
