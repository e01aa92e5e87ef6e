"""Bring a job to its end: run what is pending, show progress, and sum up."""

import time
from collections.abc import Callable, Collection, Sequence

from engine.core.folder import StorageError
from engine.core.task import Task
from engine.runs.prepare import Job
from engine.runs.progress import progress
from engine.runs.records import UNSTORED, Record
from engine.runs.summary import Run, write_parquet

#: Runs some of a job's tasks, here or on Ray, and reports each one's record.
Runner = Callable[[Job, Sequence[Task], Callable[[Record], None]], None]
#: After so many answers in a row that could not be stored, further searches would be wasted.
_MAX_UNSTORED = 8


def complete(job: Job, runner: Runner, *, only: Collection[str] | None = None, started: float | None = None) -> Run:
    """With `only`, the queries of other ids are left for later."""
    started = started or time.monotonic()
    records, unstored = dict(job.finished), 0
    wanted = None if only is None else set(only)
    if pending := [task for task in job.pending if wanted is None or task.id in wanted]:
        with progress(len(job.tasks), len(records), hidden=job.plan.settings.disable_tqdm) as show:

            def report(record: Record) -> None:
                nonlocal unstored
                records[record.query_id] = record
                show(record)
                unstored = unstored + 1 if record.stop == UNSTORED else 0
                if unstored >= _MAX_UNSTORED:
                    raise StorageError(f"{record.error}; the same command resumes")

            runner(job, pending, report)
    ordered = [records.get(task.id) or Record(query_id=task.id, status="missing") for task in job.tasks]
    write_parquet(job.store, ordered)
    return Run(job.store, job.plan, ordered, resumed=len(job.finished), seconds=time.monotonic() - started)
