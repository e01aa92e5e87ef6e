"""Every use of transformers' private names. `pyproject.toml` bounds it to the versions that have them."""

from typing import Any

from engine.core.errors import private_name


def attention_of(model: Any) -> str:
    """The name that `set_attn_implementation` takes to bring the model's present attention back."""
    return private_name(model.config, "_attn_implementation")
