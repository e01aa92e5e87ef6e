"""Make commands, and their flags from the fields of settings."""

import argparse
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, cast, get_args, get_origin

from engine.cli.help import add_help
from engine.core.errors import InputError
from engine.core.options import GROUPS, Options, Part

Arguments = argparse.Namespace


def add_command(
    commands: Any,
    name: str,
    about: str,
    run: Callable[[Arguments], int],
    kind: type[Options] | None = None,
    names: Iterable[str] | None = None,
    *,
    usage: str = "",
    json: bool = True,
    config: bool = True,
    **style: Any,
) -> argparse.ArgumentParser:
    """A command with the settings of `kind`, or those of them in `names`. `usage` shows what precedes the flags."""
    description, usage = f"{about[0].upper()}{about[1:]}.", f"%(prog)s {usage}[FLAG ...]"
    parser = commands.add_parser(name, help=about, description=description, usage=usage, add_help=False)
    parser.set_defaults(run=run, config=None, command=parser)
    add_help(parser)
    if json:
        parser.add_argument("--json", action="store_true", help="print the result as JSON on stdout")
    if kind and config:
        parser.add_argument("--config", metavar="FILE", help="a YAML file of settings; flags override it")
    if kind:
        add_options(parser, kind, names, **style)
    return parser


def add_flag(parser: Any, name: str, help: str, *, aliases: Sequence[str] = (), **options: Any) -> None:
    """Flags keep ToolBench's underscores. The spelling with dashes works too, and is left out of the help."""
    options.setdefault("dest", name)
    others = [f"--{each}" for each in aliases]
    parser.add_argument(f"--{name}", help=help + f" (also {', '.join(others)})" * bool(others), **options)
    if others := [*others, *(f"--{each.replace('_', '-')}" for each in (name, *aliases) if "_" in each)]:
        parser.add_argument(*others, help=argparse.SUPPRESS, **options)


def add_options(
    parser: argparse.ArgumentParser,
    kind: type[Options],
    names: Iterable[str] | None = None,
    *,
    defaults: Mapping[str, Any] | None = None,
    valued_switches: bool = False,
    repeated: Container[str] = (),
) -> None:
    """One flag for each setting, in its group. `defaults` are shown in place of the fields' own.

    With `valued_switches` a switch may be followed by True or False, as Hugging Face's may. A list that is `repeated`
    takes one value each time, since positional arguments may follow it.
    """
    chosen, groups = set(kind.model_fields if names is None else names), {"": cast(Any, parser)}
    titles = {name: kind.note(name, "group") for name in kind.model_fields if name in chosen - set(kind.UNUSED)}
    for name in sorted(titles, key=lambda name: (*GROUPS, titles[name]).index(titles[name])):
        field, title, variables = kind.model_fields[name], titles[name], kind.note(name, "env")
        groups[title] = groups.get(title) or parser.add_argument_group(title)
        default = f"${variables[0]}" if variables else (defaults or {}).get(name, field.default)
        help = str(field.description)
        if default not in (None, []) and not (isinstance(default, bool) or field.is_required()):
            help += f" (default: {' '.join(default) if isinstance(default, list) else default})"
        shown, *aliases = kind.names_of(name)
        add = partial(add_flag, groups[title], shown, help, aliases=aliases, dest=name)
        if get_origin(field.annotation) is list:
            add(metavar="VALUE", **({"action": "append"} if name in repeated else {"action": "extend", "nargs": "+"}))
        elif bool not in (get_args(field.annotation) or (field.annotation,)):
            add(metavar=_metavar(field.annotation))
        elif valued_switches:
            add(nargs="?", const=True, metavar="BOOL")
        else:
            add(action="store_const", const=True)
            negation = argparse.SUPPRESS if field.default is False else f"the opposite of --{name}"
            add_flag(groups[title], f"no_{name}", negation, dest=name, action="store_const", const=False)


def _metavar(annotation: Any) -> str:
    def choices(kind: Any) -> list[str]:
        if get_origin(kind) is Literal:
            return list(get_args(kind))
        return [choice for inner in get_args(kind) for choice in choices(inner)]

    kinds = get_args(annotation) or (annotation,)
    return "|".join(choices(annotation)) or ("N" if int in kinds or float in kinds else "TEXT")


def flag_values(arguments: Arguments, kind: type[Options]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in kind.model_fields and value is not None}


def settings_from(arguments: Arguments, kind: type[Part]) -> Part:
    return kind.load(flag_values(arguments, kind), arguments.config)


def require_flags(arguments: Arguments, *names: str) -> None:
    """argparse cannot require one of a flag's two spellings."""
    if lacking := [f"--{name}" for name in names if not getattr(arguments, name)]:
        raise InputError(f"{' and '.join(lacking)} {'is' if len(lacking) == 1 else 'are'} needed")
