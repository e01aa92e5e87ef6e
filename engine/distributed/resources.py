"""What the cluster has for a job, and what to say when Ray fails one."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from engine.core.errors import InputError, ToolgroveError
from engine.core.secrets import redact

#: Ray gives this label to the nodes that an autoscaler has started.
_NODE_GROUP = "ray.io/node-group"


def alive_nodes() -> list[dict[str, float]]:
    """The resources of each node."""
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def gpu_count() -> int:
    return int(sum(node.get("GPU", 0) for node in alive_nodes()))


def on_loopback() -> bool:
    """Whether this Ray is one machine that no other can join."""
    import ray

    return ray.util.get_node_ip_address() == "127.0.0.1"


def most_nodes() -> list[dict[str, float]] | None:
    """The resources of each node at the cluster's largest, or None if it scales to limits that it does not tell.

    An autoscaler does not report its limits to Ray, but `ray up` leaves them in a file on the head.
    """
    import ray

    if not any(_NODE_GROUP in node["Labels"] for node in ray.nodes()):
        return alive_nodes()
    try:
        config = yaml.safe_load(Path("~/ray_bootstrap_config.yaml").expanduser().read_bytes())
        return [
            {"CPU": kind["resources"]["CPU"], "GPU": kind["resources"].get("GPU", 0)}
            for name, kind in config["available_node_types"].items()
            for _ in range(kind.get("max_workers", config["max_workers"]) + (name == config["head_node_type"]))
        ]
    except (OSError, KeyError, TypeError, yaml.YAMLError):
        return None


def require(what: str, count: int, each: dict[str, float]) -> None:
    """Refuse `count` processes that could never all be placed: Ray would wait for them for ever."""
    each = {name: amount for name, amount in each.items() if amount}
    nodes = most_nodes() if each else None
    if nodes is None:
        return
    room = sum(min(math.floor(node.get(name, 0) / amount) for name, amount in each.items()) for node in nodes)
    if room < count:
        needs = " and ".join(f"{amount:g} {name}" for name, amount in each.items())
        has = " and ".join(f"{sum(node.get(name, 0) for node in nodes):g} {name}" for name in each)
        raise InputError(
            f"{what} needs {count} x {needs}, and there is room for {room}: "
            f"Ray has at most {has} on {len(nodes)} node(s)"
        )


def gpu_replicas(device: str, asked: int | None, what: str) -> tuple[bool, int]:
    """Whether each copy of a model takes a GPU, and how many there are: by default one for each GPU, or one."""
    gpus = gpu_count()
    gpu = device == "cuda" or (device == "auto" and gpus > 0)
    replicas = asked or (max(gpus, 1) if gpu else 1)
    require(what, replicas, {"GPU": gpu})
    return gpu, replicas


def cpu_share(workers: int) -> int:
    """The most CPUs that each of so many workers can have on the nodes that are up, and at least one."""
    cpus = [int(node.get("CPU", 0)) for node in alive_nodes()]
    return next((share for share in range(max(cpus), 0, -1) if sum(count // share for count in cpus) >= workers), 1)


def last_line(error: Exception) -> str:
    """Ray's errors hold whole tracebacks, whose last line is the cause."""
    return " ".join(str(error).strip().rpartition("\n")[2].split())


@contextmanager
def ray_failures(work: str, *, secrets: Iterable[str] = (), advice: str = "") -> Iterator[None]:
    try:
        yield
    except ToolgroveError:
        raise
    except Exception as error:
        cause = redact(f"{type(error).__name__}: {last_line(error)}", secrets)
        raise ToolgroveError(f"Ray stopped {work} ({cause}){advice}") from error
