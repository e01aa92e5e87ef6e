"""What a tool looks like to a model, and what a call gives back."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

FINISH = "Finish"
GIVE_ANSWER = "give_answer"
GIVE_UP = "give_up_and_restart"


class Code(IntEnum):
    """How a call ended. The numbers are the `observation_code` of an answer file."""

    MODEL_FAILED = -1
    OK = 0
    UNKNOWN_TOOL = 1
    BAD_INPUT = 2
    ANSWER = 3
    GAVE_UP = 4
    TIMEOUT = 5
    NOT_WORKING = 6
    UNAUTHORIZED = 7
    UNSUBSCRIBED = 8
    TOO_MANY_REQUESTS = 9
    RATE_LIMITED = 10
    TOOL_ERROR = 11
    BAD_REPLY = 12


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A function as it is offered. `parameters` is a JSON Schema of type object."""

    name: str
    description: str
    parameters: dict[str, Any]

    def schema(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    def wrapped(self) -> dict[str, Any]:
        return {"type": "function", "function": self.schema()}


@dataclass(frozen=True, slots=True)
class Observation:
    text: str
    code: Code = Code.OK

    @classmethod
    def failure(cls, error: str, code: Code) -> "Observation":
        return cls(json.dumps({"error": error, "response": ""}, ensure_ascii=False), code)


class Environment(Protocol):
    """The tools of one search."""

    @property
    def tools(self) -> Sequence[ToolSpec]: ...

    async def call(self, name: str, arguments: dict[str, Any]) -> Observation:
        """Run an offered tool. A tool's own failure is an observation; `Outage` fails the query."""
        ...
