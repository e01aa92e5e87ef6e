"""What the cluster has for a job, and what to say when Ray fails one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from engine.core.errors import InputError, ToolgroveError, one_line, redact


def alive_nodes() -> list[dict[str, float]]:
    """The resources of each node."""
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def gpu_count() -> int:
    return int(sum(node.get("GPU", 0) for node in alive_nodes()))


def gpu_replicas(device: str, asked: int | None, embedded: bool, what: str) -> tuple[bool, int]:
    """Whether each copy of a model takes a GPU, and how many there are: by default one for each GPU, or one."""
    gpus = gpu_count()
    gpu = device == "cuda" or (device == "auto" and gpus > 0)
    replicas = asked or (max(gpus, 1) if gpu else 1)
    # A cluster may yet scale up to what is asked; an embedded Ray cannot.
    if gpu and embedded and replicas > gpus:
        raise InputError(f"{what} needs {replicas} GPU(s), one for each replica, and this machine has {gpus}")
    return gpu, replicas


@contextmanager
def ray_failures(work: str, *, secrets: Iterable[str] = (), advice: str = "") -> Iterator[None]:
    """Ray's errors hold whole tracebacks, whose last line is the cause."""
    try:
        yield
    except ToolgroveError:
        raise
    except Exception as error:
        last = one_line(ToolgroveError(str(error).strip().rpartition("\n")[2]))
        cause = redact(f"{type(error).__name__}: {last}", secrets)
        raise ToolgroveError(f"Ray stopped {work} ({cause}){advice}") from error
