"""What makes a run the same run: the manifest holds it, and a rerun must match it."""

import hashlib
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from engine.core.task import Task
from engine.models.checkpoint import fingerprint
from engine.runs.corpus import Corpus
from engine.runs.plan import Plan
from engine.tools.loading import Reference


def run_identity(plan: Plan, model: str, tasks: Sequence[Task], corpus: Corpus | None = None) -> dict[str, Any]:
    """`model` is the plan's `model_identity`."""
    settings, suite = plan.settings, plan.suite
    return settings.pinned() | {
        "backbone_model": plan.backbone,
        "model": model,
        "format": plan.format,
        "protocol": plan.pack.protocol,
        "prompt_pack": _digest([plan.pack.identity()]),
        "python_tools": _digest(map(_code_identity, _given_tools(plan))),
        "replayed": bool(settings.replay),
        "simulator": plan.simulator and model_identity(plan.simulator),
        "task": suite and (_task_name(settings.task) if isinstance(settings.task, str) else "custom"),
        "task_code": suite and _code_identity(suite if isinstance(suite, Reference) else suite.draw),
        "corpus": corpus and _digest(repr((each.raw, each.binding, each.listed)) for each in corpus.documents),
        "retriever": corpus and _retriever_identity(corpus),
        # A suite draws the same first cases however many it draws, so a rerun may ask for more.
        "queries_and_api_docs": _digest(map(repr, tasks[:1] if suite else tasks)),
        "exact_queries": _digest(task.id for task in tasks if task.exact),
    }


def _retriever_identity(corpus: Corpus) -> str:
    options = corpus.options
    reranker = f" + {fingerprint(options.reranker)}" if options.reranker else ""
    return f"{options.identity}{reranker}, {options.style}, {options.ranking}"


def _task_name(task: str) -> str:
    """Less its folder, since files may move."""
    return task.rpartition("/")[2]


def model_identity(plan: Plan) -> str:
    if plan.factory:
        if isinstance(plan.factory, Reference):
            plan.factory.load()
        return _code_identity(plan.factory)
    if not plan.checkpoint:
        return plan.remote_model
    adapter = plan.checkpoint.lora_path
    return fingerprint(plan.checkpoint.path) + (f" + {fingerprint(adapter, 'adapter_config.json')}" if adapter else "")


def _given_tools(plan: Plan) -> list[Any]:
    references = [tool for tool in plan.tools if isinstance(tool, Reference)]
    return [*references, *(tool for tool in plan.settings.tools if not isinstance(tool, str | Reference))]


def _code_identity(code: Any) -> str:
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
