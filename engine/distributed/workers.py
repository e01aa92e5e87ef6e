"""A group of Ray Train workers: their resources, a private place to meet, and a way to the driver's screen."""

import os
import signal
import socket
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch import config as ray_torch
from ray.util.queue import Queue

from engine.distributed.resources import cpu_share, gpu_replicas, on_loopback, require


class Workers:
    """Raises `InputError` if the cluster can never hold them."""

    def __init__(self, device: str, count: int | None, cpus: int | None = None) -> None:
        self._gpu, self.count = gpu_replicas(device, count, "training")
        self.cpus = cpus or (1 if self._gpu else cpu_share(self.count))
        self._each: dict[str, float] = {"CPU": self.cpus, "GPU": int(self._gpu)}
        require("training", self.count, self._each)

    def run(self, work: Callable[[dict[str, Any]], Any], config: dict[str, Any]) -> Any:
        """Call `work` on every worker, in one torch process group. Returns the first worker's result."""
        with tempfile.TemporaryDirectory(prefix="toolgrove-") as scratch, _interruptible():
            trainer = TorchTrainer(
                work,
                train_loop_config=config,
                torch_config=_LoopbackConfig(folder=scratch) if on_loopback() else None,
                scaling_config=ray.train.ScalingConfig(
                    num_workers=self.count, use_gpu=self._gpu, resources_per_worker=self._each
                ),
                run_config=ray.train.RunConfig(storage_path=scratch),
            )
            return trainer.fit().return_value


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ray Train answers Ctrl-C by stopping the workers and exiting with success, and leaves its handler in place."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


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
class _LoopbackConfig(TorchConfig):
    """For workers on one machine. They meet through a file in `folder`: torch's own store listens everywhere."""

    folder: str = ""

    @property
    def backend_cls(self) -> type:
        return _LoopbackBackend


class _LoopbackBackend(ray_torch._TorchBackend):
    def on_start(self, worker_group: Any, backend_config: _LoopbackConfig) -> None:
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        worker_group.execute(_join, backend, f"file://{backend_config.folder}/{uuid.uuid4().hex}")


def _join(backend: str, store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
    ray_torch._set_torch_distributed_env_vars()
    ray_torch._setup_torch_process_group(backend, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), store)
