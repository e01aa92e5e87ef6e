"""What the service is told beside a run's settings: where it listens, and how far it may grow."""

import ipaddress
import os
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from engine.core.errors import validated
from engine.models.remote.keys import Key
from engine.runs.options import Options

TOKEN_VARIABLE = "TOOLGROVE_TOKEN"
MIN_TOKEN = 16
AGENT_NAME = "toolgrove-agent"
#: These mean nothing to a service. It has no flag for them, and passes over them in a run's config file.
BATCH_SETTINGS = {
    *("input_query_file", "output_answer_file", "limit", "overwrite", "forget_calls"),
    *("question", "task_cases", "num_actors", "disable_tqdm"),
}


class Address(Options):
    host: str = Field("127.0.0.1", description="any address but loopback needs a token")
    port: int = Field(5000, description="0 takes any free port", ge=0, le=65_535)
    token: Key | None = Field(None, description=f"the bearer token that requests need (default: ${TOKEN_VARIABLE})")

    @model_validator(mode="after")
    def _guarded(self) -> Self:
        if self.token is not None and len(self.token.get_secret_value()) < MIN_TOKEN:
            raise ValueError(f"the token needs at least {MIN_TOKEN} characters")
        if self.token is None and not is_loopback(self.host):
            raise ValueError(f"--host {self.host} is open to other machines, so it needs ${TOKEN_VARIABLE} or --token")
        return self

    @property
    def secret(self) -> str | None:
        return self.token.get_secret_value() if self.token else None

    @classmethod
    def load(cls, given: Mapping[str, Any]) -> Self:
        """Takes its own fields from `given`, and leaves the rest."""
        values = {"token": os.environ.get(TOKEN_VARIABLE) or None}
        values |= {name: given[name] for name in cls.model_fields if given.get(name) is not None}
        return validated(cls, values)


class ServeOptions(Address):
    model_name: str | None = Field(
        None, description="the model's name in /v1/models (default: its own)", min_length=1, max_length=256
    )
    max_queue: int = Field(256, description="requests that may wait on each agent replica", ge=0, le=65_536)
    max_replicas: int | None = Field(
        None, description="model replicas under load (default: one for each GPU, or --num_replicas)", ge=1, le=4096
    )
    max_agents: int | None = Field(
        None, description="agent and retriever replicas under load (default: one for four CPUs)", ge=1, le=4096
    )

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if self.model_name == AGENT_NAME:
            raise ValueError(f"--model_name {AGENT_NAME} is the agent's name")
        return self


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
