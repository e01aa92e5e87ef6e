"""The `Model` protocol: a request goes in, a completion comes out, and no conversation state is kept."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from engine.core.messages import Message
from engine.core.tools import ToolSpec

#: A retry must be able to differ from the first attempt, also where a model's own choice is to be greedy.
RETRY_TEMPERATURE = 0.8


@dataclass(frozen=True, slots=True)
class Request:
    """Ask for the next assistant turn.

    `examples` are whole exchanges, shown between the system text and the query. `choices` are the only
    replies wanted, in a request without tools. Requests of one `session` tend to share a prefix.

    Without a `temperature` the model decodes in its own way, but it has to sample for a `retry`. `calls` says
    whether the reply may do without a call, must hold one, or is to be calls and nothing else. `reasoning` switches
    that on or off, and None leaves it to the model. `reasoning_tokens` is its budget, on top of `max_tokens`;
    with None the two share `max_tokens`.
    """

    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    examples: tuple[tuple[Message, ...], ...] = ()
    choices: tuple[str, ...] = ()
    temperature: float | None = None
    max_tokens: int = 512
    seed: int = 0
    session: str = ""
    # `generate` stores its replies under a request's repr, which these are therefore no part of.
    retry: bool = field(default=False, repr=False)
    calls: Literal["optional", "required", "only"] = field(default="optional", repr=False)
    reasoning: bool | None = field(default=None, repr=False)
    reasoning_tokens: int | None = field(default=None, repr=False)

    def turns(self) -> list[Message]:
        """The messages, with the examples placed after the system text."""
        lead = int(self.messages[0].role == "system")
        shown = [message for example in self.examples for message in example]
        return [*self.messages[:lead], *shown, *self.messages[lead:]]


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. `cached` is the part of `prompt` that was not computed again."""

    prompt: int = 0
    completion: int = 0
    cached: int = 0


@dataclass(frozen=True, slots=True)
class Completion:
    """A reply: calls, no call, or malformed.

    A malformed reply has a `problem`, and keeps its raw text in the message. `cut` says that the token
    limit ended it, and `trimmed` that part of the prompt was left out to fit the context. `truncated` says that
    a server shortened the prompt unasked, and `repaired` that the calls were written again under the grammar.
    `runner` names what computed a local model's reply.
    """

    message: Message
    usage: Usage = field(default_factory=Usage)
    problem: str | None = None
    cut: bool = False
    trimmed: bool = False
    truncated: bool = False
    repaired: bool = False
    runner: str | None = None


class Model(Protocol):
    """A model may also have `async def aclose()`, which is called when its run ends."""

    async def complete(self, request: Request) -> Completion:
        """Raises `ContextOverflow` if the prompt is too long, and `Outage` if no reply can be had."""
        ...


async def close(resource: object) -> None:
    if aclose := getattr(resource, "aclose", None):
        await aclose()
