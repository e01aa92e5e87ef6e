"""Find out what a machine can run, and what it lacks. Nothing is downloaded, and no key's value is read out."""

import os
import platform
import shutil
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import psutil

from engine.core.errors import InputError, one_line
from engine.core.folder import Folder
from engine.core.version import __version__
from engine.runs.settings import Settings, environment_names

GIB = 2**30
_PACKAGES = ("ray", "torch", "transformers")
# Loading holds a model in 32 bits on a CPU, beside its packed copy. A GPU holds it in 16, beside the cache.
_BYTES_PER_WEIGHT = {"cpu": 8, "gpu": 2.6}
_LITTLE_DISK = 20 * GIB


@dataclass(frozen=True, slots=True)
class Finding:
    """With a `limit` some work is slower or out of reach. With a `fault` jobs will fail."""

    subject: str
    state: Literal["ok", "limit", "fault"]
    text: str


def examine() -> list[Finding]:
    return [_software(), *_models(), _faiss(), _training(), _disk(), _environment()]


def examine_storage(location: str, written: Sequence[str] = ()) -> Finding:
    """Write, read and delete a file. `written` names files that the driver put there, which must be visible."""
    name = f".doctor-{uuid.uuid4().hex}"
    try:
        folder = Folder(location)
        if not all(map(folder.read, written)):
            return Finding("storage", "fault", f"{folder.name} is not the driver's; use a URI or a shared mount")
        folder.make()
        folder.write(name, b"probe")
        folder.delete(name)
    except InputError as error:
        return Finding("storage", "fault", one_line(error))
    return Finding("storage", "ok", f"{folder.name} can be read and written")


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _software() -> Finding:
    versions = {"Python": platform.python_version(), "toolgrove": __version__} | {p: _installed(p) for p in _PACKAGES}
    text = ", ".join(f"{name} {version or 'is missing'}" for name, version in versions.items())
    return Finding("software", "ok" if all(versions.values()) else "fault", text)


def _models() -> Iterator[Finding]:
    try:
        from engine.models.local.machine import gpus, kernel_bits
    except (ImportError, OSError) as error:
        yield Finding("local models", "fault", f"torch does not load: {one_line(error)}")
        return
    free = psutil.virtual_memory().available
    size = f"{psutil.cpu_count(logical=False)} cores, {free / GIB:.0f} GiB free: {_fits(free, 'cpu')}"
    if bits := kernel_bits():
        yield Finding("CPU", "ok", f"{size}; the fast kernel has {bits}-bit vectors")
    else:
        yield Finding("CPU", "limit", f"{size}; install a C compiler with OpenMP for the fast kernel and int8")
    if cards := gpus():
        name, memory = min(cards, key=lambda card: card[1])
        yield Finding("GPU", "ok", f"{len(cards)} of {name}, {memory / GIB:.0f} GiB: {_fits(memory, 'gpu')}")
    elif shutil.which("nvidia-smi"):
        yield Finding("GPU", "limit", "torch finds none; if there is one, check the driver and torch's CUDA build")
    else:
        yield Finding("GPU", "limit", "none; for a 7B model, use an endpoint or a cluster")


def _fits(memory: int, device: str) -> str:
    return f"models of up to about {memory / _BYTES_PER_WEIGHT[device] / 1e9:.1f}B weights"


def _faiss() -> Finding:
    builds = [name for name in ("faiss-cpu", "faiss-gpu") if _installed(name)]
    if len(builds) == 1:
        return Finding("retrieval", "ok", f"{builds[0]} {_installed(builds[0])}")
    if builds:
        return Finding("retrieval", "fault", "faiss-cpu and faiss-gpu clash; uninstall both, then install one")
    return Finding("retrieval", "limit", "install faiss-cpu, or faiss-gpu on a GPU node")


def _training() -> Finding:
    if version := _installed("deepspeed"):
        return Finding("training", "ok", f"deepspeed {version}")
    return Finding("training", "limit", "install deepspeed")


def _disk() -> Finding:
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = Path(HF_HUB_CACHE)
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    text = f"{free / GIB:.0f} GiB free for downloads in {cache}"
    if free < _LITTLE_DISK:
        return Finding("disk", "limit", f"{text}; a 7B model takes 14, and HF_HOME moves the folder")
    return Finding("disk", "ok", text)


def _environment() -> Finding:
    names = [name for setting in Settings.model_fields for name in environment_names(setting) if os.environ.get(name)]
    return Finding("environment", "ok", f"set: {', '.join(names)}" if names else "no key or service is set")
