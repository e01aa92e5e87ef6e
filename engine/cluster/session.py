"""Join a Ray cluster or start an embedded Ray on loopback, and find out what it has for a job."""

import importlib
import logging
import math
import os
import secrets
import socket
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
import yaml

from engine.cluster.forking import fork_servers
from engine.cluster.ray_internals import bare_node, forget_authentication, one_machine
from engine.core.errors import InputError, ToolgroveError, one_line, redact
from engine.core.options import environment
from engine.models.plan import ModelPlan

# Turning statistics off is not enough: Ray then still posts a report that says so, and finds its own
# address by routing to a public one.
_LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# Without a dashboard, nothing would read these.
_UNRECORDED = {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}
# A fork is ready at once, and `ray.init` would wait for workers that are started ahead.
_ON_DEMAND = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
#: Serve kills a proxy that is not up after three checks of 5 s, which a busy machine can miss.
PATIENT_PROXY = {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20"}
#: For the workers of a Ray that only serves. A request then changes no thread, and goes by gRPC and not as a Ray task.
SERVING = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(1 << 30),
    "RAY_SERVE_PROXY_GC_THRESHOLD": "50000",
}
_STORE_BYTES = 1 << 30
#: Ray gives this label to the nodes that an autoscaler has started.
_NODE_GROUP = "ray.io/node-group"


@contextmanager
def ray_session(
    address: str | None, model: ModelPlan | None = None, env: Mapping[str, str] | None = None
) -> Iterator[bool]:
    """Yields whether the Ray is embedded. One that the caller has started is used as it is, and left running.

    An embedded Ray gets ready for the `model` as it starts, and gives `env` to its workers. This process imports
    Ray's libraries last, while the fork servers do.
    """
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray(\.|$)")
        stack.enter_context(_quiet("ray"))
        embedded = False
        if not ray.is_initialized():
            address = address or _started_here()
            embedded = address in (None, "local")
            stack.enter_context(_embedded(model, dict(env or {})) if embedded else _joined(str(address)))
        for library in ("ray.data", "ray.serve"):
            importlib.import_module(library)
        stack.enter_context(_quiet("ray", "ray.data", "ray.serve", "ray.tune"))
        yield embedded


@contextmanager
def _joined(address: str) -> Iterator[None]:
    if "://" in address:
        raise InputError("the Ray address must be a cluster's host:port; from outside it, use `ray job submit`")
    try:
        _init(address=address)
    except Exception as error:
        raise InputError(f"no Ray cluster answers at {address}: {one_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _embedded(model: ModelPlan | None, env: dict[str, str]) -> Iterator[None]:
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    needs_torch = bool(model and model.checkpoint and model.settings.runtime == "builtin")
    # Serve's channels would go through the user's HTTP proxy, even on loopback.
    exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112
    direct = {"no_grpc_proxy": ",".join(filter(None, [exempt, "127.0.0.1"]))}
    with (
        environment(**_LOOPBACK_ONLY, **_UNRECORDED, **_ON_DEMAND, **PATIENT_PROXY, **token, **direct),
        one_machine(),
        fork_servers(env, model=needs_torch) as launcher,
    ):
        try:
            with environment(**env), bare_node(launcher):
                os.environ.pop("RAY_ADDRESS", None)
                _init(address="local", include_dashboard=False, object_store_memory=_STORE_BYTES)
            yield
        finally:
            ray.shutdown()


def _init(**options: Any) -> None:
    """Ray's core reports, as an error, how Ray Data starts its actors; and it announces being told not to."""
    level = {"RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")}
    with environment(**level), open(os.devnull, "wb") as null, ExitStack() as restore:
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            restore.callback(os.close, saved)
            restore.callback(os.dup2, saved, descriptor)
            os.dup2(null.fileno(), descriptor)
        forget_authentication()
        ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)


def _started_here() -> str | None:
    """The address that `ray start` left on this machine, if that cluster still answers."""
    fallback = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    try:
        address = Path(os.environ.get("RAY_TMPDIR", fallback), "ray", "ray_current_cluster").read_text().strip()
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except (OSError, ValueError):
        return None
    return address


@contextmanager
def _quiet(*loggers: str) -> Iterator[None]:
    """Ray's libraries set their own log levels as they start, so filters do what levels cannot."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    handlers = [
        handler
        for name in loggers
        for handler in logging.getLogger(name).handlers
        if type(handler).__name__ != "SessionFileHandler"
    ]
    with ExitStack() as stack:
        for target in (*handlers, logging.getLogger("ray.serve")):
            target.addFilter(drop)
            stack.callback(target.removeFilter, drop)
        yield


def alive_nodes() -> list[dict[str, float]]:
    """The resources of each node."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def gpu_count() -> int:
    return int(sum(node.get("GPU", 0) for node in alive_nodes()))


def on_loopback() -> bool:
    """Whether this Ray is one machine that no other can join."""
    return ray.util.get_node_ip_address() == "127.0.0.1"


def most_nodes() -> list[dict[str, float]] | None:
    """The resources of each node at the cluster's largest, or None if it scales to limits that it does not tell.

    An autoscaler does not report its limits to Ray, but `ray up` leaves them in a file on the head.
    """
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


def gpu_replicas(device: str, asked: int | None, what: str, each: int = 1) -> tuple[bool, int]:
    """Whether each copy of a model takes `each` GPUs, and how many there are: by default as many as fit now, or one."""
    gpu = device == "cuda" or (device == "auto" and gpu_count() > 0)
    fit = sum(int(node.get("GPU", 0)) // each for node in alive_nodes())
    replicas = asked or (max(fit, 1) if gpu else 1)
    require(what, replicas, {"GPU": gpu * each})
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


def awaited_device(device: str) -> str:
    """For a large model, `auto` also takes a GPU that an autoscaler has yet to start."""
    if device != "auto" or gpu_count():
        return device
    if (nodes := most_nodes()) is None:
        raise InputError(
            "no GPU is up, and this cluster does not tell whether it can add one; "
            "give --device cuda to wait for one, or --device cpu"
        )
    return "cuda" if any(node.get("GPU") for node in nodes) else "cpu"


def model_replicas(plan: ModelPlan | None, asked: int | None) -> tuple[int, int]:
    """The GPUs that each replica takes, as only those of a local model do, and how many replicas there are."""
    if not (plan and plan.checkpoint):
        return 0, asked or 1
    settings = plan.settings
    device = "cuda" if settings.runtime in ("vllm", "sglang") else awaited_device(settings.device)
    gpu, replicas = gpu_replicas(device, asked, "the model", settings.tensor_parallel)
    return gpu * settings.tensor_parallel, replicas


def quiet_dataset(rows: list[dict[str, Any]], blocks: int) -> Any:
    """A dataset of these rows that shows no progress of its own."""
    import ray.data

    dataset = ray.data.from_items(rows, override_num_blocks=blocks)
    context = dataset.context
    context.enable_progress_bars = context.enable_operator_progress_bars = context.print_on_execution_start = False
    return dataset
