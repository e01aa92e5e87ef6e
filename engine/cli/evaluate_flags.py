"""Make command-line flags from the fields of `EvaluationSettings`."""

import argparse
from collections.abc import Iterable, Mapping
from typing import Any

from engine.cli.flags import add_field, add_flag, add_settings, given_values
from engine.evaluation.settings import OWN, SHARED, EvaluationSettings

#: The flags that choose the judge and its pace.
JUDGING = OWN[OWN.index("judge_model") :]


def add_flags(parser: argparse.ArgumentParser, names: Iterable[str], defaults: Mapping[str, Any] | None = None) -> None:
    """`defaults` are those of a step, where upstream's differ from the fields'. They are only shown here."""
    parser.add_argument("--json", action="store_true", help="print the results as JSON on stdout")
    judging = parser.add_argument_group("judge")
    for name in names:
        field = EvaluationSettings.model_fields[name]
        group = judging if name in JUDGING else parser
        if field.default == []:
            # One value each time, since the runs may follow.
            add_flag(group, name, f"{field.description}; may be repeated", action="append", metavar="TEXT")
        else:
            add_field(group, name, field, (defaults or {}).get(name))
    add_settings(parser, SHARED)


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    return given_values(arguments, (*OWN, *SHARED))
