"""A model as a Ray Serve deployment, and the client that search actors reach it with."""

from contextlib import AbstractContextManager
from typing import Any

from ray.serve.config import RequestRouterConfig

from engine.core.errors import ToolgroveError
from engine.core.model import Completion, Model, Request
from engine.distributed.replicas import (
    ask_replica,
    deployment,
    listen_on_loopback_only,
    running,
    sendable,
    thread_share,
)
from engine.distributed.resources import gpu_replicas
from engine.runs.assembly import build_model
from engine.runs.plan import LOCAL, Plan

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


class ModelReplica:
    def __init__(self, plan: Plan, replicas: int) -> None:
        listen_on_loopback_only()
        self._model: Model | None = None
        self._error: ToolgroveError | None = None
        try:
            self._model = build_model(plan, thread_share(replicas))
        except Exception as error:
            self._error = sendable(error)

    async def load_error(self) -> ToolgroveError | None:
        return self._error

    async def complete(self, request: Request) -> Completion | ToolgroveError | None:
        try:
            return await self._model.complete(request) if self._model else self._error
        except Exception as error:
            return sendable(error)


def model_replicas(plan: Plan, asked: int | None) -> tuple[bool, int]:
    """Whether each replica takes a GPU, as only those of a local model do, and how many there are."""
    return gpu_replicas(plan.settings.device if plan.backbone == LOCAL else "cpu", asked, "the model")


def model_deployment(*, replicas: int, gpu: bool, in_flight: int) -> Any:
    """Bind it with the plan and the number of replicas."""
    return deployment(
        ModelReplica,
        "model",
        replicas=replicas,
        gpu=gpu,
        # A request waits for its own replica, however busy: another would not have its prefix.
        max_ongoing_requests=2 * in_flight,
        request_router_config=RequestRouterConfig(
            request_router_class=_ROUTER, request_router_kwargs={"num_fallback_replicas": 0}
        ),
    )


def deployed(
    plan: Plan, name: str, *, replicas: int, gpu: bool, in_flight: int, clean_up: bool
) -> AbstractContextManager[Any]:
    """Gives a handle to the model."""
    application = model_deployment(replicas=replicas, gpu=gpu, in_flight=in_flight).bind(plan, replicas)
    return running(application, name, clean_up=clean_up)


class ServedModel:
    """Keeps a search on one replica."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def complete(self, request: Request) -> Completion:
        handle = self._handle.options(method_name="complete", session_id=request.session)
        return await ask_replica(lambda: handle.remote(request), "the model")
