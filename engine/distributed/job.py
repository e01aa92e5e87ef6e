"""The main job on Ray: deploy the model and any retriever, and run the pool."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from engine.core.task import Task
from engine.runs.corpus import Corpus
from engine.runs.plan import Plan
from engine.runs.records import Record
from engine.runs.store import RunStore


def run_on_ray(
    plan: Plan, store: RunStore, tasks: Sequence[Task], report: Callable[[Record], None], corpus: Corpus | None = None
) -> None:
    from engine.distributed.fleet import fleet_for
    from engine.distributed.pacing import cluster_pacer
    from engine.distributed.pool import search_all

    with fleet_for(plan, store.folder.name, len(tasks), corpus) as fleet, ExitStack() as stack:
        pacer = stack.enter_context(cluster_pacer()) if plan.settings.rate_limit else None
        for record in search_all(plan, store, tasks, fleet, pacer=pacer):
            report(record)
