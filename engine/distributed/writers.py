"""The actors that ask a model for queries. The driver stores the replies, so an actor needs no access to the folder."""

import asyncio
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from engine.core.model import Request
from engine.distributed.fleet import fleet_for
from engine.distributed.serving import ServedModel
from engine.runs.assembly import build_model
from engine.runs.plan import Plan
from engine.training.data.instructions.writing import Reply, ask


class WriterActor:
    def __init__(self, plan: Plan, handle: Any, slots: int) -> None:
        self._model = ServedModel(handle) if handle else build_model(plan)
        self._secrets = plan.secrets()
        self._slots = asyncio.Semaphore(slots)

    async def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        key, request = pickle.loads(row["item"])
        async with self._slots:
            return {"result": pickle.dumps((key, await ask(self._model, request, self._secrets)))}


def ask_on_ray(plan: Plan, folder: str, requests: Mapping[str, Request], report: Callable[[str, Reply], None]) -> None:
    with fleet_for(plan, folder, len(requests)) as fleet:
        for key, reply in fleet.map(WriterActor, (plan, fleet.handle, fleet.slots), list(requests.items())):
            report(key, reply)
