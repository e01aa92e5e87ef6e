"""A conversation, in no particular model's dialect."""

from dataclasses import dataclass
from typing import Any, Literal

from engine.core.literals import read_literal

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call. `arguments` is the text that the model wrote, so it may be broken."""

    name: str
    arguments: str = "{}"
    id: str = ""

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
    """One turn. An assistant turn may hold `calls`; a tool turn names the call that it `answers`."""

    role: Role
    content: str | None = None
    calls: tuple[Call, ...] = ()
    answers: Call | None = None


def assistant(content: str | None, *calls: Call) -> Message:
    return Message("assistant", content, calls)
