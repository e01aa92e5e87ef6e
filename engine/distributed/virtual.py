"""The tool service as a Ray Serve application, with the simulator's model in a deployment of its own."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from engine.distributed.cluster import ray_session
from engine.distributed.replicas import deployment, http_proxy, listen_on_loopback_only, running
from engine.distributed.resources import ray_failures
from engine.distributed.serving import ServedModel, deployed, model_replicas
from engine.runs.assembly import build_model
from engine.runs.virtual import VirtualPlan
from engine.toolbench.virtual import ROUTE
from engine.web.guards import Guarded
from engine.web.options import Address

_NAME = "toolgrove-virtual"
_IN_FLIGHT = 1024


class VirtualReplica:
    """There is only one, so that equal requests meet and share a reply."""

    def __init__(self, virtual: VirtualPlan, handle: Any, address: Address) -> None:
        listen_on_loopback_only()
        self._token = address.secret
        remote = virtual.simulates and virtual.plan.remote
        self._service = virtual.build(build_model(virtual.plan) if remote else handle and ServedModel(handle))

    async def load_error(self) -> None:
        """What can fail to load is the model, whose own deployment reports it."""

    async def __call__(self, request: Request) -> Response:
        return Guarded(ROUTE, self._service.handle, self._token)


@contextmanager
def served(virtual: VirtualPlan, address: Address) -> Iterator[str]:
    """Yields where the service answers. On a cluster, the `address` is that of the head node."""
    with (
        ray_session(virtual.plan.settings.ray_address) as embedded,
        ray_failures("the tool service", secrets=virtual.plan.secrets()),
        http_proxy(address.host, address.port, embedded=embedded) as url,
        _model(virtual, embedded) as handle,
    ):
        service = deployment(VirtualReplica, "service", max_ongoing_requests=_IN_FLIGHT).bind(virtual, handle, address)
        with running(service, _NAME, route=ROUTE, clean_up=not embedded):
            yield url + ROUTE


def _model(virtual: VirtualPlan, embedded: bool) -> AbstractContextManager[Any]:
    plan = virtual.plan
    if plan.remote or not virtual.simulates:
        return nullcontext()
    gpu, replicas = model_replicas(plan, plan.settings.num_replicas)
    return deployed(plan, f"{_NAME}-model", replicas=replicas, gpu=gpu, in_flight=_IN_FLIGHT, clean_up=not embedded)
