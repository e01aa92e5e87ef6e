"""Choose the fastest runner that gives the model's own results."""

from collections.abc import Callable
from typing import Any

import torch

from engine.core.errors import InputError
from engine.models.local.fused.runner import FusedRunner
from engine.models.local.linear import speed_up_linears
from engine.models.local.packed import PackedRunner
from engine.models.local.runner import Feed, Runner
from engine.models.local.stock import StockRunner

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


@torch.inference_mode()
def choose_runner(model: Any, context: int, *, int8: bool = False) -> Runner:
    """Models differ in too many ways for a list of names, so a runner is tried against the model itself."""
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
    if plain:
        tokens = [(7 * index + 3) % config.vocab_size for index in range(12)]
        expected = model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
        if runner := _tried(lambda: FusedRunner(model, context), tokens, expected):
            return runner
    speed_up_linears(model)
    if plain:
        original = model.config._attn_implementation
        if runner := _tried(lambda: PackedRunner(model, context), tokens, expected):
            return runner
        model.set_attn_implementation(original)
    return StockRunner(model, context, reuse=not length_dependent)


def _tried(build: Callable[[], Runner], tokens: list[int], expected: torch.Tensor) -> Runner | None:
    """Run two sequences side by side, one of them continued from its cache."""
    try:
        runner = build()
        first, second = runner.new_state(len(tokens)), runner.new_state(len(tokens))
        runner.forward([Feed(second, tokens[:5], 0)])
        logits = runner.forward([Feed(first, tokens[:3], 1), Feed(second, tokens[5:], 2)])
    except (NotImplementedError, TypeError, ValueError, RuntimeError):
        return None
    wanted = expected[[2, -2, -1]].float()
    tolerance = 1e-3 if expected.dtype == torch.float32 else 5e-2
    return runner if logits.shape == wanted.shape and (logits - wanted).norm() <= tolerance * wanted.norm() else None
