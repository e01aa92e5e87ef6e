"""Run the drafted queries, and keep those that the model solves with the tools that their author named."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace

from engine.core.errors import InputError
from engine.core.folder import below
from engine.core.literals import Json
from engine.core.tools import Binding
from engine.core.trajectory import Trajectory
from engine.execution import Executor
from engine.inference.job import job_for, run_checked
from engine.inference.plan import Plan
from engine.inference.reading import find_runs
from engine.inference.run_folder import TRAJECTORIES, RunFolder
from engine.inference.sources import source_checker, unresettable
from engine.tasks.expected_calls import successful_calls

CHECKED = "checked"


@dataclass(slots=True)
class Checked:
    """The queries that were solved, by split; entries for the others; and by cause, those that could not be run."""

    splits: dict[str, list[Json]] = field(default_factory=dict)
    dropped: list[Json] = field(default_factory=list)
    failed: Counter[str] = field(default_factory=Counter)


def refuse_unsafe(plan: Plan, bindings: Sequence[Binding]) -> None:
    """A model's own ideas must not reach a service that nothing resets."""
    runnable = source_checker(plan)
    for binding in bindings:
        runnable(binding)
    if names := unresettable(plan, bindings):
        raise InputError(
            f"--check would call {min(names)}, which cannot be undone; give a --task whose set_up resets the service, "
            "or --simulate, or mark the tool as a read with --effects"
        )


def check_queries(
    splits: Mapping[str, Sequence[Json]], plan: Plan, location: str, executor: Executor, *, overwrite: bool
) -> Checked:
    """Each split gets a run of its own, so that training on one cannot show a model another."""
    checked = Checked()
    # A suite's tools may change the setup that they are given, and the files must hold the one that was drawn.
    jobs = {split: job_for(plan, map(deepcopy, queries)) for split, queries in splits.items()}
    with executor.sharing(next(iter(jobs.values())).work(RunFolder(location))) as shared:
        for split, queries in splits.items():
            job, place = jobs[split], below(location, f"{CHECKED}/{split}")
            solutions = None if overwrite else _stored_solutions(place, queries)
            # None of the run's calls was irreversible, so it may start again.
            again = dict.fromkeys(("overwrite", "forget_calls"), solutions is None)
            job = replace(job, plan=replace(job.plan, settings=job.plan.settings.model_copy(update=again)))
            run = run_checked(job, place, shared, time.monotonic())
            for query, record in zip(queries, run.records, strict=True):
                if not record.whole:
                    checked.failed[record.error or "it was not run"] += 1
                elif record.solved:
                    key = record.query_id
                    calls = solutions[key] if solutions and key in solutions else _solution(run.trajectory(key), query)
                    checked.splits.setdefault(split, []).append(query | {"expected_calls": calls})
                else:
                    detail = record.score and record.score.reason
                    entry = {"split": split, "query": query["query"], "reason": "it was not solved", "detail": detail}
                    checked.dropped.append(entry)
    return checked


def _stored_solutions(location: str, queries: Sequence[Json]) -> dict[str, list[Json]] | None:
    """Those of the searches that an earlier check finished, by id. None if it has a tree for any other query."""
    if not RunFolder(location).ids_in(TRAJECTORIES):
        return {}
    (stored,), by_id = find_runs(location), {str(query["query_id"]): query for query in queries}
    finished, solutions = RunFolder(location, stored.method).finished(stored.files), {}
    for key in stored.files:
        if key not in by_id or (trajectory := stored.trajectory(key)).query != by_id[key]["query"]:
            return None
        if key in finished:
            solutions[key] = _solution(trajectory, by_id[key])
    return solutions


def _solution(trajectory: Trajectory, query: Json) -> list[Json]:
    """Every change, and once each the reads that the query is about."""
    named, calls = {call["name"] for call in query["expected_calls"]}, []
    for call, changes in successful_calls(trajectory):
        entry = {"name": call.name, "arguments": call.values_or_empty()}
        if changes or (call.name in named and entry not in calls):
            calls.append(entry)
    return calls
