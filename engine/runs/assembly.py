"""Turn a plan into a model and a search's rules. Only this module and `sources` name implementations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from engine.core.errors import InputError, ToolgroveError, one_line
from engine.core.model import Model
from engine.formats.base import ChatTemplate, Format, FormatOptions
from engine.formats.hermes import Hermes
from engine.formats.native import Native
from engine.formats.pack import Pack, load_pack
from engine.formats.probing import NoTools
from engine.formats.reasoning import markers_of
from engine.formats.toolllama import ToolLlama
from engine.formats.xlam import Xlam
from engine.models.fitting import FittedModel
from engine.models.text import TextBackend, TextModel
from engine.runs.plan import CHAT, LOCAL, Plan
from engine.search.budget import Budget
from engine.search.rules import Rules
from engine.search.strategies import Chains, strategy_for
from engine.tasks.registry import load_suite
from engine.tools.loading import Reference

if TYPE_CHECKING:
    from engine.models.tokenizer import Tokenizer

_FORMATS: dict[str, Callable[[Pack, FormatOptions], Format]] = {
    "toolllama": ToolLlama,
    "hermes": Hermes,
    "xlam": Xlam,
    "native": Native,
}
_TOOL_FORMATS = ("hermes", "xlam", "native")
# ToolBench's limits suit its short prompts. A model that was trained on tools gets more room.
_OWN_DEFAULTS = {"single_chain_max_step": 24, "max_observation_length": 8192}
_TOOLBENCH_TEMPERATURE = 0.5


def build_tokenizer(path: str) -> "Tokenizer":
    from engine.models.tokenizer import Tokenizer

    return Tokenizer(path)


def build_format(plan: Plan, tokenizer: "Tokenizer | None") -> Format:
    settings = plan.settings
    template: ChatTemplate | None = tokenizer
    if tokenizer and not tokenizer.has_template and plan.format == "xlam":
        template = None
    options = FormatOptions(
        template=template,
        max_calls=settings.max_parallel_calls,
        today=settings.today.isoformat() if settings.today else None,
        compat=plan.compat,
    )
    return _FORMATS[plan.format or "toolllama"](plan.pack, options)


def settle(plan: Plan) -> Plan:
    """Choose the format and the protocol that were left to `auto`, and the defaults that depend on the protocol."""
    plan = replace(plan, format=_format(plan))
    settings, pack = plan.settings, plan.pack
    protocol = pack.protocol if settings.protocol == "auto" else settings.protocol
    trained = plan.backbone == CHAT or plan.format in _TOOL_FORMATS
    if protocol == "finish" or (
        protocol == "auto" and (not trained or plan.compat or settings.text_is_answer is False)
    ):
        return replace(plan, pack=pack.settled(own=False))
    if plan.suite and not settings.prompt_pack and load_suite(plan.suite).coached:
        pack = load_pack()
    roomier = {name: value for name, value in _OWN_DEFAULTS.items() if name not in settings.model_fields_set}
    return replace(plan, pack=pack.settled(own=True), settings=settings.model_copy(update=roomier))


def _format(plan: Plan) -> str | None:
    """Raises `InputError` for a template that takes tools and cannot serve: ToolLLaMA's prompt is no way out."""
    path = plan.settings.model_path
    if plan.format not in ("auto", "native") or not path:
        return "toolllama" if plan.format == "auto" else plan.format
    tokenizer = build_tokenizer(path)
    try:
        build_format(replace(plan, format="native"), tokenizer)
    except InputError as error:
        if plan.format == "auto" and isinstance(error, NoTools):
            return "toolllama"
        raise InputError(f"{path}: {error}") from None
    return "native"


def build_model(plan: Plan, threads: int | None = None) -> Model:
    if plan.factory:
        model = _custom_model(plan)
    elif plan.backbone == LOCAL:
        model = _local_model(plan, threads)
    else:
        model = _remote_model(plan)
    return FittedModel(model, plan.pack)


def _custom_model(plan: Plan) -> Model:
    assert plan.factory
    factory = plan.factory.load() if isinstance(plan.factory, Reference) else plan.factory
    try:
        model = factory()
    except ToolgroveError:
        raise
    except Exception as error:
        raise InputError(f"--backbone_model: calling it failed: {one_line(error)}") from None
    if not callable(getattr(model, "complete", None)):
        raise InputError("--backbone_model: it must return an object with `async def complete(request)`")
    return model


def _local_model(plan: Plan, threads: int | None) -> Model:
    from engine.models.local.loading import load_model
    from engine.models.local.runtime import LocalRuntime

    assert plan.checkpoint
    settings = plan.settings
    tokenizer = build_tokenizer(plan.checkpoint.path)
    format = build_format(plan, tokenizer)
    runtime = LocalRuntime(
        partial(load_model, plan.checkpoint),
        tokenizer,
        cache_bytes=max(int(settings.cache_gb * 2**30), 1) if settings.cache_gb else None,
        max_batch=settings.max_batch_size,
        threads=threads,
        int8=settings.dtype == "int8",
        speculate=settings.speculate,
    )
    return _text_model(runtime, format, tokenizer, constrain=settings.grammar)


def _text_model(backend: TextBackend, format: Format, tokenizer: "Tokenizer | None", *, constrain: bool) -> Model:
    special_tokens, markers = (tokenizer.special_tokens, markers_of(tokenizer.source)) if tokenizer else ((), None)
    return TextModel(backend, format, constrain=constrain, special_tokens=special_tokens, markers=markers)


def _remote_model(plan: Plan) -> Model:
    from engine.models.remote.chat import RemoteChat
    from engine.models.remote.completions import RemoteCompletions
    from engine.models.remote.endpoint import Endpoint

    settings = plan.settings
    endpoint = Endpoint(plan.credentials, retries=settings.max_retries, timeout=settings.request_timeout)
    if plan.backbone == CHAT:
        carry_on = None if plan.compat else plan.pack.carry_on
        return RemoteChat(endpoint, plan.remote_model, legacy=settings.legacy_functions, carry_on=carry_on)
    templated = plan.format in ("xlam", "native") and settings.model_path
    tokenizer = build_tokenizer(templated) if templated else None
    backend = RemoteCompletions(endpoint, plan.remote_model)
    return _text_model(backend, build_format(plan, tokenizer), tokenizer, constrain=False)


def build_rules(plan: Plan) -> Rules:
    settings = plan.settings
    strategy = strategy_for(settings.method)
    unbudgeted = plan.compat and isinstance(strategy, Chains)
    in_text = plan.pack.own or plan.format in _TOOL_FORMATS
    upstream = plan.compat and plan.format and settings.temperature is None
    return Rules(
        budget=Budget(
            depth=settings.single_chain_max_step,
            model_calls=None if unbudgeted else settings.max_query_count,
            tool_calls=settings.max_tool_calls,
            tokens=settings.max_total_tokens,
            seconds=settings.max_seconds,
        ),
        temperature=_TOOLBENCH_TEMPERATURE if upstream else settings.temperature,
        max_tokens=settings.max_new_tokens or (1024 if plan.backbone == CHAT else 512),
        reasoning=settings.reasoning,
        reasoning_tokens=settings.max_reasoning_tokens,
        seed=settings.seed,
        max_observation=settings.max_observation_length,
        max_parallel_calls=settings.max_parallel_calls,
        text_is_answer=in_text if settings.text_is_answer is None else settings.text_is_answer,
        dead_ends=strategy.dead_ends,
        compat=plan.compat,
    )
