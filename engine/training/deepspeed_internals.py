"""Every use of DeepSpeed's private names. `pyproject.toml` bounds it to the versions that have them."""

import deepspeed  # type: ignore[import-untyped]

from engine.core.errors import private_name


def skip_shared_memory_backend() -> None:
    """DeepSpeed would compile that backend for minutes, and fail without a compiler. gloo needs none."""
    private_name(deepspeed.ops, "__compatible_ops__")["deepspeed_shm_comm"] = False
