"""The `Format` protocol, and what a format needs from a tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from engine.core.messages import Message
from engine.core.model import Completion, Request
from engine.core.tools import ToolSpec


class Format(Protocol):
    """One object writes the prompt, reads the reply and writes the reply to train on, so they cannot drift.

    `parse` and `lead` get a reply without its reasoning; `read_reply` takes that off first.
    """

    #: Texts that end a reply.
    stop: tuple[str, ...]

    def render(self, request: Request) -> str:
        """The prompt, up to the point where the reply begins."""
        ...

    def supervise(self, reply: Message, previous: Message | None = None) -> str:
        """The text that follows the prompt, whose last message is `previous`, less the end token."""
        ...

    def parse(self, text: str, tools: Sequence[ToolSpec] = ()) -> Completion:
        """The `tools` give types to arguments that are written without any."""
        ...

    def lead(self, text: str) -> str:
        """The start of a reply that can stay when its calls are written again."""
        ...

    def grammar(self, request: Request, lead: str = "") -> str | None:
        """An llguidance Lark grammar of the valid calls that can follow `lead`, or None if the format has none."""
        ...


class ChatTemplate(Protocol):
    """A tokenizer's chat template and its added tokens."""

    @property
    def source(self) -> str: ...

    @property
    def added_tokens(self) -> Mapping[str, int]: ...

    def apply(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        *,
        cue: bool = True,
        **switches: Any,
    ) -> str:
        """Render a conversation. `cue` appends the opening of an assistant turn. Raises ValueError."""
        ...

    def read(self, text: str, tools: list[dict[str, Any]]) -> dict[str, Any]:
        """A reply as a message, by the response template that the model ships. Raises ValueError."""
        ...


@dataclass(frozen=True, slots=True, kw_only=True)
class FormatOptions:
    template: ChatTemplate | None = None
    max_calls: int = 8
    today: str | None = None
    compat: bool = False


def malformed(text: str, problem: object) -> Completion:
    return Completion(Message("assistant", text), problem=str(problem))
