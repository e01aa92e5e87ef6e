"""Read the turns of a data set's conversation as messages.

The layouts mostly differ in their names for things, so one reader takes all.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from engine.core.errors import one_line
from engine.core.literals import Json, dump, read_literal
from engine.core.model import Call, Message
from engine.core.tools import ToolSpec
from engine.data.declared import listed, unpadded
from engine.data.notations import GLAIVE_END, read_text_calls, unquoted_arguments, with_breaks
from engine.formats.base import read_call, split_reasoning

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "calls"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "function_response", "ipython"), "tool"),
}
_TEXT_PARTS, _REASONING_PARTS = ("text", "input_text", "output_text", "refusal"), ("thinking", "reasoning")
#: Every chat template takes an id of this shape.
_ID = re.compile(r"[A-Za-z0-9]{9}")
_RESULT = "<tool_response>"
_OBJECTS = re.compile(r"[\s\[]*+\{")
_MAX_CALLS = 1024


class Unreadable(Exception):
    """A record is left out. `reason` is one of a few texts, and `detail` may add to it."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


@contextmanager
def failing(reason: str, place: str = "") -> Iterator[None]:
    """Walking JSON of another shape raises any of these."""
    try:
        yield
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError) as error:
        raise Unreadable(reason, place + (str(error) if type(error) is ValueError else one_line(error))) from None


def first(record: Json, *keys: str) -> Any:
    """The first value that is not missing. A data frame writes a missing one as NaN."""
    values = (record.get(key) for key in keys)
    return next((value for value in values if value not in (None, "", []) and value == value), None)


def objects(value: Any) -> list[Any]:
    """Each item of a list may be JSON text too."""
    return [read_literal(each) if isinstance(each, str) and each.startswith("{") else each for each in listed(value)]


def role_of(turn: Any) -> str:
    name = first(turn, "role", "from") if isinstance(turn, dict) else None
    name = name.strip().lower() if isinstance(name, str) else ""
    if not (role := _ROLES.get(re.sub("[- ]", "_", name))):
        raise Unreadable("a turn has no known role", name[:80])
    return role


def _is_learned(turn: Json) -> bool:
    """Each trainer has its own mark for a reply that is only context."""
    weight = first(turn, "weight", "loss_weight", "loss", "train", "training")
    return str(weight).lower() not in ("0", "0.0", "false") and turn.get("masked") is not True


def texts_of(content: Any, *, data: bool = False) -> tuple[str, str]:
    """The text of a turn, and its reasoning. The content of a turn of `data` may be any JSON value."""
    if content is None or isinstance(content, str):
        return content or "", ""
    parts = content if isinstance(content, list) else [content]
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    if parts and all(kind in _TEXT_PARTS + _REASONING_PARTS for kind in kinds):
        texts = [(kind, first(part, "text", "value", str(kind))) for kind, part in zip(kinds, parts, strict=True)]
        if not data or any(text for _, text in texts):
            said = "".join(text or "" for kind, text in texts if kind in _TEXT_PARTS)
            return said, "".join(text or "" for kind, text in texts if kind in _REASONING_PARTS)
    if data or isinstance(content, int | float):
        return dump(content), ""
    other = next((kind for kind in kinds if kind not in _TEXT_PARTS + _REASONING_PARTS), None)
    raise Unreadable("it holds more than text", f"a part of the type {str(other)[:80]}" if other else "")


