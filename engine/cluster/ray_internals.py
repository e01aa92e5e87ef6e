"""Every use of Ray's private and experimental names. `pyproject.toml` bounds Ray to the versions that have them."""

import importlib
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from engine.core.errors import private_name

#: Keeps the requests of one session on one replica.
SESSION_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


def _name(module: str, name: str) -> Any:
    return private_name(importlib.import_module(module), name)


@contextmanager
def one_machine() -> Iterator[None]:
    """Keep a new Ray on loopback. Ray read the variable for this when it was imported."""
    constants: Any = importlib.import_module("ray._private.ray_constants")
    before, constants.ENABLE_RAY_CLUSTER = private_name(constants, "ENABLE_RAY_CLUSTER"), False
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = before


def forget_authentication() -> None:
    """Ray would keep the authentication mode and the token of this process's first cluster."""
    _name("ray._raylet", "Config").initialize("")
    _name("ray._raylet", "AuthenticationTokenLoader").instance().reset_cache()


def bind_replica_to_loopback() -> None:
    """Serve opens a replica's gRPC port on every interface, even where the node has only loopback."""
    replica: Any = importlib.import_module("ray.serve._private.replica")
    bind = private_name(replica, "add_port_to_grpc_server")
    replica.add_port_to_grpc_server = lambda server, address: bind(server, address.replace("[::]", "127.0.0.1"))


def loopback_torch_config(folder: str) -> Any:
    """For workers on one machine. They meet through a file in `folder`, since torch's own store listens everywhere."""
    config, backend = (_name("ray.train.torch.config", name) for name in ("TorchConfig", "_TorchBackend"))

    def on_start(self: Any, workers: Any, config: Any) -> None:
        kind = "nccl" if workers.get_resources_per_worker().get("GPU") else "gloo"
        workers.execute(_join, kind, f"file://{folder}/{uuid.uuid4().hex}")

    return type("Loopback", (config,), {"backend_cls": type("LoopbackBackend", (backend,), {"on_start": on_start})})()


def _join(backend: str, store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
    _name("ray.train.torch.config", "_set_torch_distributed_env_vars")()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    _name("ray.train.torch.config", "_setup_torch_process_group")(backend, rank, size, store)
