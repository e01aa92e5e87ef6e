"""A model as a Ray Serve deployment, and the client that search actors reach it with."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from engine.core.errors import Outage, ToolgroveError, one_line
from engine.core.model import Completion, Model, Request
from engine.runs.assembly import build_model
from engine.runs.plan import Plan

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_REPLICA_DEATHS = 3


class ModelReplica:
    """Errors go back as values: Serve would retry a failed constructor, and wrap the rest in tracebacks."""

    def __init__(self, plan: Plan, replicas: int) -> None:
        _listen_on_loopback_only()
        self._model: Model | None = None
        self._error: ToolgroveError | None = None
        try:
            self._model = build_model(plan, _threads(replicas))
        except Exception as error:
            self._error = _sendable(error)

    async def load_error(self) -> ToolgroveError | None:
        return self._error

    async def complete(self, request: Request) -> Completion | ToolgroveError | None:
        try:
            return await self._model.complete(request) if self._model else self._error
        except Exception as error:
            return _sendable(error)


def _sendable(error: Exception) -> ToolgroveError:
    return error if isinstance(error, ToolgroveError) else ToolgroveError(one_line(error))


def _threads(replicas: int) -> int:
    """This replica's share of its node's cores. Ray would leave it one thread."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    here = next(node for node in nodes if node["NodeID"] == ray.get_runtime_context().get_node_id())
    physical = psutil.cpu_count(logical=False) or 1
    cores = min(int(here["Resources"].get("CPU", physical)), physical)
    return max(cores // math.ceil(replicas / len(nodes)), 1)


def _listen_on_loopback_only() -> None:
    """Serve opens a replica's gRPC port on every interface, even where the node has only loopback."""
    from ray.serve._private import replica

    bind = getattr(replica, "add_port_to_grpc_server", None)
    if bind and ray.util.get_node_ip_address() == "127.0.0.1":
        replica.add_port_to_grpc_server = lambda server, address: bind(server, address.replace("[::]", "127.0.0.1"))


@contextmanager
def deployed(plan: Plan, name: str, *, replicas: int, gpu: bool, in_flight: int, clean_up: bool) -> Iterator[Any]:
    """Yield a handle to the model. Replicas reserve no CPU, so they leave room for Ray Data on two cores."""
    deployment = serve.deployment(
        ModelReplica,
        name="model",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": 0, "num_gpus": int(gpu)},
        # A request waits for its own replica, however busy: another would not have its prefix.
        max_ongoing_requests=2 * in_flight,
        request_router_config=RequestRouterConfig(
            request_router_class=_ROUTER, request_router_kwargs={"num_fallback_replicas": 0}
        ),
        graceful_shutdown_timeout_s=2,
        graceful_shutdown_wait_loop_s=0.1,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
    ours = not _serve_is_running()
    try:
        if ours:
            serve.start(proxy_location="Disabled")
        handle = serve.run(deployment.bind(plan, replicas), name=name, route_prefix=None)
        if error := handle.load_error.remote().result():
            raise error
        yield handle
    finally:
        if clean_up:
            with suppress(Exception):
                serve.delete(name)
                if ours and not serve.status().applications:
                    serve.shutdown()


def _serve_is_running() -> bool:
    return any(actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True))


class ServedModel:
    """Keeps a search on one replica. Serve does not retry what a dead replica held, so this does."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def complete(self, request: Request) -> Completion:
        handle = self._handle.options(method_name="complete", session_id=request.session)
        for attempt in range(_REPLICA_DEATHS):
            response = handle.remote(request)
            try:
                result = await response
            except asyncio.CancelledError:
                response.cancel()
                raise
            except ray.exceptions.RayActorError:
                await asyncio.sleep(attempt + 1)
                continue
            if isinstance(result, ToolgroveError):
                raise result
            return result
        raise Outage(f"the model's replica died {_REPLICA_DEATHS} times during one request")
