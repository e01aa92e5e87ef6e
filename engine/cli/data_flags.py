"""Make command-line flags from the fields of a `DataSettings`."""

import argparse
import typing
from typing import Any

from engine.cli.evaluate_flags import add_flag
from engine.cli.flags import add_settings
from engine.training.data.settings import DataSettings


def add_flags(parser: argparse.ArgumentParser, kind: type[DataSettings]) -> None:
    parser.add_argument("--json", action="store_true", help="print the summary as JSON on stdout")
    for name in kind.own():
        field = kind.model_fields[name]
        help, default = str(field.description), field.default
        if default is False:
            add_flag(parser, name, help, action="store_const", const=True)
        elif isinstance(default, list):
            shown = f"{help} (default: {' '.join(default)})" if default else help
            add_flag(parser, name, shown, action="extend", nargs="+", metavar="TEXT")
        else:
            numeric = isinstance(default, int | float) or int in typing.get_args(field.annotation)
            shown = help if default is None else f"{help} (default: {default})"
            add_flag(parser, name, shown, metavar="N" if numeric else "TEXT")
    add_settings(parser, kind.SHARED)


def given_flags(arguments: argparse.Namespace, kind: type[DataSettings]) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in (*kind.own(), *kind.SHARED)}
