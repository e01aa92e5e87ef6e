"""What makes a run the same run: the manifest holds it, and a rerun must match it."""

import hashlib
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from engine.core.errors import InputError
from engine.core.files import read_text
from engine.core.mirror import on_disk
from engine.core.task import Task
from engine.models.checkpoint import fingerprint
from engine.runs.code_identity import code_digest
from engine.runs.corpus import Corpus
from engine.runs.plan import Plan
from engine.runs.sources import tool_servers
from engine.tasks.suite import Suite
from engine.toolbench import schemas
from engine.toolbench.tool_files import tool_path
from engine.tools.loading import Reference

_MODEL_FILES = ("chat_template.jinja", "generation_config.json", "tokenizer_config.json")


def differences(stored: Mapping[str, Any], now: Mapping[str, Any], unchanged: Collection[str] = ()) -> list[str]:
    """The names of what differs, less those that the user vouches for. What one side does not know is no difference."""
    if unknown := set(unchanged) - now.keys():
        raise InputError(f"--unchanged: a run has no {min(unknown)}; a refused rerun names what differs")
    return [name for name, value in stored.items() if now.get(name, value) != value and name not in unchanged]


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
        "endpoint": " and ".join(each.endpoint for each in (plan, plan.simulator) if each and each.endpoint) or None,
        "tool_servers": _digest(map(repr, sorted(tool_servers(plan).items()))),
        "code": code_digest([*_given_tools(plan), *filter(None, [plan.factory, suite and _suite_code(suite)])]),
        "api_files": _digest(_api_files(plan, tasks)),
        "model_files": _digest(_model_files(plan)),
        "simulator_settings": plan.simulator and _digest([repr(plan.simulator.settings.pinned())]),
        "exact_queries": _digest(task.id for task in tasks if task.exact),
    }


def _suite_code(suite: Reference | Suite) -> Any:
    return suite if isinstance(suite, Reference) else suite.environment


def _api_files(plan: Plan, tasks: Sequence[Task]) -> Iterator[str]:
    """Each `api.py` that the queries name, where those are run."""
    root = plan.settings.tool_root_dir
    if root and plan.direct and not plan.offline:
        tools = {binding.address[:2] for task in tasks for binding in task.bindings if binding.source == schemas.SOURCE}
        yield from (read_text(tool_path(root, *tool) / "api.py") for tool in sorted(tools))


def _model_files(plan: Plan) -> Iterator[str]:
    """What decides a model's replies beside its weights. A hub model's commit covers that already."""
    path = plan.settings.model_path if plan.format else None
    if path and (folder := Path(on_disk(path))).is_dir():
        yield from (read_text(folder / name) for name in _MODEL_FILES if (folder / name).is_file())
    elif path and not plan.checkpoint:
        yield path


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
