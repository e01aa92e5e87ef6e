"""Prompt packs: every sentence that a model is shown, as data."""

import re
import string
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from engine.core.calls import answering, without_finish
from engine.core.errors import InputError, validated
from engine.core.files import read_yaml
from engine.core.literals import dump
from engine.core.model import Call, Message, assistant
from engine.core.tools import FINISH, GIVE_ANSWER, GIVE_UP, GIVE_UP_TOOL, Effect, ToolSpec, unwrapped

VERSION = 1
DEFAULT = "default"

# For each text: the slots it must have, then those it may have.
_SLOTS: dict[str, tuple[set[str], set[str]]] = {
    "system": (set(), {"tools"}),
    "user": ({"query"}, set()),
    "function": (set(), {"tool"}),
    "function_detail": (set(), {"description"}),
    "retry": (set(), {"calls", "observation"}),
    "retry_observation": (set(), {"observation"}),
    "malformed": (set(), {"problem"}),
    "trimmed": (set(), {"count"}),
    "rank": ({"a", "b"}, {"task", "shared"}),
    "hermes_date": (set(), {"today"}),
    "hermes_system": ({"system", "functions"}, set()),
    "native_tools": ({"functions"}, {"call"}),
}
# A stored pack may lack these keys. They then have these values.
_OPTIONAL = ("protocol", "give_up", "carry_on", "native_tools")


@cache
def _defaults() -> dict[str, Any]:
    return read_yaml(Path(__file__).with_name("default_pack.yaml"))


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class ExampleStep(_Data):
    thought: str | None = None
    name: str
    arguments: dict[str, JsonValue] = {}
    observation: str | None = None


class Example(_Data):
    query: str
    steps: list[ExampleStep] = Field(min_length=1)


