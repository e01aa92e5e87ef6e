"""Read one record of a data set as a conversation, whichever of the common layouts it has.

OpenAI's, TRL's, ShareGPT's and Hermes's differ in their names for the same things, so one reader takes them all.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from engine.core.chat import MAX_MESSAGES
from engine.core.errors import one_line
from engine.core.literals import Json, dump, read_literal
from engine.core.model import Call, Message
from engine.core.tools import ToolSpec
from engine.data.declared import is_padded, listed, read_tool, split_system, without_nulls
from engine.formats.base import read_call, split_reasoning
from engine.formats.dialects import HERMES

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
# Hermes's own data has a backslash and an n where it means a line break.
_SPELT_BREAK = re.compile(r"(?<=<tool_call>)\\n|\\n(?=</tool_call>)")
_RESULT = "<tool_response>"
_MAX_CALLS = 1024


class Unreadable(Exception):
    """A record is left out. `reason` is one of a few texts, and `detail` may add to it."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


@dataclass(frozen=True, slots=True, kw_only=True)
class Chat:
    """`messages` follow the `system` text, and `learned` has the places among them of the replies to train on.

    A preference has one such reply, and a `rejected` one in its place. `later` counts the replies after those two.
    """

    system: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...]
    learned: tuple[int, ...]
    rejected: Message | None = None
    later: int = 0


@contextmanager
def _failing(reason: str, place: str = "") -> Iterator[None]:
    """Walking JSON of another shape raises any of these."""
    try:
        yield
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError) as error:
        raise Unreadable(reason, place + (str(error) if type(error) is ValueError else one_line(error))) from None


def _first(record: Json, *keys: str) -> Any:
    """The first value that is not missing, as which a data frame writes NaN."""
    values = (record.get(key) for key in keys)
    return next((value for value in values if value not in (None, "", []) and value == value), None)


def _objects(value: Any) -> list[Any]:
    """Each item of a list may be JSON text too."""
    return [read_literal(each) if isinstance(each, str) and each.startswith("{") else each for each in listed(value)]


def read_chat(record: Any, named: Mapping[str, ToolSpec]) -> Chat:
    """A record may pick some of the `named` tools by name, and gets them all if it has none. Raises `Unreadable`."""
    if not isinstance(record, dict):
        raise Unreadable("it is not a JSON object")
    if _first(record, "label", "kto_tag") is False:
        raise Unreadable("it is labelled as a bad example")
    if _first(record, "images", "videos", "audios"):
        raise Unreadable("it holds more than text")
    with _failing("its turns cannot be read"):
        record = record | record["input"] if isinstance(record.get("input"), dict) else record
        record = without_nulls(record) if is_padded(_first(record, "tools", "functions")) else record
        turns, given, other = _turns(record)
        if max(len(turns), len(other or ())) > MAX_MESSAGES:
            raise Unreadable(f"it has over {MAX_MESSAGES:,} turns")
        opening = list(takewhile(lambda turn: _role(turn) == "system", turns))
        texts = [_first(record, "system", "system_prompt"), *(_first(turn, "content", "value") for turn in opening)]
        system = "\n".join(dict.fromkeys(filter(None, (_texts(text)[0] for text in texts))))
    with _failing("its tools cannot be read"):
        system, tools = _tools(record, system, named)
    start, by_name = len(opening), {tool.name: tool for tool in tools}
    reader = _Reader(by_name, turns, start, given)
    chat = Chat(system=system, messages=tuple(reader.messages), tools=tools, learned=tuple(reader.learned))
    if other is not None:
        return _preference(chat, _Reader(by_name, other, start, len(other)).messages)
    if not chat.learned:
        raise Unreadable("it has no reply to learn from")
    return chat


