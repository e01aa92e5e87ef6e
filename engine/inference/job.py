"""The main job: check everything, open the run's folder, run an episode for each query that is left, and sum up."""

import asyncio
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from engine.core.errors import InputError, Outage, one_line, prefixed, redact
from engine.core.folder import StorageError
from engine.core.literals import encodable
from engine.core.plugins import Reference
from engine.core.task import Task
from engine.core.tools import Binding
from engine.execution import DEFAULT_IN_FLIGHT, Ending, ExecutionSettings, Executor, RunAlone, Services, Work, run_items
from engine.inference.episode import Agent
from engine.inference.identity import run_identity
from engine.inference.journal import JOURNAL, Overtaken, calls_in_doubt
from engine.inference.open_domain import plan_corpus
from engine.inference.plan import Plan, Settings
from engine.inference.reading import Run, write_summary
from engine.inference.run_folder import CUT_SHORT, OUTAGE, QUERIES, RECORDS, UNSTORED, Record, RunFolder
from engine.inference.sources import named_bindings, plan_tools, source_checker, start_recording
from engine.inference.tasks import resolve_tasks, suite_tasks, tasks_in_suite
from engine.models.plan import CHAT, MAX_CHAT_TOOLS
from engine.retrieval.lookup import Corpus
from engine.toolbench.queries import MAX_APIS, parse_queries, read_queries

Queries = Iterable[str | dict[str, Any]]
#: After so many answers in a row that could not be stored, further searches would be wasted.
_MAX_UNSTORED = 8
_SUSPECT, _ALONE = "suspect", "alone"


@dataclass(frozen=True, slots=True)
class Job:
    """A run that has been checked and has not begun. A rerun must match its `identity`."""

    plan: Plan
    tasks: list[Task]
    corpus: Corpus | None
    identity: dict[str, Any]

    def work(self, folder: RunFolder, bindings: Sequence[Binding] = ()) -> Work:
        """Cases that share a service take turns by a lock, so they all run in one process."""
        settings, services = self.plan.settings.part(ExecutionSettings), {task.service for task in self.tasks}
        if services != {None}:
            most = settings.num_thread or DEFAULT_IN_FLIGHT
            in_flight = most if None in services else min(most, len(services))
            settings = settings.model_copy(update={"num_actors": 1, "num_thread": in_flight})
        return Work(
            name=folder.name,
            worker=partial(QueryWorker, self.plan, folder, bindings),
            settings=settings,
            model=self.plan.model,
            corpus=self.corpus,
            paced=bool(self.plan.settings.rate_limit),
            secrets=self.plan.secrets(),
        )


def check_job(settings: Settings, queries: Queries | None = None) -> Job:
    """Read and check everything, and write nothing. `queries` stands in for the query file. Raises `InputError`."""
    return job_for(plan_tools(settings), queries)


def job_for(plan: Plan, queries: Queries | None = None) -> Job:
    """`check_job`, where the tools are already planned."""
    settings = plan.settings
    plan = replace(plan, own_queries=queries is not None or bool(settings.input_query_file))
    corpus = plan_corpus(plan)
    tasks, source = _tasks(plan, queries)
    plan = plan.with_model().with_simulator(corpus, source if source == settings.input_query_file else None)
    _check_tools(plan, tasks, source, corpus)
    scorer = plan.scorer.make("score") if plan.scorer else plan.suite_scorer
    if isinstance(plan.guide, Reference) and type(plan.guide.make("score")) is type(scorer) and not settings.sees_check:
        raise InputError("--guide names what scores the tasks; write `--guide check`, which marks the run as no test")
    return Job(plan, tasks[: settings.limit], corpus, run_identity(plan, tasks, corpus))


def run_job(
    settings: Settings, executor: Executor, queries: Queries | None = None, only: Collection[str] | None = None
) -> Run:
    """Bad input leaves the folder as it was. With `only`, the queries of other ids are left for later."""
    started = time.monotonic()
    if not (location := settings.output_answer_file):
        raise InputError("--output is needed: the folder for the run")
    folder = RunFolder(location, settings.method_name)
    if settings.protocol == "auto" and not settings.overwrite and folder.implies_finish():
        settings = settings.model_copy(update={"protocol": "finish"})
    return run_checked(check_job(settings, queries), location, executor, started, only)


