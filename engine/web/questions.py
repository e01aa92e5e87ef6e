"""What a request may ask of the agent, and the limits on it. It names no file, module or URL."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from engine.core.errors import InputError
from engine.search.strategies import Chains, strategy_for

MAX_TEXT = 32_000
MAX_TOP_K = 50
MAX_WIDTH = 8
MAX_ATTEMPTS = 16
MAX_TURNS = 100
METHODS = ("DFS_woFilter_w2", "DFS_woFilter_w3", "DFS_w2", "CoT@1", "CoT@3")

Text = Annotated[str, Field(min_length=1, max_length=MAX_TEXT, pattern=r"\S")]
TopK = Annotated[int, Field(ge=1, le=MAX_TOP_K)]
Seed = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Turn(Strict):
    text: Text
    answer: str = Field(max_length=MAX_TEXT)


class Choices(Strict):
    """Whatever is left out is as the service was started."""

    top_k: TopK | None = Field(None, description="How many tools to retrieve")
    method: str | None = Field(
        None,
        max_length=64,
        description=f"CoT@<n> with n up to {MAX_ATTEMPTS}; DFS_woFilter_w<k> or DFS_w<k> with k up to {MAX_WIDTH}",
        examples=list(METHODS),
    )
    max_depth: int | None = Field(None, ge=1, description="At most the service's own; a thought counts 1, a call 2")
    seed: Seed | None = None
    temperature: float | None = Field(None, ge=0, le=2)


class Question(Choices):
    text: Text = Field(description="The task", examples=["How much is a ladder?"])
    history: tuple[Turn, ...] = Field((), max_length=MAX_TURNS, description="Earlier turns, oldest first")
    instructions: str = Field("", max_length=MAX_TEXT, description="Added to the system text")


def check_method(method: str) -> None:
    try:
        strategy = strategy_for(method)
    except ValueError:
        strategy = None
    if not strategy or (
        strategy.attempts > MAX_ATTEMPTS if isinstance(strategy, Chains) else strategy.width > MAX_WIDTH
    ):
        raise InputError(
            f"method: expected CoT@<n> with n from 1 to {MAX_ATTEMPTS}, "
            f"or DFS_woFilter_w<k> or DFS_w<k> with k from 1 to {MAX_WIDTH}"
        )
