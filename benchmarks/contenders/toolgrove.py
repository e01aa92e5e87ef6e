"""Toolgrove's model deployment on an embedded Ray, with all searches in flight.

The model computes every logit and chooses a token as usual, and is then made to take the recorded one.
"""

import asyncio
from dataclasses import replace
from functools import partial
from time import perf_counter

import psutil

from benchmarks.workload import Step, Workload
from engine.cluster.deployments import deployed_model
from engine.cluster.session import ray_session
from engine.core.model import Message, Model, Request
from engine.inference.plan import Settings
from engine.models.loading import build_model
from engine.models.plan import ModelPlan, plan_model


def replaying_model(plan: ModelPlan, replies: dict[tuple[str, int], list[int]], threads: int) -> Model:
    from engine.models.local.runtime import LocalRuntime

    prepare = LocalRuntime._prepare

    def prepare_replay(runtime, request):
        generation = prepare(runtime, request)
        if request.session:
            recorded, sample = iter(replies[request.session, request.seed]), generation._sampler.choose
            generation._sampler.choose = lambda *given: (sample(*given), next(recorded))[1]
            generation._stop = ()
        return generation

    LocalRuntime._prepare = prepare_replay
    return build_model(plan, threads)


async def search(model: Model, steps: list[Step]) -> list:
    return [(await model.complete(step.request)).usage for step in steps]


async def timed(model: Model, workload: Workload) -> tuple[float, float, list]:
    await model.complete(Request((Message("user", "Warm up."),), max_tokens=4))
    ready = perf_counter()
    searches = await asyncio.gather(*(search(model, steps) for steps in workload.searches))
    return ready, perf_counter(), [usage for usages in searches for usage in usages]


def run(workload: Workload, dtype: str, speculate: str = "") -> dict:
    started = perf_counter()
    settings = Settings(
        model_path=workload.model,
        format="toolllama",
        device="cpu",
        dtype=dtype,
        grammar=False,
        speculate=bool(speculate),
    )
    plan = plan_model(settings, workload.pack)
    replies = {(step.request.session, step.request.seed): step.reply for step in workload.steps()}
    served = replace(plan, factory=partial(replaying_model, plan, replies, psutil.cpu_count(logical=False)))
    with ray_session("local"), deployed_model(served, "bench", 1, 16, clean_up=False) as model:
        ready, finished, usages = asyncio.run(timed(model, workload))
    if [usage.prompt for usage in usages] != [len(step.prompt) for step in workload.steps()]:
        raise SystemExit("the deployment saw other prompts than the other contenders")
    return {
        "seconds": finished - ready,
        "startup": ready - started,
        "prefilled": sum(usage.prompt - usage.cached for usage in usages),
        # Usage leaves out each reply's end token.
        "decoded": sum(usage.completion + 1 for usage in usages),
    }