def _turns(record: Json) -> tuple[list[Any], int, list[Any] | None]:
    """The turns, how many of them are only the prompt, and of a preference the rejected conversation."""

    def turns(role: str, *keys: str) -> list[Any]:
        value = _first(record, *keys)
        if isinstance(value, str):
            with suppress(ValueError, Unreadable):
                if (found := listed(value)) and all(map(_role, found)):
                    return found
            return [{"role": role, "content": value}]
        return _objects(value)

    prompt = turns("user", "prompt", "query")
    chosen, rejected = (
        turns("assistant", "chosen", "preferred_output"),
        turns("assistant", "rejected", "non_preferred_output"),
    )
    whole = _objects(_first(record, "messages", "conversations", "conversation"))
    if chosen and rejected:
        prompt = (whole or prompt) if _role(chosen[0]) not in ("system", "user") else []
        return [*prompt, *chosen], len(prompt), [*prompt, *rejected]
    if chosen or rejected:
        raise Unreadable("it has only one of chosen and rejected")
    if completion := turns("assistant", "completion"):
        return [*(prompt or whole), *completion], len(prompt or whole), None
    if whole:
        return whole, 0, None
    if prompt and record.get("answers") is not None:
        return [*prompt, {"role": "assistant", "tool_calls": record["answers"]}], 0, None
    raise Unreadable("it has no messages, conversations, prompt with completion, or query with answers")


def _tools(record: Json, system: str, named: Mapping[str, ToolSpec]) -> tuple[str, tuple[ToolSpec, ...]]:
    system, declared = split_system(system)
    found: dict[str, ToolSpec] = {}
    for each in _objects(_first(record, "tools", "functions")) or listed(declared):
        if isinstance(each, str) and each not in named:
            raise ValueError(f"no source of tools gives {each[:80]}")
        tool = named[each] if isinstance(each, str) else read_tool(each)
        if found.setdefault(tool.name, tool) != tool:
            raise ValueError(f"two of them are named {tool.name}")
    return system, tuple((found or named).values())


def _role(turn: Any) -> str:
    name = _first(turn, "role", "from") if isinstance(turn, dict) else None
    name = name.strip().lower() if isinstance(name, str) else ""
    if name not in _ROLES:
        raise Unreadable("a turn has no known role", name[:80])
    return _ROLES[name]


def _texts(content: Any, *, data: bool = False) -> tuple[str, str]:
    """The text of a turn, and its reasoning. The content of a turn of `data` may be any JSON value."""
    if content is None or isinstance(content, str):
        return content or "", ""
    parts = content if isinstance(content, list) else [content]
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    if parts and all(kind in _TEXT_PARTS + _REASONING_PARTS for kind in kinds):
        texts = [(kind, _first(part, "text", "value", str(kind))) for kind, part in zip(kinds, parts, strict=True)]
        if not data or any(text for _, text in texts):
            said = "".join(text or "" for kind, text in texts if kind in _TEXT_PARTS)
            return said, "".join(text or "" for kind, text in texts if kind in _REASONING_PARTS)
    if data or isinstance(content, int | float):
        return dump(content), ""
    raise Unreadable("it holds more than text")


