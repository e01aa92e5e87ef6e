"""The settings that a search goes by."""

from dataclasses import dataclass, field

from engine.search.budget import Budget


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """`compat` passes arguments on unchecked and renames invented tools in the history, as ToolBench does."""

    budget: Budget = field(default_factory=Budget)
    temperature: float | None = None
    max_tokens: int = 512
    seed: int = 0
    max_observation: int = 1024
    max_parallel_calls: int = 8
    text_is_answer: bool = False
    compat: bool = False
