"""All that the service settles before it listens, as plain data that can go to each replica."""

import os
from dataclasses import dataclass, replace

from engine.core.errors import InputError
from engine.core.task import Task
from engine.runs.assembly import settle
from engine.runs.cases import suite_tasks
from engine.runs.corpus import Corpus, plan_corpus
from engine.runs.plan import Plan, model_fields, plan_tools
from engine.runs.prepare import plan_simulation
from engine.runs.settings import Settings
from engine.runs.sources import list_sources, named_bindings, start_recording
from engine.web.options import ServeOptions

#: Without a limit, a search would wait for ever on a model that does not come back.
MAX_SECONDS = 600.0


@dataclass(frozen=True, slots=True, kw_only=True)
class ServicePlan:
    """`template` holds the tools that every question gets, and a suite's first case."""

    plan: Plan
    options: ServeOptions
    model_name: str
    template: Task


def plan_service(settings: Settings, options: ServeOptions) -> tuple[ServicePlan, Corpus | None]:
    """The corpus is for the retriever alone. Raises `InputError`."""
    changed = {"limit": 1, "question": None, "max_seconds": settings.max_seconds or MAX_SECONDS}
    plan = list_sources(plan_tools(settings.model_copy(update=changed)))
    plan = replace(plan, **model_fields(plan.settings))
    corpus = plan_corpus(plan)
    named = [] if corpus else named_bindings(plan)
    template = suite_tasks(plan, named)[0] if plan.suite else Task("", "", tuple(named))
    if settings.tool_root_dir and not corpus:
        raise InputError("--tool_root_dir is too much to offer at once; name it with --corpus too")
    plan.overrides.check(binding.spec.name for binding in (corpus or template).bindings)
    plan = plan_simulation(settle(plan), read=False)
    if corpus and settings.simulate:
        plan = replace(plan, samples=corpus.samples())
    start_recording(plan)
    name = options.model_name or _model_name(plan)
    return ServicePlan(plan=plan, options=options, model_name=name, template=template), corpus


def _model_name(plan: Plan) -> str:
    path = (plan.checkpoint.lora_path or plan.checkpoint.path) if plan.checkpoint else ""
    return plan.remote_model or (os.path.basename(path) if os.path.isabs(path) else path) or "model"
