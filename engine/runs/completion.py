"""Bring a job to its end: run what is pending, show progress, and sum up."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from engine.core.errors import ToolgroveError
from engine.core.folder import StorageError
from engine.core.task import Task
from engine.runs.journal import JOURNAL, calls_in_doubt
from engine.runs.prepare import Job
from engine.runs.progress import progress
from engine.runs.records import OUTAGE, UNSTORED, Record
from engine.runs.summary import Run, write_parquet

#: Runs some of a job's tasks, here or on Ray, and reports each one's record.
Runner = Callable[[Job, Sequence[Task], Callable[[Record], None]], None]
#: After so many answers in a row that could not be stored, further searches would be wasted.
_MAX_UNSTORED = 8
#: So too after so many outages in a row, or twice the searches in flight if that is more.
_MAX_OUTAGES = 32


class _Hopeless(ToolgroveError):
    pass


def complete(job: Job, runner: Runner, *, only: Collection[str] | None = None, started: float | None = None) -> Run:
    """With `only`, the queries of other ids are left for later. So are all the rest, once nothing succeeds."""
    started = started or time.monotonic()
    records, streak = dict(job.finished), Counter[str | None]()
    wanted = None if only is None else set(only)
    patience = max(_MAX_OUTAGES, 2 * (job.plan.settings.num_thread or 0))
    if pending := [task for task in job.pending if wanted is None or task.id in wanted]:
        # Queries that always fail must not keep the others from ever being reached.
        tried = job.store.tried()
        pending.sort(key=lambda task: task.id in tried)
        with suppress(_Hopeless), progress(len(job.tasks), len(records), hidden=job.plan.settings.disable_tqdm) as show:

            def report(record: Record) -> None:
                records[record.query_id] = record
                show(record)
                job.check_claim()
                if record.whole:
                    streak.clear()
                streak[record.stop] += 1
                if streak[UNSTORED] >= _MAX_UNSTORED:
                    raise StorageError(f"{record.error}; the same command resumes")
                if streak[OUTAGE] >= patience:
                    job.store.note_cut_short(job.every_id)
                    raise _Hopeless

            runner(job, pending, report)
    job.check_claim()
    every = _with_the_rest(job, records)
    write_parquet(job.store, list(every.values()))
    ordered = [every[task.id] for task in job.tasks]
    return Run(job.store, job.plan, ordered, resumed=len(job.finished), seconds=time.monotonic() - started)


def _with_the_rest(job: Job, records: dict[str, Record]) -> dict[str, Record]:
    """A record for each of the folder's queries. One that this start did not end may have a call in doubt."""
    store, rest = job.store, [query_id for query_id in job.every_id if query_id not in records]
    whole = store.finished(rest) if rest else {}
    tried, journals = (store.tried(), store.folder.sizes(JOURNAL)) if rest else (set(), {})

    def unfinished(query_id: str) -> Record:
        stored = store.record(query_id) if query_id in tried else None
        record = stored if stored and not stored.whole else Record(query_id=query_id, status="missing")
        begun = f"{query_id}.0.json" in journals
        return replace(record, in_doubt=calls_in_doubt(store.folder, query_id)) if begun else record

    return {key: records.get(key) or whole.get(key) or unfinished(key) for key in job.every_id}
