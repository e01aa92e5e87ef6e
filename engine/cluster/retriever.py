"""The retriever on Ray: Ray Data embeds its documents, and a Serve deployment batches its questions."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import ray
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from engine.cluster.deployments import Replica, ask_replica, deployment, http_service, running, sendable, thread_share
from engine.cluster.session import alive_nodes, gpu_replicas, quiet_dataset, ray_failures, ray_session
from engine.core.errors import InputError, ToolgroveError, one_line
from engine.retrieval.index import Index, load_encoder
from engine.retrieval.lookup import Hit, Lookup
from engine.retrieval.settings import RetrieverPlan
from engine.web.guards import Guarded
from engine.web.options import Address
from engine.web.replies import Refusal, reply

_MAX_BATCH = 32
# Questions that arrive while a batch runs make up the next, so a lone one need hardly wait.
_BATCH_WAIT_SECONDS = 0.002
_MAX_THREADS = 4
ROUTE = "/retrieve"
_BLOCK_TEXTS = 512
_CORES_FOR_AN_ACTOR = 4


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    query: str
    top_k: int = Field(5, ge=1, le=10_000)
    excluded_tools: tuple[str, ...] = ()


class RetrieverReplica(Replica):
    """`index` may be an object reference. The models run on a GPU only if the replica was given one."""

    def __init__(self, index: Any, replicas: int, http: Address | None = None) -> None:
        super().__init__()
        self._token = http.secret if http else None
        self._counts = {"lookups": 0, "batches": 0}
        try:
            index = index if isinstance(index, Index) else ray.get(index)
            options = replace(index.options, device="cuda" if ray.get_gpu_ids() else "cpu")
            self._searcher = replace(index, options=options).searcher(min(thread_share(replicas), _MAX_THREADS))
        except Exception as error:
            self.error = sendable(error)

    async def counts(self) -> dict[str, int]:
        return self._counts

    async def __call__(self, request: Request) -> Response:
        return Guarded(ROUTE, self._respond, self._token)

    async def _respond(self, request: Request) -> Response:
        try:
            body = _Body.model_validate_json(await request.body())
            hits = await self.retrieve(Lookup(body.query, body.top_k, body.excluded_tools))
        except (ValidationError, InputError) as error:
            raise Refusal(400, one_line(error)) from None
        return reply({"hits": [hit.row() for hit in hits]})

    async def look_up(self, lookup: Lookup) -> list[Hit] | ToolgroveError:
        try:
            return await self.retrieve(lookup)
        except ToolgroveError as error:
            return error

    async def retrieve(self, lookup: Lookup) -> list[Hit]:
        """A bad lookup is refused before it can spoil a batch."""
        if self.error:
            raise self.error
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
    return deployment(
        RetrieverReplica, "retriever", replicas=replicas, gpus=int(gpu), max_ongoing_requests=4 * _MAX_BATCH
    )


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
def served_retriever(build: Callable[[], Index], *, address: str | None, http: Address, replicas: int) -> Iterator[str]:
    """Yields where the retriever answers. `build` runs within the same Ray."""
    with http_service("the retriever", address, http) as (url, embedded):
        index = build()
        gpu, replicas = gpu_replicas(index.options.device, replicas, "the retriever")
        name = "toolgrove-retriever"
        with deployed_retriever(index, name, replicas=replicas, gpu=gpu, http=http, clean_up=not embedded):
            yield url + ROUTE


class EmbeddingActor:
    """An error goes back as a value: Ray Data would wrap it in tracebacks, or restart the actor for ever."""

    def __init__(self, options: RetrieverPlan, threads: int) -> None:
        self._options, self._threads = options, threads

    def __call__(self, block: dict[str, np.ndarray]) -> dict[str, Any]:
        try:
            vectors = load_encoder(self._options, self._threads).documents(block["text"].tolist())
        except Exception as error:
            return {"error": [one_line(error)]}
        return {"place": block["place"], "vector": vectors}


def embed_on_ray(texts: list[str], options: RetrieverPlan, address: str | None) -> np.ndarray:
    """One row for each text, in their order."""
    import ray.data

    with ray_session(address), ray_failures("the embedding"):
        gpu, _ = gpu_replicas(options.device, None, "the embedding")
        nodes = alive_nodes()
        cores = max(min(int(max(node.get("CPU", 0) for node in nodes)), _CORES_FOR_AN_ACTOR), 1)
        room = sum(node.get("GPU", 0) if gpu else node.get("CPU", 0) // cores for node in nodes)
        blocks = math.ceil(len(texts) / _BLOCK_TEXTS)
        # A block of texts of like length needs little padding.
        order = sorted(range(len(texts)), key=lambda place: -len(texts[place]))
        dataset = quiet_dataset([{"place": at, "text": texts[at]} for at in order], blocks)
        results = dataset.map_batches(
            EmbeddingActor,
            fn_constructor_args=(options, cores),
            batch_size=_BLOCK_TEXTS,
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=max(min(int(room), blocks), 1)),
            num_cpus=0 if gpu else cores,
            num_gpus=int(gpu),
        )
        rows: dict[int, np.ndarray] = {}
        for block in results.iter_batches(batch_size=None):
            if "error" in block:
                raise InputError(str(block["error"][0]))
            rows |= zip(block["place"].tolist(), block["vector"].copy(), strict=True)
        return np.stack([rows[place] for place in range(len(texts))])
