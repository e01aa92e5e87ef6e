"""What makes a run the same run: the manifest holds it, and a rerun must match it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from engine.core.files import read_text
from engine.core.plugins import Reference, code_digest, code_name, digest_all
from engine.core.task import Task
from engine.inference.plan import Plan
from engine.inference.sources import tool_servers
from engine.models.checkpoint import fingerprint, on_disk
from engine.models.plan import ModelPlan
from engine.retrieval.lookup import Corpus
from engine.tasks.suite import Suite
from engine.toolbench import schemas
from engine.toolbench.queries import tool_path
from engine.tools.python import code_of

_MODEL_FILES = ("chat_template.jinja", "generation_config.json", "tokenizer_config.json")


def run_identity(plan: Plan, tasks: Sequence[Task], corpus: Corpus | None = None) -> dict[str, Any]:
    settings, suite, model, simulator = plan.settings, plan.suite, plan.model, plan.simulator
    suite_code: list[Any] = [suite]
    if isinstance(suite, Suite):
        suite_code = [suite.environment, suite.set_up, suite.read_state, suite.tear_down, suite.scorer]
    guide = plan.guide if isinstance(plan.guide, Reference) else None
    own_code = [model.factory, model.format_code, plan.strategy, plan.scorer, guide, *suite_code]
    # A suite draws the same first cases however many it draws, so a rerun may ask for more.
    known = tasks[:1] if suite and not plan.own_queries else tasks
    helpers = [each for each in (plan.user_model, plan.guide_model) if each]
    return settings.pinned() | {
        # Files may move, so code of the user's goes by its name here, and by its text under `code`.
        "method": settings.method_name,
        "scorer": settings.scorer and os.path.basename(settings.scorer),
        "guide": os.path.basename(settings.guide or "") or plan.guide,
        "task": os.path.basename(task) if isinstance(task := settings.task, str) else task and (task.name or "custom"),
        "backbone_model": model.backbone,
        "model": model.identity,
        "format": model.format,
        "protocol": plan.pack.protocol,
        "prompt_pack": digest_all([plan.pack.identity()]),
        "python_tools": digest_all(map(code_name, _given_tools(plan))),
        "replayed": bool(settings.replay),
        "simulator": simulator and simulator.identity,
        "task_code": suite and code_name(suite if isinstance(suite, Reference) else suite.draw),
        "corpus": corpus and digest_all(repr((each.raw, each.binding, each.listed)) for each in corpus.documents),
        "retriever": corpus and _retriever_identity(corpus),
        "queries_and_api_docs": digest_all(map(repr, known)),
        "conversations": digest_all(repr((task.conversation, task.setup)) for task in known),
        "helper_models": digest_all(repr((each.identity, each.settings.pinned())) for each in helpers),
        "endpoint": " and ".join(each.endpoint for each in (model, simulator, *helpers) if each and each.endpoint)
        or None,
        "tool_servers": digest_all(map(repr, sorted(tool_servers(plan).items()))),
        "code": code_digest([*_given_tools(plan), *filter(None, own_code)]),
        "api_files": digest_all(_api_files(plan, tasks)),
        "model_files": digest_all(_model_files(model)),
        "simulator_settings": simulator and digest_all([repr(simulator.settings.pinned())]),
        "exact_queries": digest_all(task.id for task in tasks if task.exact),
        "expected_calls": digest_all(repr((t.id, t.expected_calls)) for t in tasks if t.expected_calls is not None),
    }


def _api_files(plan: Plan, tasks: Sequence[Task]) -> Iterator[str]:
    """Each `api.py` that the queries name, where those are run."""
    root = plan.settings.tool_root_dir
    if root and plan.direct and not plan.offline:
        tools = {binding.address[:2] for task in tasks for binding in task.bindings if binding.source == schemas.SOURCE}
        yield from (read_text(tool_path(root, *tool) / "api.py") for tool in sorted(tools))


def _model_files(plan: ModelPlan) -> Iterator[str]:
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


def _given_tools(plan: Plan) -> list[Any]:
    references = [tool for tool in plan.tools if isinstance(tool, Reference)]
    given = (tool for tool in plan.settings.tools if not isinstance(tool, str | Reference))
    return [*references, *(part for tool in given for part in code_of(tool))]
