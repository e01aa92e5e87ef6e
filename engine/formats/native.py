"""The model's own chat template. What it does with tools, calls and reasoning is learned by rendering small probes."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from engine.core.errors import InputError
from engine.core.literals import dump
from engine.core.model import Call, Completion, Message, Request, assistant
from engine.core.tools import ToolSpec
from engine.formats import base
from engine.formats.base import THINK, ChatTemplate, Format, FormatOptions, after_block, left_open, split_reasoning
from engine.formats.dialects import DIALECTS, GRANITE_3, HERMES, LFM, Dialect, Marked, json_list, parse_calls
from engine.formats.grammar import GrammarRules
from engine.formats.pack import Pack, fill
from engine.formats.turns import alternating, one_call_each, with_system, without_system

_PROPERTIES = {"count": {"type": "integer", "description": "A count."}, "key": {"type": "string", "description": "A."}}
TOOL = ToolSpec("probe_tool", "A probe.", {"type": "object", "properties": _PROPERTIES, "required": ["key"]})
_CALLS = (Call(TOOL.name, '{"count": 7, "key": "12"}', "call00001"), Call(TOOL.name, '{"key": "other"}', "call00002"))
_SYSTEM, _QUESTION = Message("system", "Probe system."), Message("user", "Probe question.")
_PROSE, _REASONING = "Probe prose.", "Probe reasoning."
_MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_JSON_CALL = re.compile(rf"({_MARKER})(\s*)(\[?)\s*\{{.*\}}\s*\]?(\s*(?:{_MARKER}))?", re.DOTALL)
_WAY_OUT = "serve the model with vLLM, SGLang or llama-server and use --backbone_model chatgpt_function"
_EXAMPLE = Call("function_name", '{"parameter": "value"}')


class NoTools(InputError):
    """Nothing says that the model was trained to call tools."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Habits:
    """What a template needs. `stop` ends a turn, and `answer_cue` is what a plain answer begins with.

    A template may lack a part: it may not list the tools, write the calls, take several in a turn or prose before
    them, or keep the system text. `reasoning_key` is where it looks for a turn's reasoning, if anywhere.
    """

    dialect: Dialect = HERMES
    stop: tuple[str, ...] = ()
    answer_cue: str = ""
    lists_tools: bool = True
    writes_calls: bool = True
    text_arguments: bool = False
    parallel: bool = True
    prose_with_calls: bool = True
    keeps_system: bool = True
    reasoning_key: str | None = None

    def turn(self, message: Message) -> dict[str, Any]:
        """A message as the template takes it."""
        content, reasoning = message.content or "", message.reasoning
        turn: dict[str, Any] = {"role": message.role}
        if message.calls and not self.writes_calls:
            content = "\n".join(filter(None, (content, self.dialect.write(message.calls))))
        elif message.calls:
            turn["tool_calls"] = list(map(self._call, message.calls))
            if not self.prose_with_calls:
                content, reasoning = "", reasoning or content
        if message.answers:
            turn |= {"name": message.answers.name, "tool_call_id": message.answers.id}
        if reasoning and self.reasoning_key == "content":
            chunks = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]
            return turn | {"content": chunks}
        return (
            turn | {"content": content} | ({self.reasoning_key: reasoning} if reasoning and self.reasoning_key else {})
        )

    def _call(self, call: Call) -> dict[str, Any]:
        values = call.values_or_empty()
        function = {"name": call.name, "arguments": dump(values) if self.text_arguments else values}
        return {"id": call.id, "type": "function", "function": function}


class _Shipped:
    """The dialect of a model that ships a response template, which transformers reads. It has no grammar."""

    stop = ()

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def read(self, text: str, tools: Sequence[ToolSpec]) -> Message:
        message = self._template.read(text, [tool.wrapped() for tool in tools])
        return assistant(message.get("content") or None, *map(base.read_call, message.get("tool_calls") or ()))

    def lead(self, text: str) -> str:
        return ""

    def write(self, calls: Sequence[Call]) -> str:
        return written(self._template, Habits(), assistant(None, *calls))[1]

    def rule(self, rules: GrammarRules, tools: Sequence[ToolSpec], max_calls: int) -> None:
        return None


