"""What every Ray Serve deployment here shares: its options, its life, and how errors and deaths reach a client."""

import asyncio
import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import psutil
import ray
from ray import serve

from engine.core.errors import InputError, Outage, ToolgroveError, one_line
from engine.core.sockets import listen, origin
from engine.distributed.resources import on_loopback

_REPLICA_DEATHS = 3
# Serve kills a proxy that is not up after three checks of 5 s, which a busy machine can miss.
_PATIENT = {"runtime_env": {"env_vars": {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20"}}}


def deployment(replica: type, name: str, *, replicas: int = 1, gpu: bool = False, **options: Any) -> Any:
    """Replicas reserve no CPU, so they leave room for Ray Data on two cores."""
    return serve.deployment(
        replica,
        name=name,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": 0, "num_gpus": int(gpu)},
        graceful_shutdown_timeout_s=2,
        graceful_shutdown_wait_loop_s=0.1,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
        **options,
    )


@contextmanager
def running(application: Any, name: str, *, route: str | None = None, clean_up: bool) -> Iterator[Any]:
    """Yield a handle to an application whose replica has `load_error`. A `route` needs `http_proxy` first."""
    with serve_started(clean_up=clean_up):
        try:
            handle = serve.run(application, name=name, route_prefix=route)
            if error := handle.load_error.remote().result():
                raise error
            yield handle
        finally:
            if clean_up:
                with suppress(Exception):
                    serve.delete(name)


@contextmanager
def serve_started(*, clean_up: bool = True) -> Iterator[None]:
    """Start Serve without HTTP, unless it runs. Whoever started it stops it, if it then serves nobody."""
    ours = not serve_is_running()
    try:
        if ours:
            serve.start(proxy_location="Disabled")
        yield
    finally:
        if ours and clean_up:
            _stop_if_idle()


@contextmanager
def http_proxy(host: str, port: int, *, embedded: bool) -> Iterator[str]:
    """Yields where Serve answers. A cluster has one such address, which whoever started Serve has chosen."""
    if serve_is_running():
        if not serve.status().proxies:
            raise InputError("Serve runs on this cluster without HTTP; try again later, or use --ray_address local")
        yield "the cluster's Serve, at "
        return
    if embedded:
        with listen(host, port) as probe:
            port = probe.getsockname()[1]
    elif not 0 < port < 1 << 16:
        raise InputError("on a cluster, --port must be from 1 to 65535")
    serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port}, controller_options=_PATIENT)
    try:
        yield origin(host, port)
    finally:
        if not embedded:
            _stop_if_idle()


def _stop_if_idle() -> None:
    """Serve's controller ends by killing itself, and Ray prints that as a failure."""
    with suppress(Exception), redirect_stdout(io.StringIO()):
        if not serve.status().applications:
            serve.shutdown()


def serve_is_running() -> bool:
    return any(actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True))


async def ask_replica(send: Callable[[], Any], owner: str) -> Any:
    """Raises an error that came back as a value. Serve does not retry what a dead replica held, so this does."""
    for attempt in range(_REPLICA_DEATHS):
        response = send()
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
    raise Outage(f"{owner}'s replica died {_REPLICA_DEATHS} times during one request")


def sendable(error: Exception) -> ToolgroveError:
    """Errors go back as values: Serve would retry a failed constructor, and wrap the rest in tracebacks."""
    return error if isinstance(error, ToolgroveError) else ToolgroveError(one_line(error))


def thread_share(replicas: int) -> int:
    """This replica's share of its node's cores. Ray would leave it one thread."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    here = next(node for node in nodes if node["NodeID"] == ray.get_runtime_context().get_node_id())
    physical = psutil.cpu_count(logical=False) or 1
    cores = min(int(here["Resources"].get("CPU", physical)), physical)
    return max(cores // math.ceil(replicas / len(nodes)), 1)


def listen_on_loopback_only() -> None:
    """Serve opens a replica's gRPC port on every interface, even where the node has only loopback."""
    from ray.serve._private import replica

    bind = getattr(replica, "add_port_to_grpc_server", None)
    if bind and on_loopback():
        replica.add_port_to_grpc_server = lambda server, address: bind(server, address.replace("[::]", "127.0.0.1"))
