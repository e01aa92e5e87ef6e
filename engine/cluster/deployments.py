"""What every Ray Serve deployment here shares, and the one deployment of a model that all jobs and services use."""

import asyncio
import io
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from typing import Any

import psutil
import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from engine.cluster.forking import model_variables
from engine.cluster.ray_internals import SESSION_ROUTER, bind_replica_to_loopback, prompt_polling
from engine.cluster.session import PATIENT_PROXY, model_replicas, on_loopback, ray_failures, ray_session
from engine.core.concurrency import TryAgain, retrying
from engine.core.errors import InputError, Outage, ToolgroveError, one_line
from engine.core.model import Completion, Request, close
from engine.core.streams import Delta, Listener, merged
from engine.core.terminal import tell_slowdown
from engine.execution import collect_seldom
from engine.models.loading import build_model
from engine.models.plan import ModelPlan
from engine.models.text import capacity_of
from engine.web.options import Address, listen, origin

_REPLICA_DEATHS = 3
# For so long, a model replica that failed to load stays to tell why. Then it is replaced.
_TELLING_SECONDS = 60
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}
# Three failures in a row replace a replica. A model of the user's may keep the loop busy for long.
_MODEL_HEALTH = {"health_check_period_s": 2, "health_check_timeout_s": 300}


def deployment(
    replica: type,
    name: str,
    *,
    replicas: int = 1,
    gpus: float = 0,
    env: Mapping[str, str] | None = None,
    **options: Any,
) -> Any:
    """Replicas reserve no CPU, so they leave room for Ray Data on two cores. `env` adds to the job's variables."""
    actor: dict[str, Any] = {"num_cpus": 0, "num_gpus": gpus}
    if env:
        job = dict(ray.get_runtime_context().runtime_env)
        actor["runtime_env"] = job | {"env_vars": {**env, **job.get("env_vars", {})}}
    return serve.deployment(
        replica,
        name=name,
        num_replicas=replicas,
        ray_actor_options=actor,
        graceful_shutdown_timeout_s=2,
        graceful_shutdown_wait_loop_s=0.1,
        logging_config=_LOGGING,
        **options,
    )


@contextmanager
def running(application: Any, name: str, *, route: str | None = None, clean_up: bool) -> Iterator[Any]:
    """Yield a handle to an application whose replica has `load_error`. A `route` needs `http_proxy` first."""
    with serve_started(clean_up=clean_up):
        try:
            with prompt_polling():
                handle = serve.run(application, name=name, route_prefix=route)
            if error := handle.load_error.remote().result():
                raise error
            yield handle
        finally:
            if clean_up:
                with suppress(Exception):
                    serve.delete(name)


@contextmanager
def serve_started(*, clean_up: bool = True) -> Iterator[None]:
    """Start Serve without HTTP, unless it runs. Whoever started it stops it, if it then serves nobody."""
    ours = not serve_is_running()
    try:
        if ours:
            serve.start(proxy_location="Disabled")
        yield
    finally:
        if ours and clean_up:
            _stop_if_idle()


@contextmanager
def http_proxy(host: str, port: int, *, embedded: bool) -> Iterator[str]:
    """Yields where Serve answers. A cluster has one such address, which whoever started Serve has chosen."""
    if serve_is_running():
        if not serve.status().proxies:
            raise InputError("Serve runs on this cluster without HTTP; try again later, or use --ray_address local")
        yield "the cluster's Serve, at "
        return
    if embedded:
        with listen(host, port) as probe:
            port = probe.getsockname()[1]
    elif not 0 < port < 1 << 16:
        raise InputError("on a cluster, --port must be from 1 to 65535")
    # An embedded Ray has the variables in its own environment, so that its controller and proxy can be forks.
    patient = {"controller_options": {"runtime_env": {"env_vars": PATIENT_PROXY}}}
    options: dict[str, Any] = {"logging_config": _LOGGING} if embedded else patient
    serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port}, **options)
    try:
        yield origin(host, port)
    finally:
        if not embedded:
            _stop_if_idle()


def _stop_if_idle() -> None:
    """Serve's controller ends by killing itself, and Ray prints that as a failure."""
    with suppress(Exception), redirect_stdout(io.StringIO()):
        if not serve.status().applications:
            serve.shutdown()


def serve_is_running() -> bool:
    return any(actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True))


async def ask_replica(send: Callable[[], Any], owner: str) -> Any:
    """Raises an error that came back as a value. Serve does not retry what a dead replica held, so this does."""

    async def once(attempt: int) -> Any:
        response = send()
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()
            raise
        except ray.exceptions.RayActorError:
            died = Outage(f"{owner}'s replica died {_REPLICA_DEATHS} times during one request")
            raise TryAgain(died, pause=attempt + 1) from None

    if isinstance(result := await retrying(once, _REPLICA_DEATHS - 1), ToolgroveError):
        raise result
    return result


def sendable(error: Exception) -> ToolgroveError:
    """Errors go back as values, since Serve would wrap them in tracebacks."""
    return error if isinstance(error, ToolgroveError) else ToolgroveError(one_line(error))