class Pack(_Data):
    """Texts with slots are `string.Template`s: `${name}` is a slot, and `$$` a dollar sign.

    `protocol` says how an attempt ends. With `finish` the model calls that function. With `own` it answers in plain
    text, and sees results without their envelope. `auto` is left to the model, and a plan settles it.
    """

    version: Literal[1]
    protocol: Literal["auto", "finish", "own"] = Field("finish", repr=False)
    system: str
    user: str
    function: str
    function_detail: str
    finish: str
    final_answer: str
    retry: str
    retry_observation: str
    malformed: str
    trimmed: str
    rank_system: str
    rank: str
    toolllama_note: str
    toolllama_note_line: int | None = Field(ge=1)
    toolllama_functions: str
    toolllama_indented: bool
    hermes_date: str
    hermes_system: str
    xlam_format: str
    examples: list[Example]
    give_up: str = Field(default_factory=lambda: _defaults()["give_up"], repr=False)
    carry_on: str = Field(default_factory=lambda: _defaults()["carry_on"], repr=False)
    native_tools: str = Field(default_factory=lambda: _defaults()["native_tools"], repr=False)

    @model_validator(mode="after")
    def _check_slots(self) -> Self:
        for name, (needed, optional) in _SLOTS.items():
            template = string.Template(getattr(self, name))
            if not template.is_valid():
                raise ValueError(f"{name}: write a dollar sign as $$")
            used = set(template.get_identifiers())
            if unknown := used - needed - optional:
                raise ValueError(f"{name}: there is no slot ${{{min(unknown)}}}")
            if missing := needed - used:
                raise ValueError(f"{name}: the slot ${{{min(missing)}}} is missing")
        return self

    @property
    def own(self) -> bool:
        return self.protocol == "own"

    def settled(self, *, own: bool) -> Self:
        """This pack for one protocol. The default system text teaches Finish, so the model's own has none."""
        system = "" if own and self.system == _defaults()["system"] else self.system
        return self.model_copy(update={"protocol": "own" if own else "finish", "system": system})

    def identity(self) -> str:
        """Equal for packs that show a model the same, whether or not their files spell out the optional keys."""
        fields = type(self).model_fields
        implied = {key for key in _OPTIONAL if getattr(self, key) == fields[key].get_default(call_default_factory=True)}
        return self.model_dump_json(exclude=implied)

    def offer(self, tools: Sequence[ToolSpec], *, dead_ends: bool = False) -> tuple[ToolSpec, ...]:
        """The tools, and the one that ends an attempt. Giving up is offered only to a method that uses `dead_ends`."""
        if not self.own:
            return (*tools, self.finish_tool())
        if not dead_ends or any(tool.name == GIVE_UP_TOOL for tool in tools):
            return tuple(tools)
        return (*tools, ToolSpec(GIVE_UP_TOOL, self.give_up, {"type": "object", "properties": {}}, Effect.READ))

    def result(self, observation: str) -> str:
        """An observation as the model sees it."""
        return unwrapped(observation) if self.own else observation

    def written(self, reply: Message) -> Message:
        """A reply of a tree as the model writes it."""
        return without_finish(reply) if self.own else reply

    def finish_tool(self) -> ToolSpec:
        properties = {
            "return_type": {"type": "string", "enum": [GIVE_ANSWER, GIVE_UP]},
            "final_answer": {"type": "string", "description": self.final_answer},
        }
        schema = {"type": "object", "properties": properties, "required": ["return_type"]}
        return ToolSpec(FINISH, self.finish, schema)

    def opening(
        self, query: str, overview: str, system: str = "", history: Sequence[Message] = ()
    ) -> tuple[Message, ...]:
        """The messages before the first reply."""
        return (*self.system_turn(overview, system), *self.worded([*history, Message("user", query)]))

    def system_turn(self, overview: str, system: str) -> tuple[Message, ...]:
        """The system message, if there is one. A task's own `system` text follows the pack's, unless that has it."""
        text = fill(self.system, tools=overview)
        if not f"\n{text}".endswith(f"\n{system}"):
            text = "\n".join(filter(None, (text, system)))
        return () if self.own and not text.strip() else (Message("system", text),)

    def worded(self, messages: Sequence[Message]) -> tuple[Message, ...]:
        """A conversation in this pack's words and protocol."""

        def worded(place: int, message: Message) -> Message:
            if message.role == "user":
                return replace(message, content=fill(self.user, query=message.content))
            if message.role == "assistant" and not (message.calls or self.own):
                return assistant(None, replace(answering(message.content or ""), id=f"done{place:05}"))
            return message

        return tuple(worded(*each) for each in enumerate(messages))

    def exchanges(self) -> tuple[tuple[Message, ...], ...]:
        """The examples as conversations."""
        shown = []
        for number, example in enumerate(self.examples):
            messages = [Message("user", fill(self.user, query=example.query))]
            for index, step in enumerate(example.steps):
                call = Call(step.name, dump(step.arguments), f"ex{number:03}{index:04}")
                messages.append(self.written(assistant(step.thought, call)))
                if step.observation is not None:
                    messages.append(Message("tool", self.result(step.observation), answers=call))
            shown.append(tuple(messages))
        return tuple(shown)


def fill(template: str, **slots: object) -> str:
    """Fill the slots in one pass, so that a value is never read as a template."""
    return string.Template(template).substitute(slots)


def names_finish(text: str) -> bool:
    """Whether some wording was made for a model that calls Finish."""
    return bool(re.search(rf"\b{FINISH}\b|{GIVE_ANSWER}", text))


def load_pack(path: str | Path | None = None) -> Pack:
    """The default pack, with the keys of the file at `path` laid over it."""
    given = read_yaml(path) if path and path != DEFAULT else {}
    fields = _defaults() | given
    wording = repr(given).replace("\\n", " ")
    if fields["protocol"] == "auto" and (names_finish(wording) or given.keys() & {"finish", "final_answer"}):
        fields["protocol"] = "finish"
    if fields["version"] not in (VERSION, str(VERSION)):
        raise InputError(f"{path}: pack version {fields['version']} is unknown; this release reads {VERSION}")
    return validated(Pack, fields | {"version": VERSION}, path)