def written(template: ChatTemplate, habits: Habits, reply: Message) -> tuple[str, str]:
    """The reasoning markers that a prompt ends with, and the reply from where those begin to the end of its turn."""
    question, tools = habits.turn(_QUESTION), [TOOL.wrapped()]
    prompt = template.apply([question], tools).partition(question["content"])[2]
    whole = template.apply([question, habits.turn(reply)], tools, cue=False).partition(question["content"])[2]
    cue = base.before_block(prompt)
    text = whole[len(os.path.commonprefix([cue, whole])) :]
    for stop in habits.stop:
        text = text.partition(stop)[0]
    return prompt[len(cue) :], text.rstrip()


def learn(template: ChatTemplate) -> Habits:
    """Raises `NoTools`, or `InputError` for a template with tools whose calls cannot be read back."""

    def shown(habits: Habits, *messages: Message) -> str:
        with suppress(ValueError):
            return template.apply([habits.turn(message) for message in messages], [TOOL.wrapped()])
        return ""

    def reply(habits: Habits, message: Message) -> str:
        with suppress(ValueError):
            return after_block(written(template, habits, message)[1])
        return ""

    cue, _, after = reply(Habits(), assistant(_PROSE)).partition(_PROSE)
    end = re.match(_MARKER, after.lstrip())
    habits = Habits(stop=(end[0],) if end else (), answer_cue=cue, lists_tools=TOOL.name in shown(Habits(), _QUESTION))
    ways = (habits, replace(habits, text_arguments=True))
    habits = next((way for way in ways if TOOL.name in reply(way, assistant(None, _CALLS[0]))), None) or replace(
        habits, writes_calls=False
    )
    if habits.writes_calls:
        dialect = _dialect_of(template, reply(habits, assistant(None, _CALLS[0])))
    else:
        known = (*template.added_tokens, template.source)
        dialect = next((d for d in (GRANITE_3, LFM, HERMES) if any(d.marker in text for text in known)), None)
    if dialect is None and (habits.lists_tools or habits.writes_calls):
        raise InputError(
            f"the chat template takes tools, but its calls are in a form that Toolgrove cannot read; {_WAY_OUT}, "
            "or choose --format hermes, xlam or toolllama"
        )
    if dialect is None:
        raise NoTools("the chat template ignores tools; choose --format toolllama, hermes or xlam")
    habits = replace(habits, dialect=dialect, stop=(*habits.stop, *dialect.stop))

    def step(*calls: Call, **fields: Any) -> tuple[Message, ...]:
        results = (Message("tool", "Probe result.", answers=call) for call in calls)
        return (_QUESTION, Message("assistant", calls=calls, **fields), *results)

    keys = (replace(habits, reasoning_key=key) for key in ("reasoning_content", "thinking", "reasoning", "content"))
    reasoned = step(_CALLS[0], reasoning=_REASONING)
    habits = next((way for way in keys if re.search(f"(?<!['\"]){_REASONING}", shown(way, *reasoned))), habits)
    return replace(
        habits,
        parallel="other" in shown(habits, *step(*_CALLS)).partition(_QUESTION.content or "")[2],
        prose_with_calls=TOOL.name
        in shown(habits, *step(_CALLS[0], content=_PROSE, reasoning=_REASONING)).partition(_PROSE)[2],
        keeps_system=(_SYSTEM.content or "") in shown(habits, _SYSTEM, *step(_CALLS[0])),
    )


def _dialect_of(template: ChatTemplate, text: str) -> Dialect | None:
    """The first dialect that reads the probe back, whole and with nothing left over."""
    for dialect in _candidates(template, text):
        call = text
        for stop in dialect.stop:
            call = call.partition(stop)[0]
        with suppress(ValueError):
            message = dialect.read(call, [TOOL])
            if not message.content and [(c.name, c.values()) for c in message.calls] == [
                (TOOL.name, _CALLS[0].values())
            ]:
                return dialect
    return None