class _Reader:
    """Reads `turns` from `start` into `messages`. The replies among the first `given` turns are not `learned`."""

    def __init__(self, tools: Mapping[str, ToolSpec], turns: Sequence[Any], start: int, given: int) -> None:
        self.messages: list[Message] = []
        self.learned: list[int] = []
        self._tools, self._ids = tools, set[str]()
        #: The calls of the last reply that have no result yet, each with the id that the record gave it.
        self._waiting: list[tuple[str, Call]] = []
        for index, turn in enumerate(turns[start:], start):
            role, content = _role(turn), _first(turn, "content", "value", "refusal")
            with _failing("a turn cannot be read", f"turn {index + 1}: "):
                if role in ("assistant", "calls"):
                    weight = _first(turn, "weight", "loss_weight", "loss", "train")
                    self._reply(turn, content, role == "calls", index >= given and weight not in (0, "0", "0.0"))
                    continue
                text = _texts([] if turn.get("content") == [] and role == "tool" else content, data=role == "tool")[0]
                if role == "tool" or (role == "user" and self._waiting and text.lstrip().startswith(_RESULT)):
                    self._results(turn, text, last=all(_role(each) != "tool" for each in turns[index + 1 : index + 2]))
                elif role == "user" and not text.strip():
                    raise Unreadable("a user's turn is empty", f"turn {index + 1}")
                else:
                    self.messages.append(Message("user" if role == "user" else "system", text))

    def _reply(self, turn: Json, content: Any, only_calls: bool, learned: bool) -> None:
        text, reasoning = _texts(content, data=only_calls)
        if (split := split_reasoning(text))[1] not in (None, text):
            reasoning, text = split[0] or "", (split[1] or "").lstrip()
        calls = [self._call(entry) for entry in _objects(_first(turn, "tool_calls", "function_call"))]
        if not calls and "<tool_call>" in text:
            try:
                tagged = HERMES.read(_SPELT_BREAK.sub("\n", text), ())
            except ValueError:
                # A reply that is not trained on may show a malformed call.
                if learned:
                    raise
            else:
                text, calls = tagged.content or "", list(tagged.calls)
        elif not calls and only_calls:
            text, calls = "", [self._call(entry) for entry in listed(text)]
        reasoning = _texts(_first(turn, "reasoning_content", "reasoning", "thinking"))[0] or reasoning
        reply = Message("assistant", text or (None if calls else ""), reasoning=reasoning or None)
        if only_calls and self.messages and (last := self.messages[-1]).role == "assistant":
            # ShareGPT gives a reply's text and each of its calls a turn of their own.
            learned = learned and self.learned[-1:] == [len(self.messages) - 1]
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
        arguments, call_id = function.get("arguments"), _id(_first(entry, "id", "call_id"))
        if isinstance(arguments, str) and arguments.lstrip().startswith('"'):
            with suppress(ValueError):
                arguments = json.loads(arguments)
        if isinstance(arguments, str) and arguments.strip() not in ("", "null"):
            call = replace(read_call({"name": function.get("name")}), arguments=arguments)
        elif isinstance(arguments, dict):
            call = read_call({"name": function.get("name"), "arguments": self._unpadded(function, arguments)})
        else:
            call = read_call(function | {"arguments": None} if isinstance(arguments, str) else function)
        return replace(call, id=call_id)

    def _unpadded(self, function: Json, arguments: Json) -> Json:
        """Arrow gives a call the parameters of other tools as nulls, and makes floats of a column's whole numbers."""
        tool = self._tools.get(function.get("name") or "")
        known = tool.parameters.get("properties", {}) if tool else arguments
        whole = {name for name, each in known.items() if isinstance(each, dict) and each.get("type") == "integer"}
        return {
            name: int(value) if name in whole and isinstance(value, float) and value.is_integer() else value
            for name, value in arguments.items()
            if value is not None or name in known
        }

    def _new_id(self, given: str) -> str:
        number = len(self._ids)
        while given in self._ids or not _ID.fullmatch(given):
            given = f"call{(number := number + 1):05}"
        self._ids.add(given)
        return given

    def _results(self, turn: Json, text: str, *, last: bool) -> None:
        """One turn may hold several: Hermes has tags around each, and ShareGPT a JSON list."""
        given, name, bodies = _id(_first(turn, "tool_call_id", "call_id")), turn.get("name"), [text]
        if tagged := not given and text.lstrip().startswith(_RESULT):
            bodies = [part.strip().removesuffix("</tool_response>").strip() for part in text.split(_RESULT)[1:]]
        elif last and len(self._waiting) > 1 and not (given or name):
            with suppress(ValueError):
                if isinstance(values := read_literal(text), list) and len(values) == len(self._waiting):
                    bodies = [_as_text(value) for value in values]
        for body in bodies:
            with suppress(ValueError):
                value = read_literal(body) if tagged else None
                if isinstance(value, dict) and value.keys() - {"tool_call_id"} == {"name", "content"}:
                    name, body = value["name"], _as_text(value["content"])
            self.messages.append(Message("tool", body, answers=self._answered(given, name)))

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


def _preference(chat: Chat, other: Sequence[Message]) -> Chat:
    """The pair is the first two replies in which the chosen and the rejected conversation differ."""

    def meant(message: Message) -> object:
        return message.role, message.content, message.reasoning, [(c.name, c.arguments) for c in message.calls]

    both = zip(chat.messages, other, strict=False)
    place = next((place for place, (one, two) in enumerate(both) if meant(one) != meant(two)), None)
    if place is None or not chat.messages[place].role == other[place].role == "assistant":
        raise Unreadable("chosen and rejected do not differ in a reply")
    later = sum(message.role == "assistant" for message in chat.messages[place + 1 :])
    return replace(chat, learned=(place,), rejected=other[place], later=later)
