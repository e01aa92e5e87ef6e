"""Parse the command line, run the command, and turn an expected error into one line."""

import argparse
import io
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
        raise InputError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    collect_seldom()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _Parser(prog="toolgrove", description="A Ray engine for language models that use tools.")
    parser.add_argument("--version", action="version", version=f"toolgrove {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        command.register(commands)
    try:
        arguments, unknown = parser.parse_known_args(argv)
        if unknown:
            # The values are left out: one of them may be a key.
            flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
            parser.error(f"unknown flag {', '.join(flags)}" if flags else "there is a value without a flag")
        return arguments.run(arguments)
    except ToolgroveError as error:
        note(f"toolgrove: {one_line(error)}")
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt:
        note("toolgrove: interrupted; the same command resumes")
        return INTERRUPTED
