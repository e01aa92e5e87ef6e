"""Lines for a terminal or a job's log, in which a model's or a tool's text cannot act as an escape code."""

import sys

from engine.core.secrets import without_keys


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def note(*lines: str) -> None:
    """Tell the user, on stderr: stdout is kept for results."""
    print(*(printable(without_keys(line)) for line in lines), sep="\n", file=sys.stderr, flush=True)
