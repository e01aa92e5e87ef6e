"""Lines and progress for a terminal or a job's log. A model's or a tool's text cannot act as an escape code."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from engine.core.errors import without_keys

_SECONDS_BETWEEN_LINES = 10
Note = Callable[[str], None]


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def note(*lines: str) -> None:
    """Tell the user, on stderr: stdout is kept for results."""
    print(*(printable(without_keys(line)) for line in lines), sep="\n", file=sys.stderr, flush=True)


def tell_slowdown(slowdown: str | None) -> None:
    if slowdown:
        note(f"The model runs in a slower way: {slowdown}")


@contextmanager
def progress(total: int, done: int = 0, *, hidden: bool) -> Iterator[Callable[[bool], None]]:
    """Show a bar on a terminal or in a notebook, and a plain line now and then in a log.

    The caller reports each item as it ends, and says whether it failed.
    """
    console = Console(stderr=True)
    live = (console.is_terminal or console.is_jupyter) and not hidden
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("queries", total=total, completed=done)
    failures, printed = 0, time.monotonic()

    def report(failed: bool) -> None:
        nonlocal done, failures, printed
        done, failures = done + 1, failures + failed
        label = f"queries, {failures} failed" if failures else "queries"
        bar.update(task, completed=done, description=label)
        if not (live or hidden) and time.monotonic() - printed >= _SECONDS_BETWEEN_LINES:
            note(f"{done}/{total} {label}")
            printed = time.monotonic()

    with bar if live else nullcontext():
        yield report
