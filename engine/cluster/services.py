"""The HTTP services as Ray Serve applications: agents in front of the model and the retriever, and the tool service."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import ray
from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve
from starlette.responses import Response

from engine.cluster import deployments
from engine.cluster.deployments import Replica, ServedModel, ask_replica, deployment, http_proxy, http_service, running
from engine.cluster.executor import IN_FLIGHT_PER_ACTOR, IN_FLIGHT_PER_GPU
from engine.cluster.ray_internals import ask_proxy_less, with_own_transport
from engine.cluster.retriever import ServedRetriever, embed_on_ray, retriever_deployment
from engine.cluster.session import alive_nodes, model_replicas, ray_failures
from engine.core.errors import InputError, ToolgroveError
from engine.core.model import Model
from engine.core.terminal import tell_slowdown
from engine.execution import DEFAULT_IN_FLIGHT
from engine.models.loading import build_model
from engine.retrieval.lookup import Corpus
from engine.toolbench.virtual import ROUTE
from engine.web.agent import ServicePlan
from engine.web.app import build_app
from engine.web.guards import Guarded
from engine.web.options import Address
from engine.web.service import Hub, Probe, Service
from engine.web.tool_service import VirtualPlan

NAME = "toolgrove"
_CPUS_PER_AGENT = 4
_LOOKUPS_PER_RETRIEVER = 32
#: Serve lets in so many more requests than an agent's queue takes. The agent can then refuse them at once.
_HEADROOM = 1024
#: A tool or a model of the user's may keep a replica's loop busy for long.
_WATCHED: dict[str, Any] = {"health_check_period_s": 1, "health_check_timeout_s": 300}
_SCALING = {"upscale_delay_s": 5, "downscale_delay_s": 300, "look_back_period_s": 10, "metrics_interval_s": 2}


@serve.ingress()
class AgentReplica(Replica):
    """`parts` has the handles of those that are deployed: `model`, `retriever` and `hub`.

    The model may grow to `replicas`, and Serve adds one when each has more than `target` requests.
    """

    def __init__(self, planned: ServicePlan, slots: int, replicas: int, target: int, **parts: Any) -> None:
        async def room() -> int:
            """What the model's caches hold, but enough for Serve to add the last replica."""
            capacity = await ask_replica(parts["model"].capacity.remote, "the model")
            return max(capacity * replicas, target * (replicas - 1) + 1) if capacity else slots

        super().__init__()
        ask_proxy_less()
        self._probes: dict[str, Probe] = {
            name: partial(ask_replica, parts[name].load_error.remote, f"the {name}")
            for name in ("model", "retriever")
            if name in parts
        }
        self._model = parts.get("model")
        self._service = Service(
            planned,
            ServedModel(with_own_transport(parts["model"])) if "model" in parts else build_model(planned.plan.model),
            ServedRetriever(parts["retriever"]) if "retriever" in parts else None,
            slots=slots,
            hub=_ServedHub(parts["hub"]) if "hub" in parts else None,
            probes=self._probes,
            room=room if "model" in parts and not planned.plan.settings.num_thread else None,
        )

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_app(self._service)

    async def load_error(self) -> ToolgroveError | None:
        try:
            for probe in self._probes.values():
                await probe()
        except ToolgroveError as error:
            return error
        return None

    async def slowdown(self) -> str | None:
        return await ask_replica(self._model.slowdown.remote, "the model") if self._model else None


class HubReplica(Replica, Hub):
    def __init__(self) -> None:
        Replica.__init__(self)
        Hub.__init__(self)


class _ServedHub(Hub):
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def wait(self, host: str, interval: float) -> None:
        await ask_replica(lambda: self._handle.wait.remote(host, interval), "the hub")

    async def report(self, replica: str, snapshot: list[Metric]) -> bytes:
        return await ask_replica(lambda: self._handle.report.remote(replica, snapshot), "the hub")


