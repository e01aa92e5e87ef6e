"""What a model writes for itself before it replies. It is never the answer, and a call drafted in it is not one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from engine.core.messages import Message
from engine.core.model import Completion
from engine.core.tools import ToolSpec
from engine.formats.base import Format

_FINAL_CHANNEL = "<|channel|>final<|message|>"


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
        completion = Completion(Message("assistant", rest.strip().removeprefix(_FINAL_CHANNEL)))
    else:
        completion = format.parse(rest, tools)
    if reasoning is None:
        return completion
    return replace(completion, message=replace(completion.message, reasoning=reasoning))
