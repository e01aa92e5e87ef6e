"""A conversation, in no particular model's dialect."""

from dataclasses import dataclass, field
from typing import Any, Literal

from engine.core.literals import read_literal

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call. `arguments` is the text that the model wrote, so it may be broken.

    `extra` is a JSON object of an endpoint's own fields, which go back to it unchanged.
    """

    name: str
    arguments: str = "{}"
    id: str = ""
    extra: str = field(default="", repr=False)

    def values(self) -> dict[str, Any]:
        """The arguments as an object; blank text means none. Raises ValueError."""
        value = read_literal(self.arguments.strip() or "{}")
        if not isinstance(value, dict):
            raise ValueError("expected a JSON object")
        return value

    def values_or_empty(self) -> dict[str, Any]:
        """The arguments for a history that has to stay valid JSON, whatever the model wrote."""
        try:
            return self.values()
        except ValueError:
            return {}


@dataclass(frozen=True, slots=True)
class Message:
    """One turn. An assistant turn may hold `calls`; a tool turn names the call that it `answers`.

    `reasoning` is what the model wrote for itself before it replied. `extra` is as in `Call`.
    """

    role: Role
    content: str | None = None
    calls: tuple[Call, ...] = ()
    answers: Call | None = None
    reasoning: str | None = field(default=None, repr=False)
    extra: str = field(default="", repr=False)


def assistant(content: str | None, *calls: Call) -> Message:
    return Message("assistant", content, calls)
