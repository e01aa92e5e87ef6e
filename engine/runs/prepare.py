"""Everything that happens before the first model call: read, check, and open the run's folder."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from engine.core.claims import claimed
from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.core.task import Task
from engine.runs.assembly import build_rules, settle
from engine.runs.cases import suite_tasks
from engine.runs.corpus import Corpus, plan_corpus
from engine.runs.identity import model_identity, run_identity
from engine.runs.plan import CHAT, MAX_CHAT_TOOLS, Plan, model_fields, plan_tools
from engine.runs.records import Record
from engine.runs.settings import Settings, load_settings
from engine.runs.sources import Unserved, list_sources, named_bindings, source_checker, start_recording
from engine.runs.store import RunStore, refuse_if_temporary
from engine.runs.tasks import resolve_tasks
from engine.toolbench.queries import MAX_APIS, parse_queries, read_queries
from engine.toolbench.templates import read_samples


@dataclass(frozen=True, slots=True)
class Job:
    """`finished` holds the records of the tasks that an earlier run has answered. An open-domain run has a `corpus`.

    `every_id` also has the folder's queries that this start leaves out. `check_claim` raises if the folder is lost.
    """

    plan: Plan
    store: RunStore
    tasks: list[Task]
    finished: dict[str, Record]
    corpus: Corpus | None
    every_id: list[str]
    check_claim: Callable[[], None]

    @property
    def pending(self) -> list[Task]:
        return [task for task in self.tasks if task.id not in self.finished]


@dataclass(frozen=True, slots=True)
class Work:
    """A job before it has a folder. A rerun must match its `identity`."""

    plan: Plan
    tasks: list[Task]
    corpus: Corpus | None
    identity: dict[str, Any]


@contextmanager
def prepare(settings: Settings, queries: Iterable[str | dict[str, Any]] | None = None) -> Iterator[Job]:
    """The folder is this job's alone while the block lasts. `queries` stands in for the query file.

    Raises `InputError`, and then leaves the folder as it was.
    """
    if not settings.output_answer_file:
        raise InputError("--output_answer_file is needed: the folder for the run")
    store = RunStore(settings.output_answer_file, settings.method)
    if settings.protocol == "auto" and not settings.overwrite and store.implies_finish():
        settings = settings.model_copy(update={"protocol": "finish"})
    work = examine(settings, queries)
    ids = [task.id for task in work.tasks]
    with claimed(store.folder) as check_claim:
        every_id = store.open(work.identity, ids, work.plan.settings)
        start_recording(work.plan)
        yield Job(work.plan, store, work.tasks, store.finished(ids), work.corpus, every_id, check_claim)


def examine(settings: Settings, queries: Iterable[str | dict[str, Any]] | None = None) -> Work:
    """Read and check everything, and write nothing."""
    if settings.record:
        refuse_if_temporary("--record", Folder(settings.record))
    plan = list_sources(plan_tools(settings))
    settings = plan.settings
    corpus = plan_corpus(plan)
    tasks, source = _tasks(plan, queries)
    plan = replace(plan, **model_fields(settings))
    model = model_identity(plan)
    plan = settle(plan)
    _check_tools(plan, tasks, source, corpus)
    plan = plan_simulation(plan, read=source == settings.input_query_file)
    if corpus and settings.simulate:
        plan = replace(plan, samples=corpus.samples())
    return Work(plan, tasks[: settings.limit], corpus, run_identity(plan, model, tasks, corpus))


def _tasks(plan: Plan, queries: Iterable[str | dict[str, Any]] | None) -> tuple[list[Task], str]:
    """The tasks, and what messages call their origin."""
    settings = plan.settings
    if queries is not None and (settings.task or settings.question):
        raise InputError("queries cannot be given together with a task or a question")
    if settings.task and settings.input_query_file:
        raise InputError("--task brings its own questions; leave out --input_query_file")
    if plan.suite:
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
        raise InputError("--input_query_file is needed, or else --task or --question")
    return resolve_tasks(parsed, plan, source), source


def plan_simulation(plan: Plan, *, read: bool) -> Plan:
    """With `read`, the query file gives the shapes of the APIs' replies."""
    settings = plan.settings
    if settings.simulator and not settings.simulate:
        raise InputError("--simulator needs --simulate")
    if settings.simulate and settings.input_query_file and read:
        plan = replace(plan, samples=read_samples([settings.input_query_file]))
    if not settings.simulator:
        return plan
    own = load_settings({}, settings.simulator)
    try:
        return replace(plan, simulator=settle(replace(plan_tools(own), **model_fields(own))))
    except InputError as error:
        raise InputError(f"{settings.simulator}: {error}") from None


def _check_tools(plan: Plan, tasks: Sequence[Task], source: str, corpus: Corpus | None) -> None:
    settings, check = plan.settings, source_checker(plan)
    findable = corpus.bindings if corpus else []
    plan.overrides.check(binding.spec.name for own in (findable, *(t.bindings for t in tasks)) for binding in own)
    found = min(settings.retrieved_api_nums * (1 + settings.tool_lookups), len(findable)) + bool(settings.tool_lookups)
    advice = "lower --retrieved_api_nums or --tool_lookups" if corpus else "narrow them with a retriever: see --corpus"
    found += len(plan.pack.offer((), dead_ends=build_rules(plan).dead_ends))
    for task in tasks:
        place = f"{source}: query {task.id}"
        if len(task.bindings) > MAX_APIS:
            raise InputError(f"{place}: it has {len(task.bindings):,} tools, over the limit of {MAX_APIS:,}; {advice}")
        if plan.backbone == CHAT and len(task.bindings) + found > MAX_CHAT_TOOLS:
            raise InputError(
                f"{place}: it has {len(task.bindings) + found} tools, and a chat endpoint takes "
                f"{MAX_CHAT_TOOLS}; {advice}"
            )
        try:
            for binding in task.bindings:
                check(binding)
        except Unserved as error:
            raise InputError(f"{place}: {error}") from None