class Turns:
    """Reads `turns` from `start` into `messages`. The replies among the first `given` turns are not `learned`.

    With `brackets`, calls and results are written as ToolACE writes them. A `rejected` conversation may show a
    malformed call, as may any reply that is not learned.
    """

    def __init__(
        self,
        tools: Mapping[str, ToolSpec],
        turns: Sequence[Any],
        start: int,
        given: int,
        *,
        brackets: bool,
        rejected: bool = False,
    ) -> None:
        self.messages: list[Message] = []
        self.learned: list[int] = []
        self._tools, self._ids, self._brackets, self._rejected = tools, dict[str, int](), brackets, rejected
        #: The calls of the last reply that have no result yet, each with the id that the record gave it.
        self._waiting: list[tuple[str, Call]] = []
        for index, turn in enumerate(turns[start:], start):
            role, content = role_of(turn), first(turn, "content", "value", "refusal")
            with failing("a turn cannot be read", f"turn {index + 1}: "):
                if role in ("assistant", "calls"):
                    self._reply(turn, content, role == "calls", index >= given and _is_learned(turn))
                    continue
                content = turn.get("content") if content is None and role == "tool" else content
                text = texts_of(content, data=role == "tool")[0]
                if role == "tool" or (role == "user" and self._waiting and text.lstrip().startswith(_RESULT)):
                    self._results(turn, text, last="tool" not in map(role_of, turns[index + 1 : index + 2]))
                elif role == "user" and not text.strip():
                    raise Unreadable("a user's turn is empty", f"turn {index + 1}")
                else:
                    self.messages.append(Message("user" if role == "user" else "system", text))

    def _reply(self, turn: Json, content: Any, only_calls: bool, learned: bool) -> None:
        text, reasoning = texts_of(content, data=only_calls)
        if (split := split_reasoning(text))[1] not in (None, text):
            reasoning, text = split[0] or "", (split[1] or "").lstrip()
        if text.rstrip().endswith(GLAIVE_END):
            text = text.rstrip().removesuffix(GLAIVE_END).rstrip()
        calls = [self._call(entry) for entry in objects(first(turn, "tool_calls", "function_call", "function_calls"))]
        if not calls and not (only_calls and _OBJECTS.match(text)):
            try:
                if written := read_text_calls(text, self._tools, brackets=self._brackets):
                    text, calls = written.content or "", list(written.calls)
            except ValueError:
                if learned and not self._rejected:
                    raise
        if not calls and only_calls:
            text, calls = "", [self._call(entry) for entry in listed(unquoted_arguments(text))]
        reasoning = texts_of(first(turn, "reasoning_content", "reasoning", "thinking"))[0] or reasoning
        reply = Message("assistant", text or (None if calls else ""), reasoning=reasoning or None)
        last_learned = self.learned[-1:] == [len(self.messages) - 1]
        goes_on = only_calls or (calls and learned == last_learned)
        if goes_on and self.messages and (last := self.messages[-1]).role == "assistant":
            # A reply's text and each of its calls may have a turn of their own. That text is no answer.
            learned = learned and last_learned
            self.learned = [place for place in self.learned if place != len(self.messages) - 1]
            said = "\n".join(filter(None, (last.content, text))) or None
            reply = replace(self.messages.pop(), content=said, reasoning=last.reasoning or reply.reasoning)
        else:
            self._waiting = []
        self._waiting += [(call.id, replace(call, id=self._new_id(call.id))) for call in calls]
        if len(self._waiting) > _MAX_CALLS:
            raise Unreadable(f"a reply has over {_MAX_CALLS:,} calls")
        self.learned += [len(self.messages)] * learned
        self.messages.append(replace(reply, calls=tuple(call for _, call in self._waiting)))

    def _call(self, entry: Any) -> Call:
        """Arguments that cannot be read stay as text: that reply is left out, and the others are still of use."""
        function = entry["function"] if isinstance(entry.get("function"), dict) else entry
        arguments, call_id = function.get("arguments"), _id(first(entry, "id", "call_id"))
        if isinstance(arguments, str) and arguments.lstrip().startswith('"'):
            with suppress(ValueError):
                arguments = json.loads(arguments)
        if isinstance(arguments, str) and arguments.strip() not in ("", "null"):
            call = replace(read_call({"name": function.get("name")}), arguments=arguments)
        elif isinstance(arguments, dict):
            tool = self._tools.get(name := function.get("name") or "")
            call = read_call({"name": name, "arguments": unpadded(arguments, tool and tool.parameters)})
        else:
            call = read_call(function | {"arguments": None} if isinstance(arguments, str) else function)
        return replace(call, id=call_id)

    def _new_id(self, given: str) -> str:
        number = len(self._ids)
        while given in self._ids or not _ID.fullmatch(given):
            given = f"call{(number := number + 1):05}"
        self._ids[given] = len(self._ids)
        return given

    def _results(self, turn: Json, text: str, *, last: bool) -> None:
        """One turn may hold several: Hermes has tags around each, and ShareGPT and ToolACE a JSON list."""
        given, name, bodies = _id(first(turn, "tool_call_id", "call_id")), turn.get("name"), [text]
        if tagged := not given and text.lstrip().startswith(_RESULT):
            bodies = [
                part.strip().removesuffix("</tool_response>").strip() for part in with_breaks(text).split(_RESULT)[1:]
            ]
        elif last and (self._brackets or len(self._waiting) > 1) and not (given or name):
            with suppress(ValueError):
                if isinstance(values := read_literal(text), list) and len(values) == len(self._waiting):
                    bodies = [_as_text(value) for value in values]
        for body in bodies:
            called, key = name, "content" if tagged else "results"
            with suppress(ValueError):
                value = read_literal(body) if tagged or self._brackets else None
                if isinstance(value, dict) and value.keys() - {"tool_call_id"} == {"name", key}:
                    called, body = value["name"], _as_text(value[key])
            self._add_result(body, self._answered(given, called))

    def _add_result(self, body: str, call: Call) -> None:
        """Results go in the order of their calls, since most chat templates show nothing else that links the two."""
        place = len(self.messages)
        while (earlier := self.messages[place - 1].answers) and self._ids[earlier.id] > self._ids[call.id]:
            place -= 1
        self.messages.insert(place, Message("tool", body, answers=call))

    def _answered(self, given: str, name: Any) -> Call:
        """The call with this id. Where ids are missing or repeated, the first that waits, and by name if one fits."""
        fitting = [each for each in self._waiting if not (given and each[0]) or each[0] == given]
        if not fitting:
            raise Unreadable("a result answers no call", given[:80])
        self._waiting.remove(found := next((each for each in fitting if each[1].name == name), fitting[0]))
        return found[1]


def _id(value: Any) -> str:
    return "" if value is None else str(int(value) if isinstance(value, float) else value)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else dump(value)
