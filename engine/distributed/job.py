"""The main job on Ray: size it for the cluster, deploy the model, and run the pool."""

import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from engine.core.errors import InputError, ToolgroveError, one_line, redact
from engine.core.task import Task
from engine.distributed.cluster import ray_session
from engine.runs.episode import DEFAULT_IN_FLIGHT
from engine.runs.plan import LOCAL, Plan
from engine.runs.records import Record
from engine.runs.store import RunStore

IN_FLIGHT_PER_GPU = 64
IN_FLIGHT_PER_ACTOR = 64


def run_on_ray(plan: Plan, store: RunStore, tasks: Sequence[Task], report: Callable[[Record], None]) -> None:
    import ray

    from engine.distributed.pacing import cluster_pacer
    from engine.distributed.pool import search_all
    from engine.distributed.serving import deployed

    settings = plan.settings
    with ray_session(settings.ray_address) as embedded, ExitStack() as stack:
        gpus = int(ray.cluster_resources().get("GPU", 0))
        gpu = plan.backbone == LOCAL and (settings.device == "cuda" or (settings.device == "auto" and gpus > 0))
        replicas = settings.num_replicas or (max(gpus, 1) if gpu else 1)
        # A cluster may yet scale up to what is asked; an embedded Ray cannot.
        if gpu and embedded and replicas > gpus:
            raise InputError(f"the model needs {replicas} GPU(s), one for each replica, and this machine has {gpus}")
        in_flight = min(settings.num_thread or (IN_FLIGHT_PER_GPU if gpu else DEFAULT_IN_FLIGHT) * replicas, len(tasks))
        actors = min(settings.num_actors or math.ceil(in_flight / IN_FLIGHT_PER_ACTOR), in_flight)
        try:
            handle = None
            if not plan.remote:
                # Named after the folder, so that a rerun replaces what a killed driver left on the cluster.
                name = "toolgrove-" + hashlib.sha256(store.folder.name.encode()).hexdigest()[:12]
                handle = stack.enter_context(
                    deployed(plan, name, replicas=replicas, gpu=gpu, in_flight=in_flight, clean_up=not embedded)
                )
            pacer = stack.enter_context(cluster_pacer()) if settings.rate_limit else None
            for record in search_all(plan, store, tasks, handle, in_flight=in_flight, actors=actors, pacer=pacer):
                report(record)
        except ToolgroveError:
            raise
        except Exception as error:
            last = one_line(ToolgroveError(str(error).strip().rpartition("\n")[2]))
            cause = redact(f"{type(error).__name__}: {last}", plan.secrets())
            raise ToolgroveError(f"Ray stopped the run ({cause}); run the command again to resume") from error
