"""A model's configuration with the RoPE scaling that is asked for, and the context that this gives."""

from typing import Any

import transformers

from engine.core.errors import InputError
from engine.models.checkpoint import Checkpoint, on_disk, read_card
from engine.models.tokenizer import loading


def load_config(checkpoint: Checkpoint) -> tuple[Any, int]:
    """The configuration, with the RoPE that the adapter was trained with or that is asked for; and the context."""
    with loading(checkpoint.path):
        config = transformers.AutoConfig.from_pretrained(on_disk(checkpoint.path), trust_remote_code=False)
        if card := read_card(checkpoint.lora_path):
            config.get_text_config().update(card.rope)
        return config, set_context(config.get_text_config(), checkpoint)


def set_context(config: Any, checkpoint: Checkpoint) -> int:
    """With `stretch`, divide RoPE positions by ⌊max length / source length⌋. Returns the context length."""
    rope = getattr(config, "rope_parameters", None) or {}
    trained = getattr(config, "max_position_embeddings", None) or checkpoint.max_length
    native = trained * int(rope["factor"]) if rope.get("rope_type") == "linear" else trained
    source = checkpoint.source_length or trained
    factor = checkpoint.max_length // source
    if not checkpoint.stretch or factor < 2 or (not checkpoint.source_length and native >= checkpoint.max_length):
        return min(checkpoint.max_length, max(native, checkpoint.source_length or 0) if rope else native)
    if rope.get("rope_type") not in ("default", "linear"):
        has = "its own RoPE scaling" if rope else "no RoPE"
        raise InputError(
            f"{checkpoint.path}: the model has {has}, so its context cannot be stretched; "
            f"leave out --max_source_sequence_length and keep --max_sequence_length within {native}"
        )
    config.rope_parameters = {**rope, "rope_type": "linear", "factor": float(factor)}
    config.max_position_embeddings = source * factor
    return source * factor
