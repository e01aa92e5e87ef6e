"""Instruction generation as one function. `toolgrove generate` and `jobs/generate.py` call it too."""

import os
from typing import Any

from engine.training.data.instructions.job import Generation, ask_here, generate_with
from engine.training.data.settings import GenerationSettings


def generate(*, config: str | os.PathLike[str] | None = None, **given: Any) -> Generation:
    """Have a model write queries for sampled APIs, and store them as query files in `output_dir`.

    The keywords are the flags of `toolgrove generate`, and override the YAML file `config`. Bad input raises
    `InputError` before any model call. A sample that fails does not raise: see `Generation.ok`.
    """
    settings = GenerationSettings.load(given, config)
    if settings.shared.local:
        return generate_with(settings, ask_here)
    from engine.distributed.writers import ask_on_ray

    return generate_with(settings, ask_on_ray)