def thread_share(replicas: int) -> int:
    """This replica's share of its node's cores. Ray would leave it one thread."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    here = next(node for node in nodes if node["NodeID"] == ray.get_runtime_context().get_node_id())
    physical = psutil.cpu_count(logical=False) or 1
    cores = min(int(here["Resources"].get("CPU", physical)), physical)
    return max(cores // math.ceil(replicas / len(nodes)), 1)


class Replica:
    """A replica that fails to load keeps the error for `load_error`: Serve would retry a failed constructor."""

    def __init__(self) -> None:
        self.error: ToolgroveError | None = None
        collect_seldom()
        if on_loopback():
            bind_replica_to_loopback()

    async def load_error(self) -> ToolgroveError | None:
        return self.error


class ModelReplica(Replica):
    def __init__(self, plan: ModelPlan, replicas: int) -> None:
        super().__init__()
        self._model: Any = None
        try:
            self._model = build_model(plan, thread_share(replicas))
        except Exception as error:
            self.error = sendable(error)
        self._tried = time.monotonic()

    async def capacity(self) -> int | None:
        return capacity_of(self._model)

    async def slowdown(self) -> str | None:
        return getattr(self._model, "slowdown", None)

    async def check_health(self) -> None:
        if self.error and time.monotonic() - self._tried > _TELLING_SECONDS:
            raise self.error
        if check := getattr(self._model, "check_health", None):
            await asyncio.to_thread(check)

    async def __del__(self) -> None:
        """Serve awaits this as the replica ends. A model may own a server, which must end with it."""
        await close(self._model)

    async def complete(self, request: Request) -> Completion | ToolgroveError:
        try:
            return self.error or await self._model.complete(request)
        except Exception as error:
            return sendable(error)

    async def stream(self, request: Request) -> AsyncIterator[list[Delta] | Completion | ToolgroveError]:
        """The reply's pieces, as many at a time as have piled up, and then what `complete` gives."""
        deltas: list[Delta] = []
        news = asyncio.Event()

        def hear(delta: Delta) -> None:
            deltas.append(delta)
            news.set()

        work = asyncio.create_task(self.complete(replace(request, listener=hear)))
        work.add_done_callback(lambda _: news.set())
        try:
            while deltas or not work.done():
                await news.wait()
                news.clear()
                if piled := merged(deltas):
                    deltas.clear()
                    yield piled
            yield work.result()
        finally:
            work.cancel()


def model_deployment(*, replicas: int, gpus: float, in_flight: int) -> Any:
    """Bind it with the plan and the number of replicas."""
    return deployment(
        ModelReplica,
        "model",
        replicas=replicas,
        gpus=gpus,
        env=None if gpus or ray.get_runtime_context().runtime_env else model_variables(),
        # A request waits for its own replica, however busy: another would not have its prefix.
        max_ongoing_requests=2 * in_flight,
        request_router_config=RequestRouterConfig(
            request_router_class=SESSION_ROUTER, request_router_kwargs={"num_fallback_replicas": 0}
        ),
        **_MODEL_HEALTH,
    )


@contextmanager
def deployed_model(
    plan: ModelPlan, name: str, asked: int | None, in_flight: int, *, clean_up: bool
) -> Iterator["ServedModel"]:
    """Deploy a model that runs here, with the replicas that were `asked` for, and give the client that reaches it."""
    gpus, replicas = model_replicas(plan, asked)
    kind = model_deployment(replicas=replicas, gpus=gpus * plan.gpu_share, in_flight=in_flight)
    application = kind.bind(plan, replicas)
    with running(application, name, clean_up=clean_up) as handle:
        tell_slowdown(handle.slowdown.remote().result())
        yield ServedModel(handle, handle.capacity.remote().result())


class ServedModel:
    """Keeps a search on one replica, whose cache holds `capacity` searches."""

    def __init__(self, handle: Any, capacity: int | None = None) -> None:
        self._handle, self.capacity = handle, capacity

    async def complete(self, request: Request) -> Completion:
        if listener := request.listener:
            return await ask_replica(lambda: asyncio.create_task(self._relay(request, listener)), "the model")
        handle = self._handle.options(method_name="complete", session_id=request.session)
        return await ask_replica(lambda: handle.remote(request), "the model")

    async def _relay(self, request: Request, listener: Listener) -> Completion | ToolgroveError:
        """Once a piece has been passed on, no other replica can be asked: its reply might begin otherwise."""
        handle = self._handle.options(method_name="stream", session_id=request.session, stream=True)
        replies, last = handle.remote(replace(request, listener=None)), None
        try:
            async for last in replies:
                for delta in last if isinstance(last, list) else ():
                    listener(delta)
        except asyncio.CancelledError:
            replies.cancel()
            raise
        except ray.exceptions.RayActorError:
            if last is None:
                raise
        if isinstance(last, Completion | ToolgroveError):
            return last
        return Outage("the model's replica died in the middle of the reply")


@contextmanager
def http_service(
    what: str, ray_address: str | None, http: Address, secrets: Iterable[str] = ()
) -> Iterator[tuple[str, bool]]:
    """Start or join Ray with Serve's HTTP proxy. Yields where that answers, and whether the Ray is embedded."""
    with (
        ray_session(ray_address) as embedded,
        ray_failures(what, secrets=secrets),
        http_proxy(http.host, http.port, embedded=embedded) as url,
    ):
        yield url, embedded