def _candidates(template: ChatTemplate, text: str) -> Iterator[Dialect]:
    yield from DIALECTS.values()
    if found := _JSON_CALL.fullmatch(text.strip()):
        open, close = found[1] + found[2], found[4] or ""
        yield json_list(open, close) if found[3] else Marked(head=open, tail=close)
    yield _Shipped(template)


class Native(Format):
    """Raises `NoTools` or `InputError` for a template that cannot serve."""

    def __init__(self, pack: Pack, options: FormatOptions) -> None:
        if options.template is None:
            raise NoTools("the native format needs a model with a chat template; give --model")
        super().__init__(pack, options)
        self._template = options.template
        self._max_calls = options.max_calls
        self._markers = base.markers_of(options.template.source) or THINK
        self.habits = learn(options.template)
        self.stop = self.habits.stop

    def render(self, request: Request) -> str:
        """The conversation goes to the template as it is, but for what the template would refuse or lose."""
        habits, turns = self.habits, request.turns()
        tools = [tool.wrapped() for tool in request.tools] or None
        if tools and not habits.lists_tools:
            functions, call = "\n".join(map(dump, tools)), habits.dialect.write([_EXAMPLE])
            turns = with_system(turns, fill(self.pack.native_tools, functions=functions, call=call))
        if not habits.parallel:
            turns = one_call_each(turns)
        if not habits.keeps_system:
            turns = without_system(turns)
        switches = self._markers.switches(request.reasoning)
        try:
            prompt = self._template.apply(list(map(habits.turn, turns)), tools, **switches)
        except ValueError:
            try:
                prompt = self._template.apply(list(map(habits.turn, alternating(turns))), tools, **switches)
            except ValueError as error:
                raise InputError(str(error)) from None
        if request.reasoning is False and left_open(prompt):
            prompt += self._markers.close
        return prompt + habits.answer_cue if request.choices or request.json_schema is not None else prompt

    def supervise(self, reply: Message, previous: Message | None = None) -> str:
        begun, text = written(self._template, self.habits, reply)
        if text.startswith(begun) and split_reasoning(text)[1] is not None:
            return text.removeprefix(begun)
        # This template writes a past turn otherwise than it cues a new one.
        rest = after_block(written(self._template, self.habits, replace(reply, reasoning=None))[1])
        return f"{reply.reasoning or ''}{self._markers.close}{rest}" if left_open(begun) else rest

    def ending(self, reply: str) -> str:
        """What the template writes after a text of `supervise`: any space, and the marker that ends the turn."""
        after_answer, after_calls = self._endings
        if after_answer == after_calls:
            return after_answer
        return after_calls if self.parse(reply.rpartition(self._markers.close)[2]).message.calls else after_answer

    @cached_property
    def _endings(self) -> tuple[str, str]:
        """Some templates have no marker of their own for it, and end a turn by beginning the next."""

        def after(reply: Message, following: Message) -> str:
            text = after_block(written(self._template, self.habits, reply)[1])
            ending = re.compile(rf"{re.escape(text)}(\s*(?:{'|'.join(map(re.escape, self.stop)) or '(?!)'}))")
            for turns in ([_QUESTION, reply], [_QUESTION, reply, following]):
                with suppress(ValueError):
                    whole = self._template.apply(list(map(self.habits.turn, turns)), [TOOL.wrapped()], cue=False)
                    if found := ending.search(whole):
                        return found[1]
            return ""

        result = Message("tool", "Probe result.", answers=_CALLS[0])
        return after(assistant(_PROSE), _QUESTION), after(assistant(None, _CALLS[0]), result)

    def parse(self, text: str, tools: Sequence[ToolSpec] = ()) -> Completion:
        return parse_calls(text, tools, self.habits.dialect)

    def lead(self, text: str) -> str:
        return self.habits.dialect.lead(text)

    def grammar(self, request: Request, lead: str = "") -> str | None:
        rules = GrammarRules(self._template)
        calls = self.habits.dialect.rule(rules, request.tools, self._max_calls)
        return calls and rules.grammar(rf"/\n{{1,2}}/? {calls}")
