"""Find out what a machine, or each node of a cluster, can run. Nothing is downloaded, and no key is read out."""

import os
import platform
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import psutil

from engine.core.errors import InputError, one_line
from engine.core.folder import Folder
from engine.core.version import __version__
from engine.inference.plan import Settings

GIB = 2**30
_PACKAGES = ("ray", "torch", "transformers")
# Loading holds a model in 32 bits on a CPU, beside its packed copy. A GPU holds it in 16, beside the cache.
_BYTES_PER_WEIGHT = {"cpu": 8, "gpu": 2.6}
_LITTLE_DISK = 20 * GIB
NODE_SECONDS = 180


@dataclass(frozen=True, slots=True)
class Check:
    """With a `limit` some work is slower or out of reach. With a `fault` jobs will fail."""

    subject: str
    state: Literal["ok", "limit", "fault"]
    text: str


def check_machine() -> list[Check]:
    return [_software(), *_models(), _faiss(), _training(), _disk(), _environment()]


def check_storage(location: str, written: Sequence[str] = ()) -> Check:
    """Write, read and delete a file. `written` names files that the driver put there, which must be visible."""
    name = f".doctor-{uuid.uuid4().hex}"
    try:
        folder = Folder(location)
        if not all(map(folder.read, written)):
            return Check("storage", "fault", f"{folder.name} is not the driver's; use a URI or a shared mount")
        folder.make()
        folder.write(name, b"probe")
        folder.delete(name)
    except InputError as error:
        return Check("storage", "fault", one_line(error))
    return Check("storage", "ok", f"{folder.name} can be read and written")


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _software() -> Check:
    versions = {"Python": platform.python_version(), "toolgrove": __version__} | {p: _installed(p) for p in _PACKAGES}
    text = ", ".join(f"{name} {version or 'is missing'}" for name, version in versions.items())
    return Check("software", "ok" if all(versions.values()) else "fault", text)


def _models() -> Iterator[Check]:
    try:
        from engine.models.local.runtime import gpus, kernel_bits
    except (ImportError, OSError) as error:
        yield Check("local models", "fault", f"torch does not load: {one_line(error)}")
        return
    free = psutil.virtual_memory().available
    size = f"{psutil.cpu_count(logical=False)} cores, {free / GIB:.0f} GiB free: {_fits(free, 'cpu')}"
    if bits := kernel_bits():
        yield Check("CPU", "ok", f"{size}; the fast kernel has {bits}-bit vectors")
    else:
        yield Check("CPU", "limit", f"{size}; install a C compiler with OpenMP for the fast kernel and int8")
    if cards := gpus():
        name, memory = min(cards, key=lambda card: card[1])
        yield Check("GPU", "ok", f"{len(cards)} of {name}, {memory / GIB:.0f} GiB: {_fits(memory, 'gpu')}")
    elif shutil.which("nvidia-smi"):
        yield Check("GPU", "limit", "torch finds none; if there is one, check the driver and torch's CUDA build")
    else:
        yield Check("GPU", "limit", "none; for a 7B model, use an endpoint or a cluster")


def _fits(memory: int, device: str) -> str:
    return f"models of up to about {memory / _BYTES_PER_WEIGHT[device] / 1e9:.1f}B weights"


def _faiss() -> Check:
    builds = [name for name in ("faiss-cpu", "faiss-gpu") if _installed(name)]
    if len(builds) == 1:
        return Check("retrieval", "ok", f"{builds[0]} {_installed(builds[0])}")
    if builds:
        return Check("retrieval", "fault", "faiss-cpu and faiss-gpu clash; uninstall both, then install one")
    return Check("retrieval", "limit", "install faiss-cpu, or faiss-gpu on a GPU node")


def _training() -> Check:
    if version := _installed("deepspeed"):
        return Check("training", "ok", f"deepspeed {version}")
    return Check("training", "limit", "install deepspeed")


def _disk() -> Check:
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = Path(HF_HUB_CACHE)
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    text = f"{free / GIB:.0f} GiB free for downloads in {cache}"
    if free < _LITTLE_DISK:
        return Check("disk", "limit", f"{text}; a 7B model takes 14, and HF_HOME moves the folder")
    return Check("disk", "ok", text)


def _environment() -> Check:
    names = [
        name for setting in Settings.model_fields for name in Settings.note(setting, "env") if os.environ.get(name)
    ]
    return Check("environment", "ok", f"set: {', '.join(names)}" if names else "no key or service is set")


def survey(address: str, storage: str | None) -> dict[str, list[Check]]:
    """The checks of each node, under its address and the start of its id."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from engine.cluster.session import last_line, ray_session

    def collect(result: Any) -> list[Check]:
        try:
            return ray.get(result, timeout=1)
        except ray.exceptions.RayError as error:
            return [Check("software", "fault", f"the node cannot run Toolgrove: {last_line(error)}")]

    with ray_session(address), _marked(storage) as marks:
        # Otherwise Ray hides the GPUs from a task that reserves none.
        environment = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        task = ray.remote(num_cpus=0, max_retries=0, runtime_env=environment)(check_node)
        pending = {
            f"{node['NodeManagerAddress']} ({node['NodeID'][:6]})": task.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote(storage, marks)
            for node in ray.nodes()
            if node["Alive"]
        }
        ray.wait(list(pending.values()), num_returns=len(pending), timeout=NODE_SECONDS)
        return {name: collect(result) for name, result in pending.items()}


def check_node(storage: str | None, marks: Sequence[str] = ()) -> list[Check]:
    return check_machine() + ([check_storage(storage, marks)] if storage else [])


@contextmanager
def _marked(storage: str | None) -> Iterator[list[str]]:
    """A path can be writable on every node and still be a different folder on each, so they look for a mark."""
    if not storage:
        yield []
        return
    folder, name = Folder(storage), f".doctor-{uuid.uuid4().hex}"
    folder.make()
    folder.write(name, b"mark")
    try:
        yield [name]
    finally:
        folder.delete(name)
