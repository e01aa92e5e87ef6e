"""The executor's form on Ray: deploy what the workers share, and give the items to actors that mostly wait."""

import asyncio
import hashlib
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray

from engine.cluster.session import gpu_count, model_replicas, quiet_dataset, ray_failures, ray_session
from engine.core.concurrency import LocalPacer
from engine.core.errors import Outage
from engine.core.options import RaySettings
from engine.execution import DEFAULT_IN_FLIGHT, Executor, Host, RunAlone, Services, Work, Worker, fitted

IN_FLIGHT_PER_GPU = IN_FLIGHT_PER_ACTOR = 64
_MAX_BLOCK_ROWS = 16
_ACTOR_DEATHS = 2
#: Ray's default of 1,000 would let the calls that wait for a slow host hold up those for any other.
_MAX_WAITING = 1 << 22


class WorkerActor:
    """Rows hold pickles: as Arrow structs, one query's tool parameters would appear in every other's."""

    def __init__(self, work: Work, services: Services, slots: int) -> None:
        self._host = Host(work, replace(services, restarted=ray.get_runtime_context().was_current_actor_reconstructed))
        self._count, self._slots, self._gathering = slots, asyncio.Semaphore(slots), asyncio.Lock()

    async def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        return {"result": pickle.dumps(await self.run(pickle.loads(row["item"])))}

    async def run(self, item: Any) -> Any:
        with suppress(RunAlone):
            async with self._slots:
                return await self._host(item)
        async with self._gathering, AsyncExitStack() as held:
            for _ in range(self._count):
                await held.enter_async_context(self._slots)
            return await self._host.worker.alone(item)

    async def ready(self) -> None:
        pass


@dataclass(frozen=True, slots=True)
class ClusterPacer:
    """One actor paces the calls of all the others, so that a rate limit holds across the cluster."""

    actor: Any

    async def wait(self, host: str, interval: float) -> None:
        await self.actor.wait.remote(host, interval)


@dataclass(frozen=True)
class RayExecutor(Executor):
    """What `services` lacks is deployed for each piece of work."""

    def map(self, work: Work, items: Sequence[Any], report: Callable[[Any], None]) -> None:
        with self.deployed(work, len(items)) as live:
            import ray.data

            in_flight, actors, arguments = live._actors(work, len(items))
            # An actor holds one more block than it has slots, so slots stay full even if each block is down to
            # one long item. Blocks are small enough for the last of the work to spread over all actors.
            rows, held = min(max(len(items) // (8 * in_flight), 1), _MAX_BLOCK_ROWS), arguments[-1] + 1
            dataset = quiet_dataset([{"item": pickle.dumps(item)} for item in items], math.ceil(len(items) / rows))
            pool = ray.data.ActorPoolStrategy(
                size=actors, max_concurrent_calls_per_actor=held, max_tasks_in_flight_per_actor=held
            )
            # The whole pool takes at most half of the cluster's CPUs, so it can always start.
            share = math.floor(min(0.25, ray.cluster_resources().get("CPU", 0) / (2 * actors)) * 1e4) / 1e4
            results = dataset.map(WorkerActor, fn_constructor_args=arguments, compute=pool, num_cpus=share)
            for batch in results.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
                for result in batch["result"].to_pylist():
                    report(pickle.loads(result))

    @contextmanager
    def pool(self, work: Work) -> Iterator[Worker]:
        """Each item goes to the actor with the fewest. Ray restarts a dead actor, and repeats what it held."""
        with self.deployed(work) as live, ExitStack() as stack:
            in_flight, count, arguments = live._actors(work, None)
            kind = ray.remote(num_cpus=0, max_concurrency=in_flight, max_restarts=-1, max_task_retries=_ACTOR_DEATHS)
            held = {kind(WorkerActor).remote(*arguments): 0 for _ in range(count)}
            for actor in held:
                stack.callback(ray.kill, actor)
            ray.get([actor.ready.remote() for actor in held])

            async def send(item: Any) -> Any:
                held[actor := min(held, key=held.__getitem__)] += 1
                try:
                    return await actor.run.remote(item)
                except ray.exceptions.RayError as error:
                    raise Outage(f"a worker failed ({type(error).__name__})") from None
                finally:
                    held[actor] -= 1

            yield send

    def session(self, settings: RaySettings) -> AbstractContextManager[object]:
        return ray_session(settings.ray_address)

    def sharing(self, work: Work) -> Any:
        return self.deployed(work)

    @contextmanager
    def deployed(self, work: Work, count: int | None = None, users: int = 1) -> Iterator["RayExecutor"]:
        """Start or join Ray, and give an executor that has all that the work needs, for so many `users` at once.

        An endpoint is not deployed, since the actors call it themselves. Ray's own errors become one line.
        """
        settings, live = work.settings, self.services
        model, retriever, pacer = live.model, live.retriever, live.pacer
        # Named after the job, so that a rerun replaces what a killed driver left on the cluster.
        name = "toolgrove-" + hashlib.sha256(work.name.encode()).hexdigest()[:12]
        failures = ray_failures("the job", secrets=work.secrets, advice="; run the command again to resume")
        with ray_session(settings.ray_address, work.model) as embedded, failures, ExitStack() as stack:
            gpus, replicas = model_replicas(work.model, settings.num_replicas)
            if work.corpus and not retriever:
                from engine.cluster.retriever import deployed_retriever, embed_on_ray

                # This comes before the model takes the GPUs. In training, the workers take those that it leaves.
                index = work.corpus.index(partial(embed_on_ray, options=work.corpus.options, address=None))
                training = bool(work.model and work.model.live)
                spare = index.options.device != "cpu" and gpu_count() > gpus * replicas and not training
                retriever = stack.enter_context(
                    deployed_retriever(index, f"{name}-retriever", gpu=spare, clean_up=not embedded)
                )
            if work.model and not (work.model.remote or model):
                from engine.cluster.deployments import deployed_model

                in_flight = self._actors(work, count)[0] * users
                model = served = stack.enter_context(
                    deployed_model(work.model, name, replicas, in_flight, clean_up=not embedded)
                )
                served.capacity = served.capacity and math.ceil(served.capacity / users)
            if work.paced and not pacer:
                kind = ray.remote(num_cpus=0, max_concurrency=_MAX_WAITING, max_restarts=-1, max_task_retries=-1)
                stack.callback(ray.kill, (pacer := ClusterPacer(kind(LocalPacer).remote())).actor)
            yield RayExecutor(Services(model, retriever, pacer))

    def _actors(self, work: Work, count: int | None) -> tuple[int, int, tuple[Work, Services, int]]:
        """The items in flight, the number of actors, and the arguments of each, the last of which is its slots."""
        gpus, replicas = model_replicas(work.model, work.settings.num_replicas)
        each = fitted(IN_FLIGHT_PER_GPU if gpus else DEFAULT_IN_FLIGHT, self.services.model)
        in_flight = work.settings.num_thread or each * replicas
        in_flight = min(in_flight, count or in_flight)
        actors = min(work.settings.num_actors or math.ceil(in_flight / IN_FLIGHT_PER_ACTOR), in_flight)
        return in_flight, actors, (replace(work, corpus=None), self.services, math.ceil(in_flight / actors))
