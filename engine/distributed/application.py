"""The HTTP service as one Ray Serve application: agents in front of the model and the retriever."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import ray
from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve

from engine.core.errors import InputError, ToolgroveError
from engine.distributed.cluster import ray_session
from engine.distributed.embedding import embed_on_ray
from engine.distributed.fleet import IN_FLIGHT_PER_ACTOR, IN_FLIGHT_PER_GPU
from engine.distributed.replicas import ask_replica, deployment, http_proxy, listen_on_loopback_only, running
from engine.distributed.resources import alive_nodes, ray_failures
from engine.distributed.retriever import ServedRetriever, retriever_deployment
from engine.distributed.serving import ServedModel, model_deployment, model_replicas
from engine.runs.assembly import build_model
from engine.runs.corpus import Corpus
from engine.runs.episode import DEFAULT_IN_FLIGHT
from engine.runs.settings import load_settings
from engine.web.app import build_app
from engine.web.options import ServeOptions
from engine.web.plan import ServicePlan, plan_service
from engine.web.service import LocalHub, Probe, Service

NAME = "toolgrove"
_CPUS_PER_AGENT = 4
_LOOKUPS_PER_RETRIEVER = 32
#: Serve lets in so many more requests than an agent's queue takes. The agent can then refuse them at once.
_HEADROOM = 1024
_WATCHED: dict[str, Any] = {"health_check_period_s": 1}
_SCALING = {"upscale_delay_s": 5, "downscale_delay_s": 300, "look_back_period_s": 10, "metrics_interval_s": 2}


@serve.ingress()
class AgentReplica:
    """`parts` has the handles of those that are deployed: `model`, `retriever` and `hub`."""

    def __init__(self, planned: ServicePlan, slots: int, **parts: Any) -> None:
        listen_on_loopback_only()
        self._probes: dict[str, Probe] = {
            name: partial(ask_replica, parts[name].load_error.remote, f"the {name}")
            for name in ("model", "retriever")
            if name in parts
        }
        self._service = Service(
            planned,
            ServedModel(parts["model"]) if "model" in parts else build_model(planned.plan),
            ServedRetriever(parts["retriever"]) if "retriever" in parts else None,
            slots=slots,
            hub=_ServedHub(parts["hub"]) if "hub" in parts else None,
            probes=self._probes,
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


class HubReplica(LocalHub):
    def __init__(self) -> None:
        listen_on_loopback_only()
        super().__init__()


class _ServedHub:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def wait(self, host: str, interval: float) -> None:
        await ask_replica(lambda: self._handle.wait.remote(host, interval), "the hub")

    async def report(self, replica: str, snapshot: list[Metric]) -> bytes:
        return await ask_replica(lambda: self._handle.report.remote(replica, snapshot), "the hub")


def compose(planned: ServicePlan, index: Any) -> Any:
    """`index` is the retriever's, or a reference to it, or None. The retriever runs on CPUs."""
    plan, options, settings = planned.plan, planned.options, planned.plan.settings
    least = settings.num_replicas or 1
    if least > (options.max_replicas or least):
        raise InputError("--max_replicas is below --num_replicas")
    gpu, most = model_replicas(plan, options.max_replicas or settings.num_replicas)
    agents = options.max_agents or max(int(sum(node.get("CPU", 0) for node in alive_nodes())) // _CPUS_PER_AGENT, 1)
    slots = settings.num_thread or (IN_FLIGHT_PER_GPU if gpu else DEFAULT_IN_FLIGHT) * most

    def scaled(fixed: Any, low: int, high: int, target: int) -> Any:
        """A replica is added once each has more than `target` requests. One that is removed ends its work first."""
        scaling = {"min_replicas": low, "max_replicas": high, "target_ongoing_requests": target, **_SCALING}
        return fixed.options(autoscaling_config=scaling, graceful_shutdown_timeout_s=settings.max_seconds, **_WATCHED)

    parts = {}
    if not plan.remote:
        model = model_deployment(replicas=least, gpu=gpu, in_flight=slots * agents)
        parts["model"] = scaled(model, least, most, math.ceil(slots / most / 2)).bind(plan, most)
    if index is not None:
        parts["retriever"] = scaled(retriever_deployment(), 1, agents, _LOOKUPS_PER_RETRIEVER).bind(index, agents)
    if agents > 1:
        parts["hub"] = deployment(HubReplica, "hub", max_ongoing_requests=_HEADROOM * agents, **_WATCHED).bind()
    agent = deployment(AgentReplica, "agent", max_ongoing_requests=slots + options.max_queue + _HEADROOM)
    return scaled(agent, 1, agents, min(slots, IN_FLIGHT_PER_ACTOR)).bind(planned, slots, **parts)


def build(arguments: dict[str, Any]) -> Any:
    """The application for `serve deploy`. Its `args` are the flags of `toolgrove serve`, less the address."""
    if chosen := {"host", "port"} & arguments.keys():
        raise InputError(f"{min(chosen)} belongs under http_options, not args")
    given = {name: value for name, value in arguments.items() if name not in (*ServeOptions.model_fields, "config")}
    planned, corpus = plan_service(load_settings(given, arguments.get("config")), ServeOptions.load(arguments))
    # By value: this process ends, and what it put in the object store would go with it.
    return compose(planned, corpus.index() if corpus else None)


@contextmanager
def served(planned: ServicePlan, corpus: Corpus | None) -> Iterator[str]:
    """Yields where the service answers, once it does."""
    address, options = planned.plan.settings.ray_address, planned.options
    with (
        ray_session(address) as embedded,
        ray_failures("the service", secrets=planned.plan.secrets()),
        http_proxy(options.host, options.port, embedded=embedded) as url,
    ):
        stored = None
        if corpus:
            embed = None if embedded else partial(embed_on_ray, options=corpus.options, address=address)
            stored = ray.put(corpus.index(embed))
        with running(compose(planned, stored), NAME, route="/", clean_up=not embedded):
            yield f"{url}/"
