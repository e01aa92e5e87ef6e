"""Choose the packed runner wherever it gives the model's own results."""

from typing import Any

import torch

from engine.models.local.packed import PackedRunner
from engine.models.local.runner import Feed, Runner
from engine.models.local.stock import StockRunner

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


@torch.inference_mode()
def choose_runner(model: Any, context: int) -> Runner:
    """Models differ in too many ways for a list of names, so the packed runner is tried against the model."""
    config = model.config.get_text_config()
    # LongRoPE picks its frequencies by the length of the whole input, which changes every cached key.
    length_dependent = (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope"
    if not length_dependent and set(getattr(config, "layer_types", None) or ()) <= _PLAIN_LAYERS:
        original = model.config._attn_implementation
        tokens = [(7 * index + 3) % config.vocab_size for index in range(12)]
        expected = model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
        try:
            runner = PackedRunner(model, context)
            if _agrees(runner, tokens, expected):
                return runner
        except (NotImplementedError, TypeError, ValueError, RuntimeError):
            pass
        model.set_attn_implementation(original)
    return StockRunner(model, context, reuse=not length_dependent)


def _agrees(runner: Runner, tokens: list[int], expected: torch.Tensor) -> bool:
    """Two sequences side by side, one of them continued from its cache."""
    first, second = runner.new_state(len(tokens)), runner.new_state(len(tokens))
    runner.forward([Feed(second, tokens[:5], 0)])
    logits = runner.forward([Feed(first, tokens[:3], 1), Feed(second, tokens[5:], 2)])
    wanted = expected[[2, -2, -1]].float()
    tolerance = 1e-3 if logits.dtype == torch.float32 else 5e-2
    return logits.shape == wanted.shape and bool((logits - wanted).norm() <= tolerance * wanted.norm())
