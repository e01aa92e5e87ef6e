"""What the service is told beside a run's settings: where it listens, and how far it may grow."""

import ipaddress
import socket
from typing import Self

from pydantic import model_validator

from engine.core.errors import InputError
from engine.core.options import Key, Options, Texts, described

TOKEN_VARIABLE = "TOOLGROVE_TOKEN"
MIN_TOKEN = 16
AGENT_NAME = "toolgrove-agent"
#: These mean nothing to a service. It has no flag for them, and passes over them in a run's config file.
BATCH_SETTINGS = {
    *("input_query_file", "output_answer_file", "limit", "overwrite", "forget_calls"),
    *("question", "scorer", "logprobs", "task_cases", "num_actors", "disable_tqdm"),
}


class Address(Options):
    host: str = described("any address but loopback needs a token", "127.0.0.1")
    port: int = described("0 takes any free port", 5000, ge=0, le=65_535)
    token: Key | None = described("the bearer token that requests need", env=[TOKEN_VARIABLE])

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


class ServeOptions(Address):
    model_name: str | None = described(
        "the model's name in /v1/models (default: its own)", min_length=1, max_length=256
    )
    sample_questions: Texts = described("questions that the chat page offers to ask", [])
    max_queue: int = described("requests that may wait on each agent replica", 256, ge=0, le=65_536)
    max_replicas: int | None = described(
        "model replicas under load (default: one for each GPU, or --num_replicas)", ge=1, le=4096
    )
    max_agents: int | None = described(
        "agent and retriever replicas under load (default: one for four CPUs)", ge=1, le=4096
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


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"cannot listen on {host}, port {port}: {cause}") from None


def origin(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
