"""Make command-line flags from the fields of `EvaluationSettings`."""

import argparse
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from engine.cli.flags import add_settings
from engine.evaluation.settings import OWN, SHARED, EvaluationSettings

#: The flags that choose the judge and its pace.
JUDGING = OWN[OWN.index("judge_model") :]


def add_flag(parser: Any, name: str, help: str, **options: Any) -> None:
    """Flags keep upstream's underscores. The spelling with dashes works too, and is left out of the help."""
    options.setdefault("dest", name)
    parser.add_argument(f"--{name}", help=help, **options)
    if "_" in name:
        parser.add_argument(f"--{name.replace('_', '-')}", help=argparse.SUPPRESS, **options)


def add_flags(parser: argparse.ArgumentParser, names: Iterable[str], defaults: Mapping[str, Any] | None = None) -> None:
    """`defaults` are those of a step, where upstream's differ from the fields'. They are only shown here."""
    parser.add_argument("--json", action="store_true", help="print the results as JSON on stdout")
    judging = parser.add_argument_group("judge")
    for name in names:
        field = EvaluationSettings.model_fields[name]
        group, help = judging if name in JUDGING else parser, str(field.description)
        default = (defaults or {}).get(name, field.default)
        if default is True:
            add_flag(group, f"no_{name}", f"do not {help}", dest=name, action="store_const", const=False)
        elif default is False:
            add_flag(group, name, help, action="store_const", const=True)
        elif default == []:
            add_flag(group, name, f"{help}; may be repeated", action="append", metavar="TEXT")
        else:
            numeric = {int, float} & {field.annotation, *typing.get_args(field.annotation)}
            shown = help if default is None else f"{help} (default: {default})"
            add_flag(group, name, shown, metavar="N" if numeric else "TEXT")
    add_settings(parser, SHARED)


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in (*OWN, *SHARED) and value is not None}