def run_checked(
    job: Job, location: str, executor: Executor, started: float, only: Collection[str] | None = None
) -> Run:
    """The run's time counts from `started`, on the monotonic clock."""
    settings = job.plan.settings
    folder = RunFolder(location, settings.method_name)
    with folder.claimed() as check_claim:
        every_id = folder.open(job.identity, [task.id for task in job.tasks], settings)
        start_recording(job.plan)
        records = folder.finished(task.id for task in job.tasks)
        resumed, unstored = len(records), 0

        def report(record: Record) -> Ending:
            nonlocal unstored
            records[record.query_id] = record
            check_claim()
            if (unstored := 0 if record.whole else unstored + (record.stop == UNSTORED)) >= _MAX_UNSTORED:
                raise StorageError(f"{record.error}; the same command resumes")
            return "done" if record.whole else "outage" if record.stop == OUTAGE else "failed"

        # Queries that always fail must not keep the others from ever being reached.
        tried, wanted = folder.ids_in(RECORDS), set(every_id if only is None else only) - records.keys()
        pending = sorted((task for task in job.tasks if task.id in wanted), key=lambda task: task.id in tried)
        # Queries share few distinct tools, so a worker gets those once, and each item names their places.
        bindings = {id(binding): binding for task in pending for binding in task.bindings}
        places = {key: place for place, key in enumerate(bindings)}
        items = [(replace(task, bindings=()), [places[id(each)] for each in task.bindings]) for task in pending]
        if not run_items(executor, job.work(folder, list(bindings.values())), items, report, resumed, "queries"):
            # The queries that outages kept the run from are no misses of the model's.
            folder.save(QUERIES, {"query_ids": every_id, CUT_SHORT: True})
        check_claim()
        records |= _the_rest(folder, [key for key in every_id if key not in records])
        write_summary(folder, (records[key] for key in every_id))
    ordered = [records[task.id] for task in job.tasks]
    return Run(location, job.plan, ordered, resumed=resumed, seconds=time.monotonic() - started)


def _the_rest(folder: RunFolder, ids: list[str]) -> dict[str, Record]:
    """The records of the queries that this start did not end. One that was begun may have a call in doubt."""
    whole, tried, journals = (
        (folder.finished(ids), folder.ids_in(RECORDS), folder.sizes(JOURNAL)) if ids else ({}, (), ())
    )

    def unfinished(query_id: str) -> Record:
        stored = folder.record(query_id) if query_id in tried else None
        record = stored if stored and not stored.whole else Record(query_id=query_id, status="missing")
        return (
            replace(record, in_doubt=calls_in_doubt(folder, query_id)) if f"{query_id}.0.json" in journals else record
        )

    return {key: whole.get(key) or unfinished(key) for key in ids}


