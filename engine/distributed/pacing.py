"""One actor that paces the calls of all search actors, so that a rate limit holds across the cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from engine.tools.rates import LocalPacer, Pacer

#: Ray's default of 1,000 would let the calls that wait for a slow host hold up those for any other.
_MAX_WAITING = 1 << 22


class ClusterPacer:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def wait(self, host: str, interval: float) -> None:
        await self._actor.wait.remote(host, interval)


@contextmanager
def cluster_pacer() -> Iterator[Pacer]:
    options = {"num_cpus": 0, "max_concurrency": _MAX_WAITING, "max_restarts": -1, "max_task_retries": -1}
    actor = ray.remote(LocalPacer).options(**options).remote()
    try:
        yield ClusterPacer(actor)
    finally:
        ray.kill(actor)
