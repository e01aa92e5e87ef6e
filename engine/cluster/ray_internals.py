"""Every use of Ray's private and experimental names. `pyproject.toml` bounds Ray to the versions that have them."""

import asyncio
import functools
import importlib
import os
import pickle
import shlex
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import ray

from engine.core.errors import private_name

#: Keeps the requests of one session on one replica.
SESSION_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
#: The modules of the actors that Serve starts.
SERVE_ACTORS = tuple(f"ray.serve._private.{name}" for name in ("controller", "proxy", "replica"))
#: A raylet must have an agent, and ends if that does. This one only lives as long as its raylet.
_IDLE_AGENT = "import os, time\nraylet = os.getppid()\nwhile os.getppid() == raylet: time.sleep(0.2)"


def _name(module: str, name: str) -> Any:
    return private_name(importlib.import_module(module), name)


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = private_name(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def one_machine() -> AbstractContextManager[None]:
    """Keep a new Ray on loopback. Ray read the variable for this when it was imported."""
    return _replaced(importlib.import_module("ray._private.ray_constants"), "ENABLE_RAY_CLUSTER", False)


@contextmanager
def bare_node(launcher: list[str]) -> Iterator[None]:
    """A Ray that starts within this has no autoscaler, log monitor, dashboard process or dashboard agent.

    Each costs about a second of imports. The dashboard's process, which Ray starts even without a dashboard, is also
    the one that asks the cloud providers' metadata services where it runs. Python is given the `launcher` before each
    worker's arguments.
    """
    node, services = _name("ray._private.node", "Node"), importlib.import_module("ray._private.services")
    start_process = private_name(services, "start_ray_process")

    def no_dashboard(self: Any, **options: Any) -> None:
        # The raylet waits for the agent's ports, and Ray's libraries for the dashboard's address.
        for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
            name = _name("ray._raylet", f"{port}_PORT_NAME")
            _name("ray._raylet", "persist_port")(self.get_session_dir_path(), self.node_id, name, -1)
        key, space = (_name("ray._private.ray_constants", n) for n in ("DASHBOARD_ADDRESS", "KV_NAMESPACE_DASHBOARD"))
        self.get_gcs_client().internal_kv_put(key.encode(), b"127.0.0.1:0", True, space)

    def rewritten(word: str) -> str:
        flag, _, value = word.partition("=")
        if flag == "--dashboard_agent_command":
            return f"{flag}={shlex.join([sys.executable, '-I', '-S', '-c', _IDLE_AGENT])}"
        if flag == "--python_worker_command" and launcher:
            python, set_up, *worker = shlex.split(value)
            if worker[0].endswith(".py"):
                return f"{flag}={shlex.join([python, set_up, *launcher, *worker])}"
        return word

    def start(command: list[str], *arguments: Any, **options: Any) -> Any:
        return start_process(list(map(rewritten, command)), *arguments, **options)

    with ExitStack() as stack:
        for name in ("start_monitor", "start_log_monitor"):
            stack.enter_context(_replaced(node, name, lambda self: None))
        stack.enter_context(_replaced(node, "start_api_server", no_dashboard))
        stack.enter_context(_replaced(services, "start_ray_process", start))
        # To find out, Ray would import all that the dashboard needs.
        stack.enter_context(
            _replaced(importlib.import_module("ray._private.utils"), "get_dashboard_dependency_error", lambda: None)
        )
        yield


def prompt_polling() -> AbstractContextManager[None]:
    """Serve's client asks only once a second whether an application is up."""
    return _replaced(importlib.import_module("ray.serve._private.client"), "CLIENT_POLLING_INTERVAL_S", 0.05)


def with_own_transport(handle: Any) -> Any:
    """A handle that the driver made would keep the driver's way to send requests, and not take this worker's."""
    return handle.options(_by_reference=not _name("ray.serve._private.constants", "RAY_SERVE_USE_GRPC_BY_DEFAULT"))


def ask_proxy_less() -> None:
    """Spare this replica two calls for each HTTP request, which only the request's body then costs.

    One looks the proxy up. The answer is kept for a second, which is less than a new proxy takes to start. The other
    waits for the client to leave, at which the proxy cancels the request anyway.
    """
    request = _name("ray.serve._private.common", "StreamingHTTPRequest")
    private_name(request, "receive_asgi_messages")
    proxy_at = functools.lru_cache(16)(lambda name, second: ray.get_actor(name, namespace="serve"))

    async def receive(self: Any, metadata: Any) -> bytes:
        if getattr(self, "has_body", False):
            await asyncio.Future()
        proxy = proxy_at(private_name(self, "_proxy_actor_name"), int(time.monotonic()))
        sent = await proxy.receive_asgi_messages.remote(metadata)
        self.has_body = any(each["type"] == "http.request" and not each.get("more_body") for each in pickle.loads(sent))
        return sent

    request.receive_asgi_messages = receive


def forget_authentication() -> None:
    """Ray would keep the authentication mode and the token of this process's first cluster."""
    _name("ray._raylet", "Config").initialize("")
    _name("ray._raylet", "AuthenticationTokenLoader").instance().reset_cache()


def bind_replica_to_loopback() -> None:
    """Serve opens a replica's gRPC port on every interface, even where the node has only loopback."""
    replica: Any = importlib.import_module("ray.serve._private.replica")
    bind = private_name(replica, "add_port_to_grpc_server")
    replica.add_port_to_grpc_server = lambda server, address: bind(server, address.replace("[::]", "127.0.0.1"))


def loopback_torch_config(folder: str, timeout: int) -> Any:
    """For workers on one machine. They meet through a file in `folder`, since torch's own store listens everywhere."""
    config, backend = (_name("ray.train.torch.config", name) for name in ("TorchConfig", "_TorchBackend"))

    def on_start(self: Any, workers: Any, config: Any) -> None:
        kind = "nccl" if workers.get_resources_per_worker().get("GPU") else "gloo"
        workers.execute(_join, kind, f"file://{folder}/{uuid.uuid4().hex}", config.timeout_s)

    own = type("Loopback", (config,), {"backend_cls": type("LoopbackBackend", (backend,), {"on_start": on_start})})
    return own(timeout_s=timeout)


def training_variables(variables: dict[str, str]) -> AbstractContextManager[None]:
    """Add to the runtime environment of Ray Train's controller, which the actors that it starts inherit."""
    trainer, name = importlib.import_module("ray.train.v2.api.data_parallel_trainer"), "get_env_vars_to_propagate"
    usual = _name("ray.train.v2._internal.constants", name)
    return _replaced(trainer, name, lambda: usual() | variables)


def _join(backend: str, store: str, timeout: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
    _name("ray.train.torch.config", "_set_torch_distributed_env_vars")()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    _name("ray.train.torch.config", "_setup_torch_process_group")(backend, rank, size, store, timeout)
