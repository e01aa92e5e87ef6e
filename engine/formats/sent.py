"""What has been sent of a reply, and the whole reply that keeps to it.

Only what is valid as far as it goes is sent: the name of an offered function, and arguments that fit their schemas.
A call that is begun can therefore always be finished as a valid one.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from itertools import zip_longest
from typing import Any, Literal

from engine.core.calls import flaw
from engine.core.literals import Json, dump
from engine.core.model import Call, Completion
from engine.core.streams import Delta, Kind, merged
from engine.core.tools import FINISH, ToolSpec
from engine.formats.grammar import is_plain
from engine.formats.incoming import Say

_NOTES = {"description", "title", "default", "examples"}


@dataclass(frozen=True, slots=True)
class Interrupted(Completion):
    """A reply whose calls a stream carries after the first `lead` characters of its text, and before the others."""

    lead: int = 0


@dataclass(slots=True)
class _Begun:
    """`values` are the arguments that are whole. The text of the argument `key` is still being written."""

    tool: ToolSpec
    pieces: list[str] = field(default_factory=list)
    values: Json = field(default_factory=dict)
    key: str | None = None
    text: list[str] = field(default_factory=list)
    closed: bool = False

    def finished(self, twin: Call | None) -> Call:
        """With what `twin` adds to it. Without one, it ends where the model left it."""
        with suppress(ValueError):
            if twin and not self.closed:
                values, others = dict(self.values), twin.values()
                if self.key is not None:
                    sent, whole = "".join(self.text), others.get(self.key)
                    values[self.key] = whole if isinstance(whole, str) and whole.startswith(sent) else sent
                return Call(self.tool.name, dump(values | {k: v for k, v in others.items() if k not in values}))
        return Call(self.tool.name, "".join(self.pieces))


class Sent:
    """A method raises ValueError for what may not be sent."""

    def __init__(self, tools: Sequence[ToolSpec]) -> None:
        self._tools = {tool.name: tool for tool in tools if tool.name != FINISH and is_plain(tool.parameters)}
        self._news: list[Delta] = []
        self._text: list[str] = []
        self._calls: list[_Begun] = []

    def news(self) -> list[Delta]:
        """What has been added since this was last asked."""
        news, self._news = merged(self._news), []
        return news

    def _add(self, kind: Kind, text: str) -> None:
        self._news.append(Delta(kind, text))
        if kind == "text":
            self._text.append(text)
        elif kind == "arguments":
            self._calls[-1].pieces.append(text)

    def verbatim(self, text: str) -> None:
        self._add("text", text)

    def stripped(self, kind: Literal["reasoning", "text"]) -> Say:
        """Takes characters, and holds space back until more follows it."""
        held: list[str] = []

        def say(character: str) -> None:
            held.append(character)
            if not character.isspace():
                self._add(kind, "".join(held))
                held.clear()

        return say

    def begin_call(self, name: str) -> None:
        if name not in self._tools:
            raise ValueError("this call is sent only when it is whole")
        self._calls.append(_Begun(self._tools[name]))
        self._add("call", name)
        self._add("arguments", "{")

    @property
    def schema(self) -> Json:
        return self._calls[-1].tool.parameters

    def takes_any_text(self, key: str) -> bool:
        schema = self.schema.get("properties", {}).get(key)
        return isinstance(schema, dict) and schema.keys() - _NOTES == {"type"} and schema["type"] == "string"

    def argument(self, key: str, value: Any) -> None:
        call, required = self._calls[-1], [key] if key in self.schema.get("required", ()) else []
        _check(replace(call.tool, parameters=self.schema | {"required": required}), {key: value})
        self._begin_argument(key, dump(value))
        call.values[key] = value

    def begin_text(self, key: str) -> Say:
        """Begin an argument that takes any text. Returns what takes its characters."""
        self._begin_argument(key, '"')
        call = self._calls[-1]
        call.key, call.text = key, []

        def say(character: str) -> None:
            call.text.append(character)
            self._add("arguments", dump(character)[1:-1])

        return say

    def end_text(self) -> None:
        call = self._calls[-1]
        call.values[str(call.key)], call.key = "".join(call.text), None
        self._add("arguments", '"')

    def _begin_argument(self, key: str, start: str) -> None:
        if key in (values := self._calls[-1].values):
            raise ValueError("an argument is given twice")
        self._add("arguments", f"{', ' if values else ''}{dump(key)}: {start}")

    def end_call(self) -> None:
        call = self._calls[-1]
        _check(call.tool, call.values)
        call.closed = True
        self._add("arguments", "}")

    def unfinished(self, completion: Completion) -> ToolSpec | None:
        """The function of a call that is begun, if the completion has no call of it to finish that from."""
        begun = [call.tool for call in self._calls if not call.closed]
        return next((tool for tool in begun if all(c.name != tool.name for c in completion.message.calls)), None)

    def kept(self, completion: Completion) -> Completion:
        """The completion, changed as little as it takes for all that was sent to be its start."""
        message, text = completion.message, "".join(self._text)
        if self._calls and completion.problem and not message.calls:
            message = replace(message, content=text or None)
        elif text:
            message = replace(message, content=text + (message.content or "").partition(text)[2])
        names, twins = [call.tool.name for call in self._calls], list[Call | None](message.calls)
        if names != [call.name for call in message.calls[: len(names)]]:
            twins = [next((call for call in message.calls if call.name == name), None) for name in names]
        calls = (begun.finished(twin) if begun else twin for begun, twin in zip_longest(self._calls, twins))
        kept = replace(completion, message=replace(message, calls=tuple(filter(None, calls))))
        if self._calls and len(text) < len(message.content or ""):
            return Interrupted(**{each.name: getattr(kept, each.name) for each in fields(kept)}, lead=len(text))
        return kept


def _check(tool: ToolSpec, values: Json) -> None:
    if problem := flaw([Call(tool.name, dump(values))], [tool]):
        raise ValueError(problem)
