"""One replica of the service: its agent and model, its queues and its metrics."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress

from engine.core.concurrency import LocalPacer
from engine.core.model import Model
from engine.execution import Services
from engine.retrieval.lookup import Retriever
from engine.web.agent import ServedAgent, ServicePlan
from engine.web.metrics import SILENCE_SECONDS, MeteredModel, Metrics, Totals
from engine.web.replies import Gate, Refusal

_LOOKUPS = 64
_PROBE_SECONDS = 3

#: Raises, or never returns, while its part of the service cannot answer.
Probe = Callable[[], Awaitable[object]]


class Hub(LocalPacer, Totals):
    """What the replicas share: the pace of tool calls, and the sum of their metrics."""

    def __init__(self) -> None:
        LocalPacer.__init__(self)
        Totals.__init__(self)


class Service:
    """`slots` searches or completions run at once, or as few as `room` gives later. A lone replica needs no `hub`."""

    def __init__(
        self,
        planned: ServicePlan,
        model: Model,
        retriever: Retriever | None = None,
        *,
        slots: int,
        hub: Hub | None = None,
        probes: Mapping[str, Probe] | None = None,
        room: Callable[[], Awaitable[int]] | None = None,
    ) -> None:
        self.plan, self.options, self.model_name = planned.plan, planned.options, planned.model_name
        self.secrets = planned.plan.secrets()
        self.gate = Gate(slots, self.options.max_queue)
        self.lookups = Gate(_LOOKUPS, self.options.max_queue)
        self._metrics = Metrics(self.gate)
        self._hub = hub or Hub()
        self._probes, self._room = probes or {}, room
        self._name = uuid.uuid4().hex
        self.model = MeteredModel(model, self._metrics)
        self.agent = ServedAgent(planned, Services(self.model, retriever, self._hub), self._metrics)

    def refuse(self, error: Exception) -> Refusal:
        """What the client is told of an error, which is counted."""
        refusal = Refusal.of(error, self.secrets)
        self._metrics.errors.labels(refusal.status).inc()
        return refusal

    async def missing(self) -> list[str]:
        """The parts that do not answer now."""
        checks = (asyncio.wait_for(probe(), _PROBE_SECONDS) for probe in self._probes.values())
        results = await asyncio.gather(*checks, return_exceptions=True)
        return [name for name, result in zip(self._probes, results, strict=True) if isinstance(result, BaseException)]

    async def report(self) -> bytes:
        try:
            return await asyncio.wait_for(self._hub.report(self._name, self._metrics.snapshot()), _PROBE_SECONDS)
        except Exception:
            raise Refusal(503, "the replicas' metrics cannot be summed now", {"Retry-After": "5"}) from None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async def keep_reporting() -> None:
            while True:
                with suppress(Refusal):
                    await self.report()
                await asyncio.sleep(SILENCE_SECONDS / 5)

        async def fit() -> None:
            if self._room:
                await self.gate.narrow(await self._room())

        tasks = [asyncio.create_task(work) for work in (keep_reporting(), fit())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await self.agent.aclose()
            await self.model.aclose()
