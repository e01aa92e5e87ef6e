"""Lines and progress for a terminal or a job's log. A model's or a tool's text cannot act as an escape code."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from engine.core.errors import without_keys

_SECONDS_BETWEEN_LINES, _MOST_SECONDS_SILENT = 10, 30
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
def progress(total: int, done: int = 0, *, hidden: bool, unit: str = "queries") -> Iterator[Callable[[bool], None]]:
    """Show a bar on a terminal or in a notebook, and a plain line now and then in a log.

    The caller reports each item as it ends, and says whether it failed.
    """
    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task, failures, label = bar.add_task(unit, total=total, completed=done), 0, unit

    def report(failed: bool) -> None:
        nonlocal done, failures, label
        done, failures = done + 1, failures + failed
        label = f"{unit}, {failures} failed" if failures else unit
        bar.update(task, completed=done, description=label)

    if hidden:
        yield report
        return
    with bar if console.is_terminal or console.is_jupyter else _logged(lambda: f"{done}/{total} {label}"):
        yield report


@contextmanager
def _logged(state: Callable[[], str]) -> Iterator[None]:
    """The lines go by the clock, so that a log is not silent while a model loads or one item takes long."""
    ended, started = threading.Event(), time.monotonic()

    def tell() -> None:
        told, when = state(), started
        while not ended.wait(_SECONDS_BETWEEN_LINES):
            if state() != told or time.monotonic() - when >= _MOST_SECONDS_SILENT:
                told, when = state(), time.monotonic()
                note(f"{told}, after {when - started:.0f} s")

    (teller := threading.Thread(target=tell, name="toolgrove-progress", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        teller.join()
