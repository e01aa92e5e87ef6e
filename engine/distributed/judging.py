"""A pool of evaluation actors, each with many judge calls in flight.

The driver deals out the questions and stores the verdicts. So its limits hold across the cluster, and an actor
needs no access to the results' folder.
"""

import hashlib
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from engine.core.errors import ToolgroveError
from engine.core.folder import Folder
from engine.distributed.cluster import ray_session
from engine.distributed.resources import gpu_replicas, last_line
from engine.evaluation.judges import Judge, JudgePlan, Verdict, build_judge
from engine.evaluation.questions import Question
from engine.evaluation.settings import EvaluationSettings

IN_FLIGHT_PER_ACTOR = 64
_ACTOR_DEATHS = 2


class EvaluationActor:
    def __init__(self, plan: JudgePlan, handle: Any) -> None:
        served = None
        if handle:
            # Serve takes seconds to import, which an endpoint's actors are spared.
            from engine.distributed.serving import ServedModel

            served = ServedModel(handle)
        self._judge = build_judge(plan, served)

    async def ready(self) -> None:
        pass

    async def decide(self, question: Question, seed: int) -> Verdict:
        return await self._judge.decide(question, seed)


class _Pool:
    """Gives each question to the actor with the fewest. Ray restarts a dead actor, and repeats what it held."""

    def __init__(self, actors: list[Any]) -> None:
        self._actors = actors
        self._held = [0] * len(actors)

    async def decide(self, question: Question, seed: int) -> Verdict:
        index = self._held.index(min(self._held))
        self._held[index] += 1
        try:
            return await self._actors[index].decide.remote(question, seed)
        except ray.exceptions.RayError as error:
            return Verdict(reason=f"the evaluation actor failed ({type(error).__name__})", down=True)
        finally:
            self._held[index] -= 1


@contextmanager
def judge_on_ray(plan: JudgePlan, settings: EvaluationSettings) -> Iterator[Judge]:
    """A local model is deployed on Serve, and the actors share it. They mostly wait, and so reserve no CPU."""
    shared, in_flight = settings.shared, settings.max_eval_threads
    with ray_session(shared.ray_address) as embedded, ExitStack() as stack:
        handle = None
        if plan.model and not plan.model.remote:
            from engine.distributed.serving import deployed

            gpu, replicas = gpu_replicas(shared.device, shared.num_replicas, "the judge")
            name = "toolgrove-judge-" + hashlib.sha256(Folder(settings.output).name.encode()).hexdigest()[:12]
            handle = stack.enter_context(
                deployed(plan.model, name, replicas=replicas, gpu=gpu, in_flight=in_flight, clean_up=not embedded)
            )
        actor = ray.remote(num_cpus=0, max_concurrency=in_flight, max_restarts=-1, max_task_retries=_ACTOR_DEATHS)
        count = min(settings.num_actors or math.ceil(in_flight / IN_FLIGHT_PER_ACTOR), in_flight)
        actors = [actor(EvaluationActor).remote(plan, handle) for _ in range(count)]
        for started in actors:
            stack.callback(ray.kill, started)
        try:
            ray.get([started.ready.remote() for started in actors])
        except ray.exceptions.RayError as error:
            raise ToolgroveError(f"an evaluation actor did not start: {last_line(error)}") from None
        yield _Pool(actors)
