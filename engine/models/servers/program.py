"""What differs from one server to the next: its command, and the fields of its requests and replies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import httpx
import numpy as np

from engine.core.model import Weights
from engine.models.sampling import Sampling
from engine.models.settings import ModelSettings
from engine.models.text import searches_in
from engine.models.tokenizer import Tokenizer

#: The names under which a server knows the model and its adapter.
MODEL, ADAPTER = "model", "adapter"


@dataclass(frozen=True, slots=True, kw_only=True)
class Ask:
    """At most `limit` tokens to follow `tokens`, which may end at a text of `stop`.

    A server that `takes_grammars` gets the `grammar`. Any other may be held to the `allowed` ids, which are a mask.
    With `logprobs`, so many `alternatives` to each token are wanted too. A `stream` is for a server that `streams`.
    """

    tokens: Sequence[int]
    limit: int
    sampling: Sampling
    seed: int
    stop: tuple[str, ...] = ()
    grammar: str | None = None
    allowed: np.ndarray | None = None
    logprobs: bool = False
    alternatives: int = 0
    stream: bool = False
    weights: Weights | None = None


@dataclass(slots=True)
class Written:
    """The tokens that a server chose, an end token included. `cached` counts those that it did not read again.

    `likeliest` has, for each token, those that the model thought likeliest there, with their log-probabilities.
    """

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    likeliest: list[dict[int, float]] = field(default_factory=list)
    cached: int = 0

    def extend(self, more: "Written") -> None:
        self.tokens += more.tokens
        self.logprobs += more.logprobs
        self.likeliest += more.likeliest
        self.cached = more.cached or self.cached


@dataclass(frozen=True, slots=True)
class Room:
    """The most tokens that a running server takes in one request, and how many such requests it holds at once."""

    context: int
    searches: int | None


@dataclass(frozen=True, kw_only=True)
class Program(ABC):
    """`config` is the model's text configuration, and `overrides` are the fields of it that differ from its file.

    With a `live_rank` the model is being trained, and takes adapters of up to that rank while it runs.
    """

    route: ClassVar[str]
    takes_grammars: ClassVar[bool] = True
    streams: ClassVar[bool] = True

    settings: ModelSettings
    path: str
    lora_path: str | None
    config: Any
    overrides: dict[str, Any]
    context: int
    tokenizer: Tokenizer
    end_tokens: list[int]
    threads: int | None
    live_rank: int | None = None
    gpu_share: float = 1

    @abstractmethod
    def arguments(self) -> list[str]:
        """All but the host, the port and the key."""

    @abstractmethod
    def environment(self, inherited: dict[str, str], key: str) -> dict[str, str]: ...

    def key_arguments(self, key: str, private: Path) -> list[str]:
        """For a server that reads no key from its environment. `private` is a folder that lasts until it is up."""
        return []

    @abstractmethod
    def examine(self, client: httpx.Client) -> Room:
        """Raises `InputError` if the running server does not have the model that it should."""

    @abstractmethod
    def body(self, ask: Ask) -> dict[str, Any]: ...

    @abstractmethod
    def read(self, reply: Any) -> Written:
        """Read a whole reply, or one event of a stream."""

    @property
    def cache_bytes(self) -> int | None:
        return int(self.settings.cache_gb * 2**30) if self.settings.cache_gb else None

    @property
    def bytes_per_token(self) -> int:
        """The cache of plain attention in every layer. Windows, latent attention and recurrent layers take less."""
        config, heads = self.config, getattr(self.config, "num_attention_heads", 1)
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        size = 4 if self.settings.dtype == "float32" else 2
        return 2 * size * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * width

    def searches_in(self, tokens: int) -> int:
        return min(searches_in(tokens, self.context), self.settings.max_batch_size)


def flags(**values: object) -> list[str]:
    """`max_len=8` gives `--max-len 8`. True gives the flag alone, and None or False nothing."""
    given = {f"--{name.replace('_', '-')}": value for name, value in values.items() if value not in (None, False)}
    return [word for flag, value in given.items() for word in ([flag] if value is True else [flag, str(value)])]
