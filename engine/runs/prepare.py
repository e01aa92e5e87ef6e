"""Everything that happens before the first model call: read, check, and open the run's folder."""

import hashlib
import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.core.errors import InputError
from engine.core.task import Task
from engine.models.checkpoint import fingerprint
from engine.runs.assembly import build_direct_apis, settle_format
from engine.runs.plan import CHAT, Plan, check_url, model_fields, plan_tools
from engine.runs.records import Record
from engine.runs.settings import Settings
from engine.runs.store import RunStore
from engine.runs.tasks import resolve_tasks
from engine.toolbench import schemas
from engine.toolbench.queries import parse_queries, read_queries
from engine.tools.loading import Reference

#: OpenAI's limit on `tools`, with Finish among them.
MAX_CHAT_TOOLS = 128


@dataclass(frozen=True, slots=True)
class Job:
    """`finished` holds the records of the tasks that an earlier run has answered."""

    plan: Plan
    store: RunStore
    tasks: list[Task]
    finished: dict[str, Record]

    @property
    def pending(self) -> list[Task]:
        return [task for task in self.tasks if task.id not in self.finished]


def prepare(settings: Settings, queries: Iterable[str | dict[str, Any]] | None = None) -> Job:
    """`queries` stands in for the query file. Raises `InputError`, and then leaves the folder as it was."""
    if not settings.output_answer_file:
        raise InputError("--output_answer_file is needed: the folder for the run")
    store = RunStore(settings.output_answer_file, settings.method)
    plan = plan_tools(settings)
    if queries is not None:
        source = "queries"
        parsed = parse_queries(({"query": q} if isinstance(q, str) else q for q in queries), source)
    elif settings.input_query_file:
        source = settings.input_query_file
        parsed = read_queries(source)
    else:
        raise InputError("--input_query_file is needed")
    tasks = resolve_tasks(parsed, plan, source)
    plan = replace(plan, **model_fields(settings))
    _check_tools(plan, tasks, source)
    model = _model_identity(plan)
    plan = settle_format(plan)
    identity = settings.pinned() | {
        "backbone_model": plan.backbone,
        "model": model,
        "format": plan.format,
        "prompt_pack": _digest([plan.pack.model_dump_json()]),
        "python_tools": _digest(map(_code_identity, plan.tools)),
        "queries_and_api_docs": _digest(map(repr, tasks)),
    }
    tasks = tasks[: settings.limit]
    store.open(identity, overwrite=settings.overwrite)
    return Job(plan, store, tasks, store.finished(task.id for task in tasks))


def _check_tools(plan: Plan, tasks: Sequence[Task], source: str) -> None:
    settings = plan.settings
    direct = build_direct_apis(plan) if plan.direct else None
    if direct and settings.observ_compress_method != "truncate" and not settings.response_schema_dir:
        raise InputError(f"--observ_compress_method {settings.observ_compress_method} needs --response_schema_dir")
    if settings.response_schema_dir and not os.path.isdir(settings.response_schema_dir):
        raise InputError(f"{settings.response_schema_dir}: no such folder")
    if settings.service_url:
        check_url(settings.service_url, "SERVICE_URL")
    for task in tasks:
        place = f"{source}: query {task.id}"
        if plan.backbone == CHAT and len(task.bindings) >= MAX_CHAT_TOOLS:
            raise InputError(
                f"{place}: it has {len(task.bindings) + 1} tools with Finish, and a chat endpoint takes "
                f"{MAX_CHAT_TOOLS}; narrow them with a retriever first"
            )
        for binding in task.bindings:
            if binding.source != schemas.SOURCE:
                continue
            if direct:
                direct.find(binding.address)
            elif not settings.service_url:
                raise InputError(f"{place}: nothing can run {binding.spec.name}; set SERVICE_URL to a tool service")


def _model_identity(plan: Plan) -> str:
    if plan.factory:
        if isinstance(plan.factory, Reference):
            plan.factory.load()
        return _code_identity(plan.factory)
    if not plan.checkpoint:
        return plan.remote_model
    adapter = plan.checkpoint.lora_path
    return fingerprint(plan.checkpoint.path) + (f" + {fingerprint(adapter, 'adapter_config.json')}" if adapter else "")


def _code_identity(code: Reference | Callable[..., Any]) -> str:
    if isinstance(code, Reference):
        return code.identity()
    name = getattr(code, "__qualname__", type(code).__qualname__)
    try:
        return f"{name}:{_digest([inspect.getsource(code)])}" if inspect.isroutine(code) else name
    except (OSError, TypeError):
        return name


def _digest(parts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest()[:16]