def compose(planned: ServicePlan, index: Any) -> Any:
    """`index` is the retriever's, or a reference to it, or None. The retriever runs on CPUs."""
    plan, options, settings = planned.plan.model, planned.options, planned.plan.settings
    least = settings.num_replicas or 1
    if least > (options.max_replicas or least):
        raise InputError("--max_replicas is below --num_replicas")
    gpus, most = model_replicas(plan, options.max_replicas or settings.num_replicas)
    agents = options.max_agents or max(int(sum(node.get("CPU", 0) for node in alive_nodes())) // _CPUS_PER_AGENT, 1)
    slots = settings.num_thread or (IN_FLIGHT_PER_GPU if gpus else DEFAULT_IN_FLIGHT) * most
    target = math.ceil(slots / most / 2)

    def scaled(fixed: Any, low: int, high: int, target: int) -> Any:
        """A replica is added once each has more than `target` requests. One that is removed ends its work first."""
        scaling = {"min_replicas": low, "max_replicas": high, "target_ongoing_requests": target, **_SCALING}
        return fixed.options(autoscaling_config=scaling, graceful_shutdown_timeout_s=settings.max_seconds, **_WATCHED)

    parts = {}
    if not plan.remote:
        model = deployments.model_deployment(replicas=least, gpus=gpus, in_flight=slots * agents)
        parts["model"] = scaled(model, least, most, target).bind(plan, most)
    if index is not None:
        parts["retriever"] = scaled(retriever_deployment(), 1, agents, _LOOKUPS_PER_RETRIEVER).bind(index, agents)
    if agents > 1:
        parts["hub"] = deployment(HubReplica, "hub", max_ongoing_requests=_HEADROOM * agents, **_WATCHED).bind()
    agent = deployment(AgentReplica, "agent", max_ongoing_requests=slots + options.max_queue + _HEADROOM)
    return scaled(agent, 1, agents, min(slots, IN_FLIGHT_PER_ACTOR)).bind(planned, slots, most, target, **parts)


@contextmanager
def served_agent(planned: ServicePlan, corpus: Corpus | None, *, embedded: bool) -> Iterator[str]:
    """Within a Ray session. Yields where the service answers, once it does."""
    address, options = planned.plan.settings.ray_address, planned.options
    failures = ray_failures("the service", secrets=planned.plan.secrets())
    with failures, http_proxy(options.host, options.port, embedded=embedded) as url:
        stored = None
        if corpus:
            embed = None if embedded else partial(embed_on_ray, options=corpus.options, address=address)
            stored = ray.put(corpus.index(embed))
        with running(compose(planned, stored), NAME, route="/", clean_up=not embedded) as agent:
            tell_slowdown(agent.slowdown.remote().result())
            yield f"{url}/"


class VirtualReplica(Replica):
    """The tool service has one replica, so that equal requests meet and share a reply."""

    def __init__(self, virtual: VirtualPlan, model: Model | None, address: Address) -> None:
        super().__init__()
        self._token, self._service = address.secret, virtual.build(model)

    async def __call__(self, request: Any) -> Response:
        return Guarded(ROUTE, self._service.handle, self._token)


@contextmanager
def served_tools(virtual: VirtualPlan, address: Address) -> Iterator[str]:
    """Yields where the tool service answers. On a cluster, the `address` is that of the head node."""
    settings, plan, name = virtual.plan.settings, virtual.plan.model, f"{NAME}-virtual"
    with http_service("the tool service", settings.ray_address, address, virtual.plan.secrets()) as (url, embedded):
        simulator = deployments.deployed_model(
            plan, f"{name}-model", settings.num_replicas, _HEADROOM, clean_up=not embedded
        )
        with simulator if settings.simulate and not plan.remote else nullcontext() as model:
            service = deployment(VirtualReplica, "service", max_ongoing_requests=_HEADROOM)
            with running(service.bind(virtual, model, address), name, route=ROUTE, clean_up=not embedded):
                yield url + ROUTE
