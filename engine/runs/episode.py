"""One episode: search for one task's answer and store it. The same code runs on Ray and in one process."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from engine.core.errors import Outage, ToolgroveError, one_line
from engine.core.finish import final_answer
from engine.core.folder import StorageError
from engine.core.literals import encodable
from engine.core.model import Model, close
from engine.core.secrets import redact
from engine.core.task import Binding, Task
from engine.core.tools import Environment
from engine.retrieval.lookup import Lookup, Retriever
from engine.runs.assembly import build_model, build_rules
from engine.runs.cases import CaseTools
from engine.runs.corpus import Corpus
from engine.runs.equipment import Equipment
from engine.runs.finding import Finder, offered
from engine.runs.journal import Journal, Overtaken
from engine.runs.plan import Plan
from engine.runs.records import OUTAGE, UNSTORED, Record
from engine.runs.store import RunStore
from engine.search.budget import Counts
from engine.search.expand import Search
from engine.search.strategies import solve, strategy_for
from engine.tasks.registry import load_suite
from engine.tasks.scoring import is_right
from engine.toolbench.answers import answer_file
from engine.tools.rates import Pacer
from engine.tools.toolbox import Toolbox

DEFAULT_IN_FLIGHT = 16


class Episodes:
    """The `pacer` holds the rate limits across processes. Without one they hold in this process."""

    def __init__(
        self, plan: Plan, store: RunStore, model: Model, pacer: Pacer | None = None, retriever: Retriever | None = None
    ) -> None:
        self._retriever = retriever
        self._plan = plan
        self._store = store
        self._model = model
        self._tools = Equipment(plan, model, pacer)
        self._suite = load_suite(plan.suite) if plan.suite else None
        self._rules = build_rules(plan)
        self._strategy = strategy_for(plan.settings.method)
        self._secrets = plan.secrets()

    async def run(self, task: Task) -> Record:
        """Whatever goes wrong is recorded as this query's failure, and stops no other."""
        started = time.monotonic()
        counts, toolbox, journal = Counts(), None, None
        try:
            if self._retriever:
                hits = await self._retriever.retrieve(Lookup(task.query, self._plan.settings.retrieved_api_nums))
                task = offered(task, hits, compat=self._plan.compat)
            case = CaseTools(self._suite, task) if self._suite else None
            toolbox = self._tools.toolbox(task, case)
            guarded = self._tools.irreversible(task.bindings)
            journal = Journal(self._store.folder, task.id, self._model, toolbox, guarded)
            if guarded or self._plan.settings.tool_lookups or self._plan.settings.unchanged:
                await asyncio.to_thread(journal.load)
            search = self._search(task, toolbox, journal, guarded)
            counts = search.meter.counts
            outcome = await solve(search, self._strategy)
            reply = outcome.answer.reply if outcome.answer else None
            text = encodable(final_answer(reply.calls[-1])) if reply else None
            score = await case.score(toolbox, outcome.answer, text) if case else None
            if score and score.state is False and journal.replayed:
                raise ToolgroveError(
                    "its state cannot be checked: it was resumed, and its tools have lost their memory"
                )
            record = Record(
                query_id=task.id,
                status="answered" if reply else "unanswered",
                stop=outcome.stop,
                final_answer=text,
                solved=score.solved if score else is_right(text, task.expected, task.query, exact=task.exact),
                score=score,
                runner=search.meter.runner,
                in_doubt=journal.in_doubt,
                seconds=time.monotonic() - started,
                counts=counts,
            )
            answer = answer_file(search, self._strategy, outcome, toolbox.bindings)
            return await asyncio.to_thread(self._store.save, record, answer)
        except Exception as error:
            record = Record(
                query_id=task.id,
                status="failed",
                stop=UNSTORED if isinstance(error, StorageError) else OUTAGE if isinstance(error, Outage) else None,
                error=encodable(redact(one_line(error), self._secrets)),
                in_doubt=journal.in_doubt if journal else (),
                seconds=time.monotonic() - started,
                counts=counts,
            )
            if not isinstance(error, Overtaken):
                with suppress(StorageError):
                    await asyncio.to_thread(self._store.save, record)
            return record
        finally:
            if toolbox:
                await toolbox.aclose()

    def _search(self, task: Task, toolbox: Toolbox, journal: Journal, guarded: set[str]) -> Search:
        settings = self._plan.settings
        environment: Environment = journal

        def add(binding: Binding) -> None:
            toolbox.add(binding)
            guarded.update(self._tools.irreversible([binding]))

        if self._retriever and settings.tool_lookups:
            limits = {"top_k": settings.retrieved_api_nums, "lookups": settings.tool_lookups}
            environment = Finder(environment, task.bindings, add, self._retriever, **limits)
        return Search(task, journal, environment, self._plan.pack, self._rules)

    async def aclose(self) -> None:
        await self._tools.aclose()
        await close(self._model)


async def run_here(
    plan: Plan, store: RunStore, tasks: Iterable[Task], report: Callable[[Record], None], corpus: Corpus | None = None
) -> None:
    """Run the tasks in this process, many at a time."""
    retriever = corpus.index().searcher() if corpus else None
    episodes = Episodes(plan, store, build_model(plan), retriever=retriever)
    queue = iter(tasks)

    async def work() -> None:
        for task in queue:
            report(await episodes.run(task))

    workers = [asyncio.create_task(work()) for _ in range(plan.settings.num_thread or DEFAULT_IN_FLIGHT)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
        await episodes.aclose()
