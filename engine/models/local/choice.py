"""Choose the fastest runner that gives a model's own logits, and say why a faster one was passed over."""

from collections.abc import Callable
from typing import Any

import torch

from engine.core.errors import MAX_CAUSE, InputError, one_line
from engine.models.local.fused.runner import FusedRunner
from engine.models.local.linear import speed_up_linears
from engine.models.local.packed import PackedRunner
from engine.models.local.runner import Feed, Runner, State
from engine.models.local.stock import StockRunner
from engine.models.local.widened import make_plain
from engine.models.transformers_internals import attention_of

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_UNFIT = (NotImplementedError, TypeError, ValueError, RuntimeError)


@torch.inference_mode()
def choose_runner(model: Any, context: int, *, int8: bool = False, live: bool = False) -> Runner:
    """Models differ in too many ways for a list of names, so a runner is tried against the model itself.

    A `live` model keeps its own layers, since its weights will change.
    """
    config = model.config.get_text_config()
    # LongRoPE picks its frequencies by the length of the whole input, which changes every cached key.
    length_dependent = (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope"
    plain = not length_dependent and set(getattr(config, "layer_types", None) or ()) <= _PLAIN_LAYERS
    if int8:
        try:
            if not plain:
                raise NotImplementedError("the CPU kernel does not support this model's attention")
            return FusedRunner(model, context, int8=True)
        except NotImplementedError as error:
            raise InputError(f"--dtype int8: {error}") from None
    if not plain:
        _prepare_for_torch(model, live)
        return _limited(StockRunner(model, context, reuse=not length_dependent), "its attention is not a plain one")

    tokens = [(7 * index + 3) % config.vocab_size for index in range(12)]
    expected = model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
    cause, original = None, attention_of(model)
    if model.device.type == "cpu":
        try:
            return _tried(lambda: FusedRunner(model, context), tokens, expected)
        except _UNFIT as error:
            cause = _cause(error)
    _prepare_for_torch(model, live)
    try:
        return _limited(_tried(lambda: PackedRunner(model, context), tokens, expected), cause)
    except _UNFIT as error:
        model.set_attn_implementation(original)
        return _limited(StockRunner(model, context), _cause(error))


def _prepare_for_torch(model: Any, live: bool) -> None:
    make_plain(model)
    if not live:
        speed_up_linears(model)


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, NotImplementedError) else one_line(error)[:MAX_CAUSE]


def _limited(runner: Runner, cause: str | None) -> Runner:
    runner.limits += [cause] if cause else []
    return runner


def _tried(build: Callable[[], Runner], tokens: list[int], expected: torch.Tensor) -> Runner:
    """Run two sequences side by side, one of them continued from its cache."""
    runner = build()
    runner.allocate(2)
    first, second = State([0]), State([1])
    runner.forward([Feed(second, tokens[:5], 0)])
    logits = runner.forward([Feed(first, tokens[:3], 1), Feed(second, tokens[5:], 2)])
    wanted = expected[[2, -2, -1]].float()
    tolerance = 1e-3 if expected.dtype == torch.float32 else 5e-2
    if logits.shape != wanted.shape or not (logits - wanted).norm() <= tolerance * wanted.norm():
        raise NotImplementedError("a faster runner did not give this model's own logits")
    return runner
