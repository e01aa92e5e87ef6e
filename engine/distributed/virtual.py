"""The tool service as a Ray Serve application, with the simulator's model in a deployment of its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from engine.core.errors import InputError, ToolgroveError, one_line, redact
from engine.distributed.cluster import ray_session
from engine.distributed.replicas import listen_on_loopback_only, serve_is_running
from engine.distributed.resources import gpu_replicas
from engine.distributed.serving import ServedModel, deployed
from engine.runs.assembly import build_model
from engine.runs.plan import LOCAL
from engine.runs.virtual import VirtualPlan, listen
from engine.toolbench.virtual import ROUTE

_NAME = "toolgrove-virtual"
_IN_FLIGHT = 1024
# Serve kills a proxy that is not up after three checks of 5 s, which a busy machine can miss.
_PATIENT = {"runtime_env": {"env_vars": {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20"}}}


class VirtualReplica:
    """There is only one, so that equal requests meet and share a reply."""

    def __init__(self, virtual: VirtualPlan, handle: Any) -> None:
        listen_on_loopback_only()
        remote = virtual.simulates and virtual.plan.remote
        self._service = virtual.build(build_model(virtual.plan) if remote else handle and ServedModel(handle))

    async def __call__(self, request: Request) -> Response:
        return await self._service.handle(request)


@contextmanager
def served(virtual: VirtualPlan, host: str, port: int) -> Iterator[str]:
    """Yields where the service answers. On a cluster, `host` and `port` are those of the head node."""
    with ExitStack() as stack:
        embedded = stack.enter_context(ray_session(virtual.plan.settings.ray_address))
        try:
            url = _start_serve(host, port, stack, embedded)
            handle = stack.enter_context(_model(virtual, embedded)) if _hosts_model(virtual) else None
            deployment = serve.deployment(
                VirtualReplica,
                name="service",
                ray_actor_options={"num_cpus": 0},
                max_ongoing_requests=_IN_FLIGHT,
                graceful_shutdown_timeout_s=2,
                graceful_shutdown_wait_loop_s=0.1,
                logging_config={"log_level": "WARNING", "enable_access_log": False},
            )
            if not embedded:
                stack.callback(_quietly, serve.delete, _NAME)
            serve.run(deployment.bind(virtual, handle), name=_NAME, route_prefix=ROUTE)
        except ToolgroveError:
            raise
        except Exception as error:
            last = one_line(ToolgroveError(str(error).strip().rpartition("\n")[2]))
            raise ToolgroveError(f"Ray Serve did not start: {redact(last, virtual.plan.secrets())}") from error
        yield url


def _start_serve(host: str, port: int, stack: ExitStack, embedded: bool) -> str:
    """A cluster has one HTTP address for Serve, which whoever started Serve has chosen."""
    if serve_is_running():
        if not serve.status().proxies:
            raise InputError("Serve runs on this cluster without HTTP; try again later, or use --ray_address local")
        return f"{ROUTE}, at the HTTP address of the cluster's Serve"
    url = f"http://{host}:{port}{ROUTE}"
    if embedded:
        listener, url = listen(host, port)
        with listener:
            port = listener.getsockname()[1]
    elif not 0 < port < 1 << 16:
        raise InputError("on a cluster, --port must be from 1 to 65535")
    else:
        stack.callback(_quietly, lambda: serve.status().applications or serve.shutdown())
    serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port}, controller_options=_PATIENT)
    return url


def _hosts_model(virtual: VirtualPlan) -> bool:
    return virtual.simulates and not virtual.plan.remote


def _model(virtual: VirtualPlan, embedded: bool) -> Any:
    plan = virtual.plan
    device = plan.settings.device if plan.backbone == LOCAL else "cpu"
    gpu, replicas = gpu_replicas(device, plan.settings.num_replicas, "the model")
    return deployed(plan, f"{_NAME}-model", replicas=replicas, gpu=gpu, in_flight=_IN_FLIGHT, clean_up=not embedded)


def _quietly(clean_up: Any, *arguments: Any) -> None:
    with suppress(Exception):
        clean_up(*arguments)
