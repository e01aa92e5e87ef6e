"""Run the drafted queries, and keep those that the model solves with the tools that their author named."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from engine.core.errors import InputError
from engine.core.folder import below
from engine.core.literals import Json
from engine.core.tools import Binding
from engine.core.trajectory import Trajectory
from engine.execution import Executor
from engine.generation.settings import GenerationSettings
from engine.inference.job import check_job, run_job
from engine.inference.plan import Plan, Settings
from engine.inference.reading import find_runs
from engine.inference.run_folder import TRAJECTORIES, RunFolder
from engine.inference.sources import source_checker, unresettable
from engine.tasks.expected_calls import successful_calls

CHECKED, _GROUNDED = "checked", "engine.generation.grounding:Grounded"
#: What a run's identity holds of its queries.
_OF_THE_QUERIES = ("queries_and_api_docs", "conversations", "expected_calls", "api_files")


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
    splits: Mapping[str, Sequence[Json]], settings: GenerationSettings, location: str, executor: Executor
) -> Checked:
    """Each split gets a run of its own, so that training on one cannot show a model another."""
    checked = Checked()
    first = check_job(settings.for_search(), next(iter(splits.values()))[:1])
    with executor.sharing(first.work(RunFolder(location))) as shared:
        for split, queries in splits.items():
            run = run_job(_resuming(settings, below(location, f"{CHECKED}/{split}"), queries), shared, queries)
            for query, record in zip(queries, run.records, strict=True):
                if not record.whole:
                    checked.failed[record.error or "it was not run"] += 1
                elif record.solved:
                    calls = _solution(run.trajectory(record.query_id), query)
                    checked.splits.setdefault(split, []).append(query | {"expected_calls": calls})
                else:
                    detail = record.score and record.score.reason
                    entry = {"split": split, "query": query["query"], "reason": "it was not solved", "detail": detail}
                    checked.dropped.append(entry)
    return checked


def _resuming(settings: GenerationSettings, location: str, queries: Sequence[Json]) -> Settings:
    """A run goes on if queries have only been added. None of its calls was irreversible, so it may start again."""
    texts = {str(query["query_id"]): query["query"] for query in queries}
    stored = find_runs(location)[0] if RunFolder(location).ids_in(TRAJECTORIES) else None
    stale = bool(stored and any(stored.trajectory(key).query != texts.get(key) for key in stored.files))
    again = stale or settings.overwrite
    return settings.for_search(
        output_answer_file=location,
        overwrite=again,
        forget_calls=again,
        unchanged=[*settings.unchanged, *_OF_THE_QUERIES],
        scorer=settings.scorer or _GROUNDED,
    )


def _solution(trajectory: Trajectory, query: Json) -> list[Json]:
    """Every change, and once each the reads that the query is about."""
    named, calls = {call["name"] for call in query["expected_calls"]}, []
    for call, changes in successful_calls(trajectory):
        entry = {"name": call.name, "arguments": call.values_or_empty()}
        if changes or (call.name in named and entry not in calls):
            calls.append(entry)
    return calls
