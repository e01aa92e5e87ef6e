"""The main job on Ray: deploy the model and any retriever, and run the pool."""

from collections.abc import Callable, Sequence

from engine.core.task import Task
from engine.distributed.fleet import Fleet, fleet_for
from engine.distributed.pool import search_all
from engine.runs.prepare import Job
from engine.runs.records import Record


def run_on_ray(job: Job, tasks: Sequence[Task], report: Callable[[Record], None], live: Fleet | None = None) -> None:
    """What `live` has deployed is used instead of deploying it again."""
    with fleet_for(job.plan, job.store.folder.name, len(tasks), job.corpus, live=live) as fleet:
        for record in search_all(job.plan, job.store, tasks, fleet):
            report(record)
