"""Many requests to one model, sharded by Ray Data over a pool of actors that mostly wait."""

import hashlib
import math
import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import ray.data

from engine.distributed.cluster import ray_session
from engine.distributed.embedding import embed_on_ray
from engine.distributed.pacing import cluster_pacer
from engine.distributed.resources import gpu_count, ray_failures
from engine.distributed.retriever import deployed_retriever
from engine.distributed.serving import deployed, model_replicas
from engine.retrieval.lookup import Retriever
from engine.runs.corpus import Corpus
from engine.runs.episode import DEFAULT_IN_FLIGHT
from engine.runs.plan import Plan
from engine.tools.rates import Pacer

IN_FLIGHT_PER_GPU = 64
IN_FLIGHT_PER_ACTOR = 64
_MAX_BLOCK_ROWS = 16


@dataclass(frozen=True, slots=True)
class Fleet:
    """`handle` reaches the deployed model. It is None for an endpoint, which the actors call themselves."""

    handle: Any
    in_flight: int
    actors: int
    retriever: Retriever | None = None
    pacer: Pacer | None = None

    @property
    def slots(self) -> int:
        """How many items each actor works on at once."""
        return math.ceil(self.in_flight / self.actors)

    def map(self, actor: type, arguments: tuple[Any, ...], items: Sequence[Any]) -> Iterator[Any]:
        """Yield the results in no fixed order. The actor takes a row's pickled `item` and gives a pickled `result`."""
        # An actor holds one more block than it has slots, so slots stay full even if each block is down to
        # one long item. Blocks are small enough for the last of the work to spread over all actors.
        rows = min(max(len(items) // (8 * self.in_flight), 1), _MAX_BLOCK_ROWS)
        dataset = ray.data.from_items(
            [{"item": pickle.dumps(item)} for item in items], override_num_blocks=math.ceil(len(items) / rows)
        )
        context = dataset.context
        context.enable_progress_bars = context.enable_operator_progress_bars = False
        context.print_on_execution_start = False
        held = self.slots + 1
        pool = ray.data.ActorPoolStrategy(
            size=self.actors, max_concurrent_calls_per_actor=held, max_tasks_in_flight_per_actor=held
        )
        # The whole pool takes at most half of the cluster's CPUs, so it can always start.
        share = math.floor(min(0.25, ray.cluster_resources().get("CPU", 0) / (2 * self.actors)) * 1e4) / 1e4
        results = dataset.map(actor, fn_constructor_args=arguments, compute=pool, num_cpus=share)
        for batch in results.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
            yield from map(pickle.loads, batch["result"].to_pylist())


@contextmanager
def fleet_for(
    plan: Plan,
    folder: str,
    count: int,
    corpus: Corpus | None = None,
    *,
    live: Fleet | None = None,
    model: bool = True,
    users: int = 1,
) -> Iterator[Fleet]:
    """Start or join Ray, and deploy for `count` items what `live` has not. Ray's own errors become one line.

    A fleet that is to be `live` for others may leave out the `model`, and has room for so many `users` at once.
    """
    settings = plan.settings
    with ray_session(settings.ray_address) as embedded, ExitStack() as stack:
        gpu, replicas = model_replicas(plan, settings.num_replicas)
        in_flight = min(settings.num_thread or (IN_FLIGHT_PER_GPU if gpu else DEFAULT_IN_FLIGHT) * replicas, count)
        actors = min(settings.num_actors or math.ceil(in_flight / IN_FLIGHT_PER_ACTOR), in_flight)
        # Named after the folder, so that a rerun replaces what a killed driver left on the cluster.
        name = "toolgrove-" + hashlib.sha256(folder.encode()).hexdigest()[:12]
        with ray_failures("the run", secrets=plan.secrets(), advice="; run the command again to resume"):
            handle, retriever, pacer = (live.handle, live.retriever, live.pacer) if live else (None, None, None)
            if corpus and not retriever:
                # Before the model takes the GPUs.
                index = corpus.index(partial(embed_on_ray, options=corpus.options, address=None))
                spare = settings.device != "cpu" and gpu_count() > gpu * replicas
                retriever = stack.enter_context(
                    deployed_retriever(index, f"{name}-retriever", gpu=spare, clean_up=not embedded)
                )
            if model and not (plan.remote or handle):
                handle = stack.enter_context(
                    deployed(plan, name, replicas=replicas, gpu=gpu, in_flight=in_flight * users, clean_up=not embedded)
                )
            if settings.rate_limit and not pacer:
                pacer = stack.enter_context(cluster_pacer())
            yield Fleet(handle, in_flight, actors, retriever, pacer)
