"""What all formats share: their contract, what they need from a tokenizer, reasoning, and calls written as JSON.

Reasoning is never the answer, and a call that is drafted in it is not one.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from engine.core.literals import dump, read_literal
from engine.core.model import Call, Completion, Message, Request, assistant
from engine.core.tools import ToolSpec
from engine.formats.pack import Pack

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_OTHER_KEYS = {"name", "id", "type"}
_FENCE = re.compile(r"```\w*")
_OPENS_CALLS = re.compile(r"""\[\s*+(?:[{\]]|\Z)|\{\s*+(?:["']|\Z)""")
FINAL_CHANNEL = "<|channel|>final<|message|>"


class Format(ABC):
    """One object writes the prompt, reads the reply and writes the reply to train on, so they cannot drift.

    `parse` and `lead` get a reply without its reasoning. `stop` has the texts that end a reply. With the `protocol`
    "own" the model answers in plain text, and with "finish" it is offered that function.
    """

    stop: tuple[str, ...] = ()
    protocol = "own"

    def __init__(self, pack: Pack, options: "FormatOptions") -> None:
        self.pack, self.options = pack, options

    @abstractmethod
    def render(self, request: Request) -> str:
        """The prompt, up to the point where the reply begins."""

    @abstractmethod
    def supervise(self, reply: Message, previous: Message | None = None) -> str:
        """The text that follows the prompt, whose last message is `previous`, less the end token."""

    @abstractmethod
    def parse(self, text: str, tools: Sequence[ToolSpec] = ()) -> Completion:
        """Read a reply. The `tools` give types to arguments that are written without any."""

    def lead(self, text: str) -> str:
        """The start of a reply that can stay when its calls are written again."""
        return ""

    def grammar(self, request: Request, lead: str = "") -> str | None:
        """An llguidance Lark grammar of the valid calls that can follow `lead`, or None if the format has none."""
        return None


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


def call_object(call: Call, key: str = "arguments") -> dict[str, Any]:
    return {"name": call.name, key: call.values_or_empty()}


def read_call(value: Any) -> Call:
    """Raises ValueError for anything that is not plainly one call: arguments are never dropped."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict):
        raise ValueError("a call must be a JSON object")
    name = value.get("name")
    if not isinstance(name, str) or not name.strip():
        raise ValueError("the call has no function name")
    given = [value[key] for key in _ARGUMENT_KEYS if value.get(key) not in (None, "", {})]
    if len(given) > 1 or (not given and set(value) - _OTHER_KEYS - set(_ARGUMENT_KEYS)):
        raise ValueError('the arguments must be in one object under "arguments"')
    arguments = given[0] if given else {}
    if isinstance(arguments, str):
        arguments = read_literal(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments must be a JSON object")
    return Call(name.strip(), dump(arguments))


def unfenced(text: str) -> str:
    """A reply without the code fence that is around all of it."""
    fence = _FENCE.match(text := text.strip())
    return text[fence.end() :].removesuffix("```").strip() if fence else text


def parse_json_calls(text: str) -> Completion:
    """Read a reply that is one call, a list of calls, or `{thought, tool_calls}`. Anything else is prose."""
    body = unfenced(text)
    if not _OPENS_CALLS.match(body):
        if '"tool_calls"' in body:
            return malformed(text, "the reply must be the JSON alone")
        return Completion(Message("assistant", text.strip()))
    try:
        value, thought = read_literal(body), ""
        if isinstance(value, dict) and ("tool_calls" in value or "thought" in value):
            thought = str(value.get("thought") or "")
            value = value.get("tool_calls") or []
        calls = [read_call(item) for item in (value if isinstance(value, list) else [value])]
    except ValueError as error:
        return malformed(text, error)
    return Completion(assistant(thought or None, *calls))


@dataclass(frozen=True, slots=True)
class Markers:
    """The texts around reasoning. `on` and `off` are what a chat template needs beside the usual switches."""

    open: str
    close: str
    on: dict[str, Any] = field(default_factory=dict)
    off: dict[str, Any] = field(default_factory=dict)

    def switches(self, reasoning: bool | None) -> dict[str, Any]:
        if reasoning is None:
            return {}
        return {"enable_thinking": reasoning, "thinking": reasoning, **(self.on if reasoning else self.off)}


THINK = Markers("<think>", "</think>")
MARKERS = (
    THINK,
    Markers("[THINK]", "[/THINK]", on={"reasoning_effort": "high"}),
    Markers("<|channel>thought", "<channel|>"),
    Markers("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", off={"reasoning_effort": "low"}),
)
_EMPTY_BLOCK = "|".join(rf"{re.escape(m.open)}\s*+(?:{re.escape(m.close)})?|{re.escape(m.close)}" for m in MARKERS[:3])
_LEADING_BLOCK, _TRAILING_BLOCK = re.compile(rf"\A\s*+(?:{_EMPTY_BLOCK})\s*"), re.compile(rf"(?:{_EMPTY_BLOCK})\s*\Z")


def markers_of(template: str) -> Markers | None:
    """Those of the model with this chat template, if it reasons."""
    return next((markers for markers in MARKERS if markers.open in template or markers.close in template), None)


def left_open(prompt: str) -> str:
    """The marker with which a prompt has begun the reply's reasoning, or nothing."""
    return next((markers.open for markers in MARKERS if prompt.rstrip().endswith(markers.open)), "")


def before_block(prompt: str) -> str:
    """A prompt without the markers that some templates end it with."""
    return _TRAILING_BLOCK.sub("", prompt)


def after_block(reply: str) -> str:
    """A reply without the markers that some templates write where there was no reasoning."""
    return _LEADING_BLOCK.sub("", reply)


def split_reasoning(text: str) -> tuple[str | None, str | None]:
    """The reasoning that a reply begins with, and the rest. The rest is None if the reasoning never ends."""
    start = text.lstrip()
    for markers in MARKERS:
        if start.startswith(markers.open):
            reasoning, closed, rest = start.removeprefix(markers.open).partition(markers.close)
            return reasoning.strip() or None, rest if closed else None
    return None, text


def read_reply(format: Format, text: str, tools: Sequence[ToolSpec] | None = ()) -> Completion:
    """Read a whole reply. With `tools` None, none were offered, and all after the reasoning is prose."""
    reasoning, rest = split_reasoning(text)
    if rest is None:
        completion = Completion(Message("assistant", ""), problem="the reasoning is not closed")
    elif tools is None:
        completion = Completion(Message("assistant", rest.strip().removeprefix(FINAL_CHANNEL)))
    else:
        completion = format.parse(rest, tools)
    if reasoning is None:
        return completion
    return replace(completion, message=replace(completion.message, reasoning=reasoning))
