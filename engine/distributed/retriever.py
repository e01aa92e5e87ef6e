"""The retriever as a Ray Serve deployment, which batches the questions of its handle and of its HTTP route."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from engine.core.errors import ToolgroveError
from engine.distributed.cluster import ray_session
from engine.distributed.replicas import (
    ask_replica,
    deployment,
    http_proxy,
    listen_on_loopback_only,
    running,
    sendable,
    thread_share,
)
from engine.distributed.resources import gpu_replicas, ray_failures
from engine.retrieval.index import Index
from engine.retrieval.lookup import Hit, Lookup
from engine.retrieval.route import ROUTE, respond
from engine.web.guards import Guarded
from engine.web.options import Address

_MAX_BATCH = 32
# Questions that arrive while a batch runs make up the next, so a lone one need hardly wait.
_BATCH_WAIT_SECONDS = 0.002
_MAX_THREADS = 4


class RetrieverReplica:
    """`index` may be an object reference. The models run on a GPU only if the replica was given one."""

    def __init__(self, index: Any, replicas: int, http: Address | None = None) -> None:
        listen_on_loopback_only()
        self._token = http.secret if http else None
        self._error: ToolgroveError | None = None
        self._counts = {"lookups": 0, "batches": 0}
        try:
            index = index if isinstance(index, Index) else ray.get(index)
            options = replace(index.options, device="cuda" if ray.get_gpu_ids() else "cpu")
            self._searcher = replace(index, options=options).searcher(min(thread_share(replicas), _MAX_THREADS))
        except Exception as error:
            self._error = sendable(error)

    async def load_error(self) -> ToolgroveError | None:
        return self._error

    async def counts(self) -> dict[str, int]:
        return self._counts

    async def __call__(self, request: Request) -> Response:
        return Guarded(ROUTE, lambda passed: respond(passed, self), self._token)

    async def look_up(self, lookup: Lookup) -> list[Hit] | ToolgroveError:
        try:
            return await self.retrieve(lookup)
        except ToolgroveError as error:
            return error

    async def retrieve(self, lookup: Lookup) -> list[Hit]:
        """A bad lookup is refused before it can spoil a batch."""
        if self._error:
            raise self._error
        self._searcher.check(lookup)
        try:
            return await self._batched(lookup)
        except Exception as error:
            raise sendable(error) from None

    @serve.batch(max_batch_size=_MAX_BATCH, batch_wait_timeout_s=_BATCH_WAIT_SECONDS)
    async def _batched(self, lookups: list[Lookup]) -> list[list[Hit]]:
        self._counts["lookups"] += len(lookups)
        self._counts["batches"] += 1
        return await asyncio.to_thread(self._searcher.search, lookups)


class ServedRetriever:
    """The `Retriever` of a deployment. It can be sent to any actor or replica of the cluster."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle

    async def retrieve(self, lookup: Lookup) -> list[Hit]:
        return await ask_replica(lambda: self.handle.look_up.remote(lookup), "the retriever")


def retriever_deployment(*, replicas: int = 1, gpu: bool = False) -> Any:
    """Bind it with the index and the number of replicas."""
    return deployment(RetrieverReplica, "retriever", replicas=replicas, gpu=gpu, max_ongoing_requests=4 * _MAX_BATCH)


@contextmanager
def deployed_retriever(
    index: Index, name: str, *, replicas: int = 1, gpu: bool = False, http: Address | None = None, clean_up: bool = True
) -> Iterator[ServedRetriever]:
    """The index goes through the object store: Serve would keep an argument in its controller's checkpoint."""
    stored = ray.put(index)
    application = retriever_deployment(replicas=replicas, gpu=gpu).bind(stored, replicas, http)
    with running(application, name, route=ROUTE if http else None, clean_up=clean_up) as handle:
        yield ServedRetriever(handle)


@contextmanager
def served(build: Callable[[], Index], *, address: str | None, http: Address, replicas: int) -> Iterator[str]:
    """Yields where the retriever answers. `build` runs within the same Ray."""
    with (
        ray_session(address) as embedded,
        ray_failures("the retriever"),
        http_proxy(http.host, http.port, embedded=embedded) as url,
    ):
        index = build()
        gpu, replicas = gpu_replicas(index.options.device, replicas, "the retriever")
        name = "toolgrove-retriever"
        with deployed_retriever(index, name, replicas=replicas, gpu=gpu, http=http, clean_up=not embedded):
            yield url + ROUTE
