"""Shard tasks with Ray Data over a pool of actors, each with many searches in flight."""

import asyncio
import pickle
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

import ray

from engine.core.task import Binding, Task
from engine.distributed.fleet import Fleet
from engine.distributed.serving import ServedModel
from engine.retrieval.lookup import Retriever
from engine.runs.assembly import build_model
from engine.runs.episode import Episodes
from engine.runs.journal import calls_in_doubt
from engine.runs.plan import Plan
from engine.runs.records import Record
from engine.runs.store import RunStore
from engine.tools.rates import Pacer

_SUSPECT, _ALONE = "suspect", "alone"


class SearchActor:
    """A row holds a task less its tools, and their places in `bindings`: queries share few distinct tools."""

    def __init__(
        self,
        plan: Plan,
        store: RunStore,
        bindings: list[Binding],
        handle: Any,
        in_flight: int,
        pacer: Pacer | None,
        retriever: Retriever | None,
    ) -> None:
        self._store = store
        self._bindings = bindings
        self._episodes = Episodes(plan, store, ServedModel(handle) if handle else build_model(plan), pacer, retriever)
        self._in_flight = in_flight
        self._slots = asyncio.Semaphore(in_flight)
        self._gathering = asyncio.Lock()
        self._restarted = ray.get_runtime_context().was_current_actor_reconstructed

    async def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        bare, places = pickle.loads(row["item"])
        task: Task = replace(bare, bindings=tuple(self._bindings[place] for place in places))
        async with self._slots:
            record = await (self._run_after_crash(task) if self._restarted else self._episodes.run(task))
        return {"result": pickle.dumps(record or await self._run_alone(task))}

    async def _run_after_crash(self, task: Task) -> Record | None:
        """Ray runs a dead actor's blocks again whole, and for ever. Returns None for a task to run alone.

        A task that was running at a second crash is a suspect. One that crashes the actor alone is set aside.
        """
        if record := await asyncio.to_thread(self._store.done, task.id):
            return record
        mark = await asyncio.to_thread(self._store.mark, task.id)
        if mark == _ALONE:
            in_doubt = await asyncio.to_thread(calls_in_doubt, self._store.folder, task.id)
            cause = "the query crashes the process that runs it"
            record = Record(query_id=task.id, status="failed", error=cause, in_doubt=in_doubt)
            return await asyncio.to_thread(self._store.save, record)
        return None if mark else await self._run_marked(task, _SUSPECT)

    async def _run_alone(self, task: Task) -> Record:
        async with self._gathering, AsyncExitStack() as held:
            for _ in range(self._in_flight):
                await held.enter_async_context(self._slots)
            return await self._run_marked(task, _ALONE)

    async def _run_marked(self, task: Task, mark: str) -> Record:
        await asyncio.to_thread(self._store.set_mark, task.id, mark)
        record = await self._episodes.run(task)
        await asyncio.to_thread(self._store.set_mark, task.id, "")
        return record


def search_all(plan: Plan, store: RunStore, tasks: Sequence[Task], fleet: Fleet) -> Iterator[Record]:
    """Yield each task's record, in no fixed order."""
    bindings = {id(binding): binding for task in tasks for binding in task.bindings}
    places = {key: place for place, key in enumerate(bindings)}
    items = [(replace(task, bindings=()), [places[id(b)] for b in task.bindings]) for task in tasks]
    arguments = plan, store, list(bindings.values()), fleet.handle, fleet.slots, fleet.pacer, fleet.retriever
    return fleet.map(SearchActor, arguments, items)