class QueryWorker:
    """Runs episodes, and stores each where it runs. Only the record goes back to the driver."""

    def __init__(self, plan: Plan, folder: RunFolder, bindings: Sequence[Binding], services: Services) -> None:
        self._agent, self._folder, self._bindings = Agent(plan, services), folder, bindings
        self._restarted = services.restarted
        self.aclose = self._agent.aclose

    async def __call__(self, item: tuple[Task, list[int]]) -> Record:
        """Ray gives a dead worker's items to its successor, and would do so for ever.

        A task that was running at a second crash is therefore run alone, and one that crashes alone is set aside.
        """
        if not self._restarted:
            return await self._run(item)
        folder, query_id = self._folder, item[0].id
        if record := await asyncio.to_thread(folder.done, query_id):
            return record
        if (mark := await asyncio.to_thread(folder.mark, query_id)) == _SUSPECT:
            raise RunAlone
        if mark != _ALONE:
            return await self.alone(item, _SUSPECT)
        cause, doubts = "the query crashes the process that runs it", calls_in_doubt(folder, query_id)
        return await asyncio.to_thread(
            folder.keep, Record(query_id=query_id, status="failed", error=cause, query=item[0].query, in_doubt=doubts)
        )

    async def alone(self, item: tuple[Task, list[int]], mark: str = _ALONE) -> Record:
        await asyncio.to_thread(self._folder.set_mark, item[0].id, mark)
        record = await self._run(item)
        await asyncio.to_thread(self._folder.set_mark, item[0].id, "")
        return record

    async def _run(self, item: tuple[Task, list[int]]) -> Record:
        """Whatever goes wrong is recorded as this query's failure, and stops no other."""
        task, started = replace(item[0], bindings=tuple(self._bindings[place] for place in item[1])), time.monotonic()
        episode = self._agent.episode(task)

        def recorded(**fields: Any) -> Record:
            meter, doubts = episode.meter, episode.journal.in_doubt if episode.journal else ()
            fields |= {"seconds": time.monotonic() - started, "counts": meter.counts, "runner": meter.runner}
            return Record(query_id=task.id, in_doubt=doubts, **fields)

        try:
            await episode.retrieve(task.query)
            done = await episode.run(folder=self._folder)
            ending = {"stop": done.stop, "final_answer": done.final_answer, "solved": done.solved, "score": done.score}
            record = recorded(status="answered" if done.answer else "unanswered", **ending)
            return await asyncio.to_thread(self._folder.keep, record, done)
        except Exception as error:
            stop = UNSTORED if isinstance(error, StorageError) else OUTAGE if isinstance(error, Outage) else None
            cause = encodable(redact(one_line(error), self._agent.plan.secrets()))
            record = recorded(status="failed", stop=stop, error=cause, query=task.query)
            if not isinstance(error, Overtaken):
                with suppress(StorageError):
                    await asyncio.to_thread(self._folder.keep, record)
            return record


def _tasks(plan: Plan, queries: Queries | None) -> tuple[list[Task], str]:
    """The tasks, and what messages call their origin."""
    settings = plan.settings
    if settings.question and (queries is not None or (plan.suite and plan.own_queries)):
        raise InputError("give either queries or a question")
    if plan.suite and not plan.own_queries:
        return suite_tasks(plan, named_bindings(plan)), "--task"
    if settings.question:
        source = "--question"
        parsed = parse_queries(iter([{"query": settings.question, "query_id": "question"}]), source)
    elif queries is not None:
        source = "queries"
        parsed = parse_queries(({"query": q} if isinstance(q, str) else q for q in queries), source)
    elif settings.input_query_file:
        source = settings.input_query_file
        parsed = read_queries(source)
    else:
        raise InputError("--queries is needed, or else --task or --question")
    return (tasks_in_suite if plan.suite else resolve_tasks)(parsed, plan, source), source


def _check_tools(plan: Plan, tasks: Sequence[Task], source: str, corpus: Corpus | None) -> None:
    settings, check = plan.settings, source_checker(plan)
    findable = corpus.bindings if corpus else []
    plan.overrides.check(binding.spec.name for own in (findable, *(t.bindings for t in tasks)) for binding in own)
    found = min(settings.retrieved_api_nums * (1 + settings.tool_lookups), len(findable)) + bool(settings.tool_lookups)
    advice = "lower --top_k or --tool_lookups" if corpus else "narrow them with a retriever: see --corpus"
    found += len(plan.pack.offer((), dead_ends=plan.rules().dead_ends))
    for task in tasks:
        with prefixed(f"{source}: query {task.id}"):
            if (count := len(task.bindings)) > MAX_APIS:
                raise InputError(f"it has {count:,} tools, over the limit of {MAX_APIS:,}; {advice}")
            if plan.model.backbone == CHAT and count + found > MAX_CHAT_TOOLS:
                raise InputError(f"it has {count + found} tools, and a chat endpoint takes {MAX_CHAT_TOOLS}; {advice}")
            for binding in task.bindings:
                check(binding)
