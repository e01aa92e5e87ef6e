"""Make command-line flags from the fields of a `DataSettings`."""

import argparse
from typing import Any

from engine.cli.flags import add_field, add_settings, given_values
from engine.training.data.settings import DataSettings


def add_flags(parser: argparse.ArgumentParser, kind: type[DataSettings]) -> None:
    parser.add_argument("--json", action="store_true", help="print the summary as JSON on stdout")
    for name in kind.own():
        add_field(parser, name, kind.model_fields[name])
    add_settings(parser, kind.SHARED)


def given_flags(arguments: argparse.Namespace, kind: type[DataSettings]) -> dict[str, Any]:
    return given_values(arguments, (*kind.own(), *kind.SHARED))
