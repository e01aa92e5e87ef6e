"""The settings that a search goes by."""

from dataclasses import dataclass, field

from engine.search.budget import Budget


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """`compat` passes arguments on unchecked and renames invented tools in the history, as ToolBench does.

    `dead_ends` says that the method has something else to try when a path fails.
    """

    budget: Budget = field(default_factory=Budget)
    temperature: float | None = None
    max_tokens: int = 512
    reasoning: bool | None = None
    reasoning_tokens: int | None = None
    seed: int = 0
    max_observation: int = 1024
    max_parallel_calls: int = 8
    text_is_answer: bool = False
    dead_ends: bool = False
    compat: bool = False
