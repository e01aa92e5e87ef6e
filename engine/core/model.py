"""Conversations in no particular model's dialect, and the `Model` protocol that continues them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from engine.core.literals import Json, read_literal
from engine.core.streams import Listener
from engine.core.tools import ToolSpec

Role = Literal["system", "user", "assistant", "tool"]
#: A retry must be able to differ from the first attempt, also where a model's own choice is to be greedy.
RETRY_TEMPERATURE = 0.8
WEIGHTS = "weights"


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


@dataclass(frozen=True, slots=True)
class Weights:
    """One version of a model that is being trained: an adapter or a whole model, below a path or a URI.

    No two versions have the same `name`, even where a step is taken again after a restart.
    """

    name: str
    location: str = field(repr=False)

    @property
    def subfolder(self) -> str:
        return f"{WEIGHTS}/{self.name}"


@dataclass(frozen=True, slots=True)
class Request:
    """Ask for the next assistant turn.

    `examples` are whole exchanges, shown between the system text and the query. `choices` are the only
    replies wanted, in a request without tools. Requests of one `session` tend to share a prefix.

    Without a `temperature` the model decodes in its own way, but it has to sample for a `retry`. `calls` says
    whether the reply may do without a call, must hold one, or is to be calls and nothing else. `reasoning` switches
    that on or off, and None leaves it to the model. `reasoning_tokens` is its budget, on top of `max_tokens`;
    with None the two share `max_tokens`. `logprobs` asks for the completion's `tokens`. `turn_starts` has the
    place in `messages` of each turn of the user's, so that the oldest can be left out of a prompt that is too long.

    In training, the reply must come from the `weights` that are named. A request that is `on_policy` is sampled at its
    temperature and in no other way, and its log-probabilities are those of that draw, under any grammar.

    The rest is for a service's clients. A `prompt` is continued as it is, in place of `messages`. An answer is JSON
    that fits `json_schema`, and its text need not go on past a `stop`. Each token is scored, with so many
    `alternatives`. Without `shorten`, a prompt that is too long is an error. A `streamable` reply keeps to the pieces
    that could be sent while it was written, and a model that can stream gives those to the `listener`.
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
    logprobs: bool = field(default=False, repr=False)
    turn_starts: tuple[int, ...] = field(default=(), repr=False)
    weights: Weights | None = field(default=None, repr=False)
    on_policy: bool = field(default=False, repr=False)
    top_p: float | None = field(default=None, repr=False)
    prompt: str | None = field(default=None, repr=False)
    json_schema: Json | None = field(default=None, repr=False)
    stop: tuple[str, ...] = field(default=(), repr=False)
    alternatives: int | None = field(default=None, repr=False)
    shorten: bool = field(default=True, repr=False)
    streamable: bool = field(default=False, repr=False)
    listener: Listener | None = field(default=None, repr=False, compare=False)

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
class Tokens:
    """The ids that a model read and wrote. Each id of the reply has its log-probability, or None if it was forced.

    In a tree, `prompt` leaves out its first `shared` ids, which are those of the step before.

    The rest is for a request that is on policy. A `grammar` held after the reply's first `lead` ids, and `draft` is the
    free reply that this one repairs.
    """

    prompt: tuple[int, ...]
    reply: tuple[int, ...]
    logprobs: tuple[float | None, ...]
    shared: int = 0
    grammar: str | None = None
    lead: int = 0
    draft: "Tokens | None" = None


@dataclass(frozen=True, slots=True)
class Completion:
    """A reply: calls, no call, or malformed.

    A malformed reply has a `problem`, and keeps its raw text in the message. `cut` says that the token
    limit ended it, and `trimmed` that part of the prompt was left out to fit the context. `truncated` says that
    a server shortened the prompt unasked, and `repaired` that the calls were written again under the grammar.
    `runner` names what computed a local model's reply, and `dropped_turns` counts the earlier turns that were left out.
    """

    message: Message
    usage: Usage = field(default_factory=Usage)
    problem: str | None = None
    cut: bool = False
    trimmed: bool = False
    truncated: bool = False
    repaired: bool = False
    runner: str | None = None
    tokens: Tokens | None = None
    dropped_turns: int = 0


def user_places(messages: Sequence[Message]) -> tuple[int, ...]:
    return tuple(place for place, message in enumerate(messages) if message.role == "user")


class Model(Protocol):
    """A model may also have `async def aclose()`, which is called when its run ends."""

    async def complete(self, request: Request) -> Completion:
        """Raises `ContextOverflow` if the prompt is too long, and `Outage` if no reply can be had."""
        ...


async def close(resource: object) -> None:
    if aclose := getattr(resource, "aclose", None):
        await aclose()
