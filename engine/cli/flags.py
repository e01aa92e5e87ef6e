"""Make command-line flags from the fields of `Settings`."""

import argparse
import typing
from collections.abc import Iterable
from typing import Any

from engine.runs.options import GROUPS
from engine.runs.settings import Settings, environment_names, field_note


def add_settings(parser: argparse.ArgumentParser, names: Iterable[str] = Settings.model_fields) -> None:
    """Flags keep ToolBench's underscores; the spelling with dashes works too, and is left out of the help."""
    parser.add_argument("--config", metavar="FILE", help="a YAML file of settings; flags override it")
    groups: dict[str, Any] = {}
    for name in sorted(names, key=lambda name: GROUPS.index(field_note(name, "group"))):
        field = Settings.model_fields[name]
        title = field_note(name, "group")
        group = groups[title] = groups.get(title) or parser.add_argument_group(title)
        kinds = typing.get_args(field.annotation) or (field.annotation,)
        help = str(field.description)
        if variables := environment_names(name):
            help += f" (default: ${variables[0]})"
        elif field.default not in (None, []) and bool not in kinds:
            help += f" (default: {field.default})"
        if bool in kinds:
            _add(group, name, name, help, action="store_const", const=True)
            negation = argparse.SUPPRESS if field.default is False else f"the opposite of --{name}"
            _add(group, f"no_{name}", name, negation, action="store_const", const=False)
        elif typing.get_origin(field.annotation) is list:
            _add(group, name, name, help, action="extend", nargs="+", metavar="RULE" if "=" in help else "SOURCE")
        else:
            _add(group, name, name, help, metavar=_metavar(field.annotation))


def _add(group: Any, flag: str, name: str, help: str, **options: Any) -> None:
    group.add_argument(f"--{flag}", dest=name, help=help, **options)
    if "_" in flag:
        group.add_argument(f"--{flag.replace('_', '-')}", dest=name, help=argparse.SUPPRESS, **options)


def _metavar(annotation: Any) -> str:
    def choices(kind: Any) -> list[str]:
        if typing.get_origin(kind) is typing.Literal:
            return list(typing.get_args(kind))
        return [choice for inner in typing.get_args(kind) for choice in choices(inner)]

    kinds = typing.get_args(annotation) or (annotation,)
    return "|".join(choices(annotation)) or ("N" if int in kinds or float in kinds else "TEXT")


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return {k: v for k, v in vars(arguments).items() if k in Settings.model_fields and v is not None}
