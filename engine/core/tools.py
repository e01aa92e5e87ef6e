"""Tools as a model sees them, where their calls go, and what they give back."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any, Protocol

from engine.core.errors import Outage

FINISH = "Finish"
GIVE_ANSWER = "give_answer"
GIVE_UP = "give_up_and_restart"
#: In a model's own protocol, this tool stands in for giving up through Finish.
GIVE_UP_TOOL = "give_up"
#: The source of a tool that has only a schema. Nothing runs it: the calls are the answer, for the caller to run.
CALLER = "caller"
_ENVELOPE = re.compile(r'\{"error": (?P<fine>"", "response": )?')
_STRING_START = re.compile(r'"(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
_REFUSALS = {"UNKNOWN_TOOL", "BAD_INPUT", "UNAUTHORIZED", "UNSUBSCRIBED", "TOO_MANY_REQUESTS", "RATE_LIMITED"}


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

    @property
    def refused(self) -> bool:
        """Whether the call was turned away, and so changed nothing."""
        return self.name in _REFUSALS

    @property
    def doubtful(self) -> bool:
        """Whether the reply leaves open what the call did."""
        return self in (Code.TIMEOUT, Code.NOT_WORKING, Code.BAD_REPLY)


class Effect(StrEnum):
    """What a call can change.

    A `WRITE` changes only state that the tool holds, so a fresh tool and a replay undo it. A tool has to
    declare that: a bare `@action`, like a tool that declares nothing, is `IRREVERSIBLE`.
    """

    READ = "read"
    WRITE = "write"
    IRREVERSIBLE = "irreversible"


class Unsent(Outage):
    """The call is known not to have reached its tool, so even an irreversible one may be made again.

    `headers` may say how long to wait. A `lasting` cause, such as a refused key, is not worth another try.
    """

    def __init__(self, message: str, headers: Mapping[str, str] | None = None, *, lasting: bool = False) -> None:
        super().__init__(message)
        self.headers = dict(headers or {})
        self.lasting = lasting


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A function as it is offered. `parameters` is a JSON Schema of type object. The model never sees `effect`."""

    name: str
    description: str
    parameters: dict[str, Any]
    effect: Effect = Effect.IRREVERSIBLE

    def schema(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    def defaults(self) -> dict[str, Any]:
        """Of the parameters that have one."""
        schemas = self.parameters.get("properties", {}).items()
        return {name: schema["default"] for name, schema in schemas if isinstance(schema, dict) and "default" in schema}

    def wrapped(self) -> dict[str, Any]:
        return {"type": "function", "function": self.schema()}


@dataclass(frozen=True, slots=True)
class Observation:
    """`effect` is what this call may have changed; the toolbox sets it, and a source leaves it alone."""

    text: str
    code: Code = Code.OK
    simulated: bool = False
    effect: Effect = Effect.READ

    @classmethod
    def failure(cls, error: str, code: Code) -> "Observation":
        return cls(json.dumps({"error": error, "response": ""}, ensure_ascii=False), code)


#: The result of a call that is left to the caller.
PASSED_ON = Observation('{"error": "", "response": "Passed on to the caller."}')


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit] + "..."


def unwrapped(text: str) -> str:
    """An observation's text as most models are trained to get it: the result itself, or the error.

    The text may have been `clipped`, and then so is what comes back.
    """
    found = _ENVELOPE.match(text)
    if not found:
        return text
    with suppress(ValueError, KeyError, RecursionError):
        fields = json.loads(text)
        error, response = fields["error"], fields["response"]
        shown = response if isinstance(response, str) else json.dumps(response, ensure_ascii=False)
        return f"Error: {error}\n{shown}".rstrip() if error else shown
    rest = text[found.end() :]
    if string := _STRING_START.match(rest.removesuffix("...")):
        rest = json.loads(string[0] + '"', strict=False) + "..."
    return rest if found["fine"] else f"Error: {rest}"


@dataclass(frozen=True, slots=True)
class Change:
    """A call that was more than a read. The changes on a node's path define its state."""

    name: str
    arguments: dict[str, Any]
    result: Observation


class Environment(Protocol):
    """The tools of one search."""

    @property
    def tools(self) -> Sequence[ToolSpec]: ...

    async def call(self, name: str, arguments: dict[str, Any], after: Sequence[Change] = ()) -> Observation:
        """Run an offered tool in the state that `after` leaves, whatever other calls were made meanwhile.

        A tool's own failure is an observation; `Outage` fails the query. Only reads may run together.
        """
        ...


def exactly(**properties: dict[str, Any]) -> dict[str, Any]:
    """The schema of an object with all these properties and no other."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Binding:
    """An offered tool and where its calls go: the `source` that runs it, and its `address` there.

    `renamed` pairs each parameter that was renamed to be unique with the name that the tool knows.
    """

    spec: ToolSpec
    source: str
    address: tuple[str, ...]
    renamed: tuple[tuple[str, str], ...] = ()


def derive_seed(*parts: object) -> int:
    """A 31-bit seed that depends on `parts` alone: the same in every process, and accepted by every server."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4]) >> 1
