"""Prompt packs: every sentence that a model is shown, as data."""

import string
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from engine.core.errors import InputError, validated
from engine.core.files import read_yaml
from engine.core.literals import dump
from engine.core.messages import Call, Message, assistant
from engine.core.tools import FINISH, GIVE_ANSWER, GIVE_UP, ToolSpec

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
}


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
    """Texts with slots are `string.Template`s: `${name}` is a slot, and `$$` a dollar sign."""

    version: Literal[1]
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

    def finish_tool(self) -> ToolSpec:
        properties = {
            "return_type": {"type": "string", "enum": [GIVE_ANSWER, GIVE_UP]},
            "final_answer": {"type": "string", "description": self.final_answer},
        }
        schema = {"type": "object", "properties": properties, "required": ["return_type"]}
        return ToolSpec(FINISH, self.finish, schema)

    def opening(self, query: str, overview: str) -> tuple[Message, ...]:
        return (
            Message("system", fill(self.system, tools=overview)),
            Message("user", fill(self.user, query=query)),
        )

    def exchanges(self) -> tuple[tuple[Message, ...], ...]:
        """The examples as conversations."""
        shown = []
        for number, example in enumerate(self.examples):
            messages = [Message("user", fill(self.user, query=example.query))]
            for index, step in enumerate(example.steps):
                call = Call(step.name, dump(step.arguments), f"ex{number:03}{index:04}")
                messages.append(assistant(step.thought, call))
                if step.observation is not None:
                    messages.append(Message("tool", step.observation, answers=call))
            shown.append(tuple(messages))
        return tuple(shown)


def fill(template: str, **slots: object) -> str:
    """Fill the slots in one pass, so that a value is never read as a template."""
    return string.Template(template).substitute(slots)


def load_pack(path: str | Path | None = None) -> Pack:
    """The default pack, with the keys of the file at `path` laid over it."""
    fields = read_yaml(Path(__file__).with_name("default_pack.yaml"))
    if path and path != DEFAULT:
        fields |= read_yaml(path)
    if fields["version"] not in (VERSION, str(VERSION)):
        raise InputError(f"{path}: pack version {fields['version']} is unknown; this release reads {VERSION}")
    return validated(Pack, fields | {"version": VERSION}, path)
