"""Reinforcement learning on Ray: the model on Serve, actors that grow the trees, and the workers of Ray Train."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from engine.cluster.executor import RayExecutor
from engine.cluster.session import awaited_device, most_nodes, ray_failures, ray_session
from engine.cluster.training import Workers
from engine.core.errors import InputError
from engine.reinforcement.job import RlTrainer
from engine.reinforcement.loop import rl_worker
from engine.reinforcement.plan import SHARED_GPU, RlPlan
from engine.reinforcement.settings import RlSettings
from engine.training.loop import Emit
from engine.training.reports import LogPoint

#: The other workers wait in a broadcast for as long as the first one's rollouts take.
_ROLLOUT_SECONDS = 7 * 24 * 3600


def share_gpus(settings: RlSettings, gpus: int | None) -> tuple[int, int, bool]:
    """The replicas, the workers, and whether they have one GPU in common. None is a cluster that can grow."""
    each, replicas, workers = settings.tensor_parallel, settings.num_replicas, settings.num_workers
    if not gpus:
        return replicas or 1, workers or 1, False
    replicas = replicas or max((gpus - (workers or gpus // 2)) // each, 1)
    workers = workers or max(gpus - replicas * each, 1)
    if (need := replicas * each + workers) > max(gpus, 2):
        raise InputError(f"{replicas} replica(s) and {workers} worker(s) need {need} GPUs, and Ray has at most {gpus}")
    return replicas, workers, gpus == 1


def _most_gpus(device: str) -> int | None:
    """None is a cluster that can grow."""
    if device == "cpu":
        return 0
    return None if (nodes := most_nodes()) is None else int(sum(node.get("GPU", 0) for node in nodes))


def gpus_taken(settings: RlSettings) -> int:
    """How many of the cluster's GPUs one training takes, where their number is known."""
    gpus = _most_gpus(settings.device) or 0
    replicas, workers, _ = share_gpus(settings, gpus)
    return min(replicas * settings.tensor_parallel + workers, gpus)


@contextmanager
def rl_group(plan: RlPlan) -> Iterator["RlGroup"]:
    failures = ray_failures("the training", secrets=plan.secrets(), advice="; the same command resumes")
    with ray_session(plan.settings.ray_address, plan.job.plan.model), failures:
        yield RlGroup(plan)


class RlGroup(RlTrainer):
    """The replicas and the actors outlive the workers, which start again from the latest checkpoint if one dies."""

    def __init__(self, plan: RlPlan) -> None:
        self._plan, settings = plan, plan.settings
        gpus = _most_gpus(device := awaited_device(settings.device))
        replicas, self.workers, shared = share_gpus(settings, gpus)
        self._work = plan.work(gpu_share=SHARED_GPU if shared else 1, replicas=replicas)
        share = 1 - SHARED_GPU if shared else 1
        self._group = Workers(device, self.workers, settings.cpus_per_worker, gpu_share=share, timeout=_ROLLOUT_SECONDS)
        apart = gpus != 0 and not shared
        self._staleness = int(apart) if settings.max_staleness is None else settings.max_staleness

    def fit(self, emit: Emit) -> list[LogPoint]:
        settings, work = self._plan.settings, self._work
        with RayExecutor().deployed(work, users=settings.rollouts) as live, live.pool(work) as send:
            loop = partial(rl_worker, self._plan, send, work.settings.num_thread or 1, self._staleness)
            return self._group.fit(loop, emit, settings.max_restarts)
