"""What any group of Ray Train workers needs: a way to the driver's screen, and a private place to meet."""

import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.torch import TorchConfig
from ray.train.torch import config as ray_torch
from ray.util.queue import Queue


@contextmanager
def relayed(receive: Callable[[Any], None]) -> Iterator[Any]:
    """A queue whose items reach `receive`, on another thread. What that raises is raised at the end."""
    queue = Queue(actor_options={"num_cpus": 0})
    errors: list[Exception] = []

    def relay() -> None:
        with suppress(ray.exceptions.RayError):
            for item in iter(queue.get, None):
                try:
                    receive(item)
                except Exception as error:
                    errors.append(error)

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    try:
        yield queue
    finally:
        with suppress(ray.exceptions.RayError):
            queue.put(None)
        reader.join(30)
        queue.shutdown(force=True)
    if errors:
        raise errors[0]


@dataclass
class LoopbackConfig(TorchConfig):
    """For workers on one machine. They meet through a file in `folder`: torch's own store listens everywhere."""

    folder: str = ""

    @property
    def backend_cls(self) -> type:
        return _LoopbackBackend


class _LoopbackBackend(ray_torch._TorchBackend):
    def on_start(self, worker_group: Any, backend_config: LoopbackConfig) -> None:
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        worker_group.execute(_join, backend, f"file://{backend_config.folder}/{uuid.uuid4().hex}")


def _join(backend: str, store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
    ray_torch._set_torch_distributed_env_vars()
    ray_torch._setup_torch_process_group(backend, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), store)
