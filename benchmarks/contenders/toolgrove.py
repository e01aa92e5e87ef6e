"""Toolgrove's model deployment on an embedded Ray, with all searches in flight.

The model computes every logit, that of the recorded token is raised, and a token is chosen as usual. Speculation is
off, since its gain depends on the text.
"""

import asyncio
from dataclasses import replace
from functools import partial
from time import perf_counter

from benchmarks.machine import cores
from benchmarks.workload import Step, Workload
from engine.cluster.deployments import deployed_model
from engine.cluster.session import ray_session
from engine.core.model import Message, Model, Request
from engine.inference.plan import Settings
from engine.models.loading import build_model
from engine.models.plan import ModelPlan, plan_model

_CERTAIN = 1e4


def replaying_model(plan: ModelPlan, replies: dict[tuple[int, ...], list[list[int]]], threads: int) -> Model:
    """`replies` has the recorded replies to each prompt, in their order."""
    from engine.models.local import scheduler
    from engine.models.local.runtime import LocalRuntime

    advance_all, generate, recorded = scheduler.advance_all, LocalRuntime.generate, {}

    def advance_as_recorded(generations, drafts, logits, starts):
        logits = logits[starts] if len(starts) > len(logits) else logits
        for row, generation in enumerate(generations):
            if generation not in recorded:
                recorded[generation] = iter(replies.get(tuple(generation.tokens), [[]]).pop(0))
            if (token := next(recorded[generation], None)) is not None:
                logits[row, token] = _CERTAIN
        return advance_all(generations, drafts, logits)

    scheduler.advance_all = advance_as_recorded
    # A recorded reply may hold a text at which the format would stop.
    LocalRuntime.generate = lambda runtime, request: generate(runtime, replace(request, stop=()))
    return build_model(plan, threads)


async def search(model: Model, steps: list[Step]) -> list:
    return [(await model.complete(step.request)).usage for step in steps]


async def timed(model: Model, workload: Workload) -> tuple[float, float, list]:
    await model.complete(Request((Message("user", "Warm up."),), max_tokens=4))
    ready = perf_counter()
    searches = await asyncio.gather(*(search(model, steps) for steps in workload.searches))
    return ready, perf_counter(), [usage for usages in searches for usage in usages]


def run(workload: Workload, dtype: str) -> dict:
    started = perf_counter()
    settings = Settings(
        model_path=workload.model,
        format="toolllama",
        device="cpu",
        dtype=dtype,
        grammar=False,
        speculate=False,
    )
    plan = plan_model(settings, workload.pack)
    replies = {}
    for step in workload.steps():
        replies.setdefault(tuple(step.prompt), []).append(step.reply)
    served = replace(plan, factory=partial(replaying_model, plan, replies, cores()))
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
