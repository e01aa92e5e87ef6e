"""Make commands, and their flags from the fields of settings."""

import argparse
import typing
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from pydantic.fields import FieldInfo

from engine.runs.options import GROUPS
from engine.runs.settings import Settings, environment_names


def add_command(
    commands: Any, name: str, about: str, run: Callable[[argparse.Namespace], int], usage: str | None = "[FLAG ...]"
) -> argparse.ArgumentParser:
    """Without a `usage`, the help starts with every flag."""
    description = f"{about[0].upper()}{about[1:]}."
    parser = commands.add_parser(name, help=about, description=description, usage=usage and f"%(prog)s {usage}")
    parser.set_defaults(run=run)
    return parser


def add_flag(parser: Any, name: str, help: str, *, aliases: Sequence[str] = (), **options: Any) -> None:
    """Flags keep ToolBench's underscores. The spelling with dashes works too, and is left out of the help."""
    options.setdefault("dest", name)
    flags = [f"--{each}" for each in (name, *aliases)]
    parser.add_argument(*flags, help=help, **options)
    if dashed := [flag.replace("_", "-") for flag in flags if "_" in flag]:
        parser.add_argument(*dashed, help=argparse.SUPPRESS, **options)


def add_field(parser: Any, name: str, field: FieldInfo, default: Any = None) -> None:
    """A switch, a list or one value, by the field's default. `default` is shown in its place."""
    help = str(field.description)
    if field.default is True:
        add_flag(parser, f"no_{name}", f"do not {help}", dest=name, action="store_const", const=False)
    elif field.default is False:
        add_flag(parser, name, help, action="store_const", const=True)
    else:
        many = {"action": "extend", "nargs": "+"} if isinstance(field.default, list) else {}
        help = with_default(help, field.default if default is None else default)
        add_flag(parser, name, help, metavar=metavar(field.annotation), **many)


def add_settings(parser: argparse.ArgumentParser, names: Iterable[str] = Settings.model_fields) -> None:
    """`--config`, and these settings of a run, in their groups."""
    parser.add_argument("--config", metavar="FILE", help="a YAML file of settings; flags override it")
    groups: dict[str, Any] = {}
    for name in sorted(names, key=lambda name: GROUPS.index(Settings.note(name, "group"))):
        field = Settings.model_fields[name]
        title = Settings.note(name, "group")
        group = groups[title] = groups.get(title) or parser.add_argument_group(title)
        variables = environment_names(name)
        help = with_default(str(field.description), f"${variables[0]}" if variables else field.default)
        if bool in (typing.get_args(field.annotation) or (field.annotation,)):
            add_flag(group, name, help, action="store_const", const=True)
            negation = argparse.SUPPRESS if field.default is False else f"the opposite of --{name}"
            add_flag(group, f"no_{name}", negation, dest=name, action="store_const", const=False)
        elif typing.get_origin(field.annotation) is list:
            add_flag(group, name, help, action="extend", nargs="+", metavar="RULE" if "=" in help else "SOURCE")
        else:
            add_flag(group, name, help, metavar=metavar(field.annotation))


def with_default(help: str, default: Any) -> str:
    if default in (None, []) or isinstance(default, bool):
        return help
    return f"{help} (default: {' '.join(default) if isinstance(default, list) else default})"


def metavar(annotation: Any) -> str:
    def choices(kind: Any) -> list[str]:
        if typing.get_origin(kind) is typing.Literal:
            return list(typing.get_args(kind))
        return [choice for inner in typing.get_args(kind) for choice in choices(inner)]

    kinds = typing.get_args(annotation) or (annotation,)
    return "|".join(choices(annotation)) or ("N" if int in kinds or float in kinds else "TEXT")


def given_values(arguments: argparse.Namespace, names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in names and value is not None}


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return given_values(arguments, Settings.model_fields)
