"""Parse the command line, run the command, and turn an expected error into one line."""

import argparse
import difflib
import io
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from engine.cli import data, doctor, evaluate, format, generate, infer, retriever, serve, tools, train
from engine.core.errors import InputError, ToolgroveError, one_line
from engine.core.terminal import note
from engine.core.version import __version__
from engine.execution import collect_seldom

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
COMMANDS = (infer, format, tools, retriever, evaluate, generate, data, train, serve, doctor)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse repeats an ambiguous flag with its value, which may be a key.
        message = re.sub(r"^(ambiguous option: [^=\s]+)=.*(?= could match)", r"\1", message, flags=re.DOTALL)
        raise InputError(f"{message} (see `{self.prog} --help`)")

    def refuse(self, words: Sequence[str]) -> NoReturn:
        """The values are left out: one of them may be a key."""
        if not (flags := [word.partition("=")[0] for word in words if word.startswith("--")]):
            self.error("there is a value without a flag")
        known = [flag for action in self._actions for flag in action.option_strings if "-" not in flag[2:]]
        hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(flags[0], known, 1, 0.75))
        self.error(f"unknown flag {', '.join(flags)}{hint}")


def main(argv: Sequence[str] | None = None) -> int:
    collect_seldom()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _Parser(
        prog="toolgrove",
        description="A Ray engine for language models that use tools.",
        epilog="Start with `toolgrove demo`. Each command has its own --help, with an example.",
    )
    parser.add_argument("--version", action="version", version=f"toolgrove {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        command.register(commands)
    try:
        if not (words := sys.argv[1:] if argv is None else argv):
            parser.print_help(sys.stderr)
            return BAD_INPUT
        return _run(*parser.parse_known_args(words))
    except ToolgroveError as error:
        note(f"toolgrove: {one_line(error)}")
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt:
        note("toolgrove: interrupted; the same command resumes")
        return INTERRUPTED


def _run(arguments: argparse.Namespace, unknown: Sequence[str]) -> int:
    if unknown:
        arguments.command.refuse(unknown)
    try:
        return arguments.run(arguments)
    except InputError as error:
        return arguments.command.error(str(error))
