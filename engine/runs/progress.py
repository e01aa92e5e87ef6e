"""Progress on stderr: a bar on a terminal or in a notebook, and a plain line now and then in a job's log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from engine.runs.records import Record

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(total: int, done: int, *, hidden: bool) -> Iterator[Callable[[Record], None]]:
    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
    bar = Progress(*columns, console=console, disable=not live, transient=True, redirect_stdout=False)
    task = bar.add_task("queries", total=total, completed=done)
    failed, printed = 0, time.monotonic()

    def report(record: Record) -> None:
        nonlocal done, failed, printed
        done, failed = done + 1, failed + (not record.whole)
        label = f"queries, {failed} failed" if failed else "queries"
        bar.update(task, completed=done, description=label)
        if not (live or hidden) and time.monotonic() - printed >= _SECONDS_BETWEEN_LINES:
            console.print(f"{done}/{total} {label}", highlight=False)
            printed = time.monotonic()

    if live and not hidden:
        with bar:
            yield report
    else:
        yield report
