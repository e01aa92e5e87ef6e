"""The `Format` protocol, and what a format needs from a tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from engine.core.messages import Message
from engine.core.model import Completion, Request


class Format(Protocol):
    """One object writes the prompt, reads the reply and writes the reply to train on, so they cannot drift."""

    #: Texts that end a reply.
    stop: tuple[str, ...]

    def render(self, request: Request) -> str:
        """The prompt, up to the point where the reply begins."""
        ...

    def supervise(self, reply: Message, previous: Message | None = None) -> str:
        """The text that follows the prompt, whose last message is `previous`, less the end token."""
        ...

    def parse(self, text: str) -> Completion: ...

    def grammar(self, request: Request) -> str:
        """An llguidance Lark grammar of the replies that call the request's tools correctly."""
        ...


class ChatTemplate(Protocol):
    """A tokenizer's chat template and its added tokens."""

    @property
    def added_tokens(self) -> Mapping[str, int]: ...

    @property
    def special_tokens(self) -> Sequence[str]: ...

    def apply(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None, *, cue: bool = True
    ) -> str:
        """Render a conversation. `cue` appends the opening of an assistant turn. Raises ValueError."""
        ...


@dataclass(frozen=True, slots=True, kw_only=True)
class FormatOptions:
    template: ChatTemplate | None = None
    max_calls: int = 8
    today: str | None = None
    compat: bool = False


def malformed(text: str, problem: object) -> Completion:
    return Completion(Message("assistant", text), problem=str(problem))
