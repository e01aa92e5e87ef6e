"""Run a job's items on workers, in this process or on Ray. Every job says what it needs with a `Work`."""

import gc
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, aclosing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from engine.core.concurrency import Pacer, for_each, run_to_end
from engine.core.errors import Outage, ToolgroveError, one_line, redact
from engine.core.model import Completion, Model, Request, close
from engine.core.options import FILES, RUNNING, RaySettings, Texts, free
from engine.core.terminal import progress
from engine.models.loading import build_model
from engine.models.plan import ModelPlan
from engine.models.text import capacity_of
from engine.retrieval.lookup import Corpus, Retriever

DEFAULT_IN_FLIGHT = 16
#: After so many outages in a row, or twice the items in flight if that is more, further work would be wasted.
MAX_OUTAGES = 32
Ending = Literal["done", "failed", "outage"]
#: Takes one item at a time, and many at once. It may have `async def aclose()`.
Worker = Callable[[Any], Awaitable[Any]]


class ExecutionSettings(RaySettings):
    num_thread: int | None = free(RUNNING, "items in flight (default: 16, or up to 64 for each GPU)", ge=1, le=65_536)
    num_actors: int | None = free(RUNNING, "processes that share them (default: one for 64)", ge=1, le=4096)
    num_replicas: int | None = free(RUNNING, "model replicas (default: one for each GPU, or 1)", ge=1, le=4096)
    disable_tqdm: bool = free(RUNNING, "show no progress", False)
    unchanged: Texts = free(
        FILES, "use stored work though these differ, such as `endpoint` for a server that moved", []
    )


@dataclass(frozen=True, slots=True)
class Services:
    """What an executor provides to a worker. `restarted` says that the worker's process has replaced one that died."""

    model: Model | None = None
    retriever: Retriever | None = None
    pacer: Pacer | None = None
    restarted: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Work:
    """`worker` is called once in each process. It gets the `model`, a retriever over the `corpus`, and with `paced` a
    pacer that all the processes share. `name` tells this job's deployments from those of others.
    """

    name: str
    worker: Callable[[Services], Worker]
    settings: ExecutionSettings
    model: ModelPlan | None = None
    corpus: Corpus | None = None
    paced: bool = False
    secrets: Sequence[str] = ()


class RunAlone(Exception):
    """A restarted worker suspects an item of crashing its process. Its `alone(item)` is called once no other runs."""


def collect_seldom() -> None:
    """For a process of our own. At Python's default, the collector takes a quarter of the time of a large import."""
    gc.set_threshold(50_000)


def fitted(in_flight: int, model: Model | None) -> int:
    """No more than one replica's cache holds, since searches beyond that would evict each other's prefixes."""
    return min(in_flight, capacity_of(model) or in_flight)


class Host:
    """A worker in its process, with the model and the retriever that nobody else provides."""

    def __init__(self, work: Work, services: Services) -> None:
        retriever = services.retriever or (work.corpus.index().searcher() if work.corpus else None)
        self._model = build_model(work.model) if work.model and not services.model else None
        self.model = services.model or self._model
        self.worker: Any = work.worker(replace(services, model=self.model, retriever=retriever))

    async def __call__(self, item: Any) -> Any:
        return await self.worker(item)

    async def aclose(self) -> None:
        await close(self.worker)
        await close(self._model)


@dataclass(frozen=True)
class Executor:
    """This one works in this process. `RayExecutor` is its form on a cluster. What `services` has is used as it is."""

    services: Services = field(default_factory=Services)

    def map(self, work: Work, items: Sequence[Any], report: Callable[[Any], None]) -> None:
        """Report each item's result in this process, in no fixed order. An error in `report` stops the work."""

        async def run() -> None:
            async with aclosing(Host(work, self.services)) as host:

                async def one(item: Any) -> None:
                    report(await host(item))

                in_flight = work.settings.num_thread or fitted(DEFAULT_IN_FLIGHT, host.model)
                await for_each(one, items, min(in_flight, len(items)))

        run_to_end(run())

    def pool(self, work: Work) -> AbstractContextManager[Worker]:
        """Workers for items that depend on earlier results. The caller closes what it gets, in its own event loop."""
        return nullcontext(Host(work, self.services))

    def session(self, settings: RaySettings) -> AbstractContextManager[object]:
        """Keep what several pieces of work would each start anew."""
        return nullcontext()

    @contextmanager
    def sharing(self, work: Work) -> Iterator["Executor"]:
        """An executor for several pieces of work with this one's model, whose weights are then loaded once."""
        model = build_model(work.model) if work.model and work.model.checkpoint else None
        try:
            yield Executor(Services(model))
        finally:
            run_to_end(close(model))


class _Hopeless(ToolgroveError):
    pass


def run_items(
    executor: Executor, work: Work, items: Sequence[Any], report: Callable[[Any], Ending], done: int, unit: str
) -> bool:
    """Map with progress, after `done` items of an earlier start. Returns False if outages stopped it early."""
    outages, patience = 0, max(MAX_OUTAGES, 2 * (work.settings.num_thread or 0))

    def watched(result: Any) -> None:
        nonlocal outages
        show((ending := report(result)) != "done")
        outages = 0 if ending == "done" else outages + (ending == "outage")
        if outages >= patience:
            raise _Hopeless

    with suppress(_Hopeless), progress(done + len(items), done, hidden=work.settings.disable_tqdm, unit=unit) as show:
        if items:
            executor.map(work, items, watched)
    return outages < patience


def complete_all(
    executor: Executor,
    plan: ModelPlan,
    settings: ExecutionSettings,
    name: str,
    requests: Mapping[str, Request],
    report: Callable[[str, Completion | ToolgroveError], None],
    done: int = 0,
) -> None:
    """Put requests to a model, and report each key with its completion or its error."""
    unasked = dict(requests)

    def ended(result: tuple[str, Completion | ToolgroveError]) -> Ending:
        report(*result)
        unasked.pop(result[0], None)
        return "done" if isinstance(result[1], Completion) else "outage" if isinstance(result[1], Outage) else "failed"

    secrets, part = plan.secrets(), settings.part(ExecutionSettings)
    work = Work(name=name, worker=partial(_completer, secrets), settings=part, model=plan, secrets=secrets)
    run_items(executor, work, list(requests.items()), ended, done, "requests")
    for key in unasked:
        report(key, Outage("not asked, as the model is down"))


def _completer(secrets: Sequence[str], services: Services) -> Worker:
    async def complete(item: tuple[str, Request]) -> tuple[str, Completion | ToolgroveError]:
        assert services.model
        try:
            return item[0], await services.model.complete(item[1])
        except Exception as error:
            kind = type(error) if isinstance(error, ToolgroveError) else ToolgroveError
            return item[0], kind(redact(one_line(error), secrets))

    return complete
