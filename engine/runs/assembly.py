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
from engine.formats.pack import Pack
from engine.formats.toolllama import ToolLlama
from engine.formats.xlam import Xlam
from engine.models.fitting import FittedModel
from engine.models.text import TextModel
from engine.runs.plan import CHAT, LOCAL, Plan
from engine.search.budget import Budget
from engine.search.rules import Rules
from engine.search.strategies import Chains, strategy_for
from engine.tools.loading import Reference

if TYPE_CHECKING:
    from engine.models.tokenizer import Tokenizer

_FORMATS: dict[str, Callable[[Pack, FormatOptions], Format]] = {
    "toolllama": ToolLlama,
    "hermes": Hermes,
    "xlam": Xlam,
    "native": Native,
}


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


def settle_format(plan: Plan) -> Plan:
    """Replace `auto` by a format, and check that the model's template can do what is asked of it."""
    if plan.format not in ("auto", "native") or not plan.settings.model_path:
        return plan
    native = replace(plan, format="native")
    tokenizer = build_tokenizer(plan.settings.model_path)
    try:
        build_format(native, tokenizer)
    except InputError as error:
        if plan.format == "auto":
            return replace(plan, format="toolllama")
        raise InputError(f"{plan.settings.model_path}: {error}") from None
    return native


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
    return TextModel(runtime, format, constrain=settings.grammar, special_tokens=tokenizer.special_tokens)


def _remote_model(plan: Plan) -> Model:
    from engine.models.remote.chat import RemoteChat
    from engine.models.remote.completions import RemoteCompletions
    from engine.models.remote.endpoint import Endpoint

    settings = plan.settings
    endpoint = Endpoint(plan.credentials, retries=settings.max_retries, timeout=settings.request_timeout)
    if plan.backbone == CHAT:
        return RemoteChat(endpoint, plan.remote_model, legacy=settings.legacy_functions)
    templated = plan.format in ("xlam", "native") and settings.model_path
    tokenizer = build_tokenizer(templated) if templated else None
    return TextModel(
        RemoteCompletions(endpoint, plan.remote_model),
        build_format(plan, tokenizer),
        constrain=False,
        special_tokens=tokenizer.special_tokens if tokenizer else (),
    )


def build_rules(plan: Plan) -> Rules:
    settings = plan.settings
    unbudgeted = plan.compat and isinstance(strategy_for(settings.method), Chains)
    in_text = plan.format in ("hermes", "xlam", "native")
    return Rules(
        budget=Budget(
            depth=settings.single_chain_max_step,
            model_calls=None if unbudgeted else settings.max_query_count,
            tool_calls=settings.max_tool_calls,
            tokens=settings.max_total_tokens,
            seconds=settings.max_seconds,
        ),
        temperature=settings.temperature,
        max_tokens=settings.max_new_tokens or (1024 if plan.backbone == CHAT else 512),
        seed=settings.seed,
        max_observation=settings.max_observation_length,
        max_parallel_calls=settings.max_parallel_calls,
        text_is_answer=in_text if settings.text_is_answer is None else settings.text_is_answer,
        compat=plan.compat,
    )
