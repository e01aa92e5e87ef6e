"""One episode: search for one task's answer and store it. The same code runs on Ray and in one process."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from engine.core.errors import one_line, redact
from engine.core.literals import encodable
from engine.core.model import Model, close
from engine.core.task import Task
from engine.runs.assembly import build_model, build_rules, build_sources
from engine.runs.folder import StorageError
from engine.runs.plan import Plan
from engine.runs.records import Record
from engine.runs.store import RunStore
from engine.search.expand import Search
from engine.search.finish import final_answer
from engine.search.strategies import solve, strategy_for
from engine.tasks.scoring import matches
from engine.toolbench.answers import answer_file
from engine.tools.toolbox import Toolbox

DEFAULT_IN_FLIGHT = 16


class Episodes:
    def __init__(self, plan: Plan, store: RunStore, model: Model) -> None:
        self._plan = plan
        self._store = store
        self._model = model
        self._sources = build_sources(plan)
        self._rules = build_rules(plan)
        self._strategy = strategy_for(plan.settings.method)
        self._secrets = plan.secrets()

    async def run(self, task: Task) -> Record:
        """Whatever goes wrong is recorded as this query's failure, and stops no other."""
        started = time.monotonic()
        toolbox = Toolbox(task.bindings, self._sources, timeout=self._plan.settings.tool_timeout, secrets=self._secrets)
        search = Search(task, self._model, toolbox, self._plan.pack, self._rules)
        try:
            outcome = await solve(search, self._strategy)
            reply = outcome.answer.reply if outcome.answer else None
            text = encodable(final_answer(reply.calls[-1])) if reply else None
            record = Record(
                query_id=task.id,
                status="answered" if reply else "unanswered",
                stop=outcome.stop,
                final_answer=text,
                solved=None if task.expected is None else matches(text, task.expected),
                seconds=time.monotonic() - started,
                counts=search.meter.counts,
            )
            return await asyncio.to_thread(self._store.save, record, answer_file(search, self._strategy, outcome))
        except Exception as error:
            record = Record(
                query_id=task.id,
                status="failed",
                error=encodable(redact(one_line(error), self._secrets)),
                seconds=time.monotonic() - started,
                counts=search.meter.counts,
            )
            with suppress(StorageError):
                await asyncio.to_thread(self._store.save, record)
            return record

    async def aclose(self) -> None:
        for resource in (self._model, *self._sources.values()):
            await close(resource)


async def run_here(plan: Plan, store: RunStore, tasks: Iterable[Task], report: Callable[[Record], None]) -> None:
    """Run the tasks in this process, many at a time."""
    episodes = Episodes(plan, store, build_model(plan))
    queue = iter(tasks)

    async def work() -> None:
        for task in queue:
            report(await episodes.run(task))

    try:
        await asyncio.gather(*(work() for _ in range(plan.settings.num_thread or DEFAULT_IN_FLIGHT)))
    finally:
        await episodes.aclose()
