"""How each family of models writes its calls. A dialect reads them, writes them and gives their grammar."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from engine.core.literals import dump
from engine.core.model import Call, Completion, Message, assistant
from engine.core.tools import ToolSpec
from engine.formats.arguments import Arguments, Cursor, JsonObject, Keywords, Tags, first_marker
from engine.formats.base import call_object, malformed, read_call, unfenced
from engine.formats.grammar import GrammarRules, either, quote, repeated

_NAME = re.compile(r"[\w.\-]+")
_CALL_ID = re.compile(r"\[CALL_ID\]\w+")
_ID = "/[a-zA-Z0-9]{9}/"


class Dialect(Protocol):
    @property
    def stop(self) -> tuple[str, ...]:
        """Texts that end a turn of calls."""
        ...

    def read(self, text: str, tools: Sequence[ToolSpec]) -> Message:
        """The prose and the calls. Raises ValueError for a call that is begun and cannot be read."""
        ...

    def lead(self, text: str) -> str:
        """The prose before the first call, if calls can follow prose."""
        ...

    def write(self, calls: Sequence[Call]) -> str: ...

    def rule(self, rules: GrammarRules, tools: Sequence[ToolSpec], max_calls: int) -> str | None:
        """An expression for one or more valid calls, or None if the dialect has no grammar."""
        ...


@dataclass(frozen=True, kw_only=True)
class Marked:
    """Calls between markers: `begin`, then each call with `between` them, then `end`.

    A call is `head`, its name, `middle`, its `arguments` and `tail`. Without `arguments`, the name and the arguments
    are one JSON object. With `ids`, the model gives each call an id. `opener` is a pattern for a dialect that has no
    marker: it matches up to where the calls begin, and the reply is then nothing else.
    """

    begin: str = ""
    head: str = ""
    middle: str = ""
    arguments: Arguments | None = None
    tail: str = ""
    between: str = "\n"
    end: str = ""
    ids: bool = False
    opener: str = ""
    stop: tuple[str, ...] = ()

    @property
    def marker(self) -> str:
        return "" if self.opener else first_marker(self.begin or self.head)

    @cached_property
    def _opener(self) -> re.Pattern[str]:
        return re.compile(self.opener or f"(?={re.escape(self.marker)})", re.DOTALL)

    def read(self, text: str, tools: Sequence[ToolSpec]) -> Message:
        body = unfenced(text) if self.opener else text
        schemas = {tool.name: tool.parameters for tool in tools}
        cursor, prose, calls = Cursor(body), [], []
        while found := self._opener.search(body, cursor.position):
            prose.append(body[cursor.position : found.start()])
            cursor.position = found.end()
            cursor.expect(self.begin)
            calls += self._call(cursor, schemas)
            while self.begin and not cursor.take(self.end):
                cursor.take(self.between)
                calls += self._call(cursor, schemas)
        prose.append(body[cursor.position :] if calls else text)
        if self.opener and calls and prose[-1].strip():
            raise ValueError("there is text after the calls")
        if (close := self.tail.strip()).startswith("</") and any(close in part for part in prose):
            raise ValueError(f"{close} has no {self.marker} before it")
        return assistant("\n".join(filter(None, map(str.strip, prose))) or None, *calls)

    def _call(self, cursor: Cursor, schemas: dict[str, dict]) -> list[Call]:
        cursor.expect(self.head)
        if self.arguments is None:
            value = cursor.json()
            calls = [read_call(item) for item in (value if value and isinstance(value, list) else [value])]
        else:
            if not (name := cursor.match(_NAME)):
                raise ValueError("the call has no function name")
            cursor.match(_CALL_ID)
            cursor.expect(self.middle)
            calls = [Call(name[0], dump(self.arguments.read(cursor, schemas.get(name[0], {}))))]
        if not (cursor.at_end and (self.arguments is None or self.arguments.closed)):
            cursor.expect(self.tail)
        return calls

    def lead(self, text: str) -> str:
        found = self._opener.search(text)
        return "" if self.opener else text[: found.start() if found else None].rstrip()

    def write(self, calls: Sequence[Call]) -> str:
        def body(call: Call) -> str:
            if self.arguments is None:
                return dump(call_object(call))
            return call.name + self.middle + self.arguments.write(call.values_or_empty())

        return self.begin + self.between.join(self.head + body(call) + self.tail for call in calls) + self.end

    def rule(self, rules: GrammarRules, tools: Sequence[ToolSpec], max_calls: int) -> str:
        if self.arguments is None:
            body = rules.json_call(tools, rf'(", \"id\": \"" {_ID} "\"")?' * self.ids)
        else:
            middle = f"({rules.literal('[CALL_ID]')} {_ID})? " * self.ids + rules.literal(self.middle)
            body = either([f"{quote(tool.name)} {middle} {self.arguments.rule(rules, tool)}" for tool in tools])
        call = rules.rule(f"{rules.literal(self.head)} {body} {rules.literal(self.tail)}")
        calls = repeated(call, rules.literal(self.between), 1 if self.opener and not self.begin else max_calls)
        return f"{rules.literal(self.begin)} {calls} {rules.literal(self.end)}"


class Channels:
    """gpt-oss writes messages with headers. One addressed to a function is a call, and it ends the turn."""

    stop = ("<|call|>", "<|return|>")
    RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.\-]+)")

    def read(self, text: str, tools: Sequence[ToolSpec]) -> Message:
        prose, calls = [], []
        for part in text.split("<|end|>") if "<|channel|>" in text else ():
            header, opened, body = part.partition("<|message|>")
            if part.strip() and not opened:
                raise ValueError("a message has no <|message|> after its header")
            if recipient := self.RECIPIENT.search(header):
                calls.append(Call(recipient[1], dump(JsonObject().read(Cursor(body), {}))))
            elif "<|channel|>analysis" not in header:
                prose.append(body.strip())
        content = "\n".join(prose) if "<|channel|>" in text else text
        return assistant(content.strip() or None, *calls)

    def lead(self, text: str) -> str:
        return ""

    def write(self, calls: Sequence[Call]) -> str:
        header = "<|channel|>commentary json<|message|>"
        return "".join(f" to=functions.{call.name}{header}{dump(call.values_or_empty())}" for call in calls)

    def rule(self, rules: GrammarRules, tools: Sequence[ToolSpec], max_calls: int) -> str:
        channel = rules.literal("<|channel|>commentary")
        kind = f'" " {rules.literal("<|constrain|>")}? "json" {rules.literal("<|message|>")}'

        def call(tool: ToolSpec) -> str:
            recipient = f'" to=functions." {quote(tool.name)}'
            return f"({recipient} {channel} | {channel} {recipient}) {kind} {rules.json_arguments(tool)}"

        return either(list(map(call, tools)))


def _dsml(block: str) -> Marked:
    tag = "｜DSML｜"
    return Marked(
        begin=f"<{tag}{block}>\n",
        head=f'<{tag}invoke name="',
        middle='">\n',
        arguments=Tags(f'<{tag}parameter name="', '" string="true">', f"</{tag}parameter>\n", '" string="false">'),
        tail=f"\n</{tag}invoke>\n",
        between="",
        end=f"</{tag}{block}>",
    )


def json_list(open: str, close: str = "", *, ids: bool = False) -> Marked:
    return Marked(begin=open + "[", between=", ", end="]" + close, ids=ids)


# The start of a reply that is JSON with the two keys of a call.
_BARE = r"""\A(?={}\{{)(?=.*?["']name["']\s*:)(?=.*?["'](?:arguments|parameters)["']\s*:)"""
_DEEPSEEK = Marked(
    begin="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>",
    middle="<｜tool▁sep｜>",
    arguments=JsonObject(),
    tail="<｜tool▁call▁end｜>",
    end="<｜tool▁calls▁end｜>",
)
HERMES = Marked(head="<tool_call>\n", tail="\n</tool_call>")
GRANITE_3 = json_list("<|tool_call|>")
LFM = Marked(begin="<|tool_call_start|>[", arguments=Keywords(), between=", ", end="]<|tool_call_end|>")
DIALECTS: dict[str, Dialect] = {
    "Hermes": HERMES,
    "Qwen XML": Marked(
        head="<tool_call>\n<function=",
        middle=">\n",
        arguments=Tags("<parameter=", ">\n", "\n</parameter>\n"),
        tail="</function>\n</tool_call>",
    ),
    "GLM": Marked(
        head="<tool_call>",
        middle="\n",
        arguments=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        tail="</tool_call>",
        stop=("<|observation|>", "<|user|>"),
    ),
    "Mistral": Marked(head="[TOOL_CALLS]", middle="[ARGS]", arguments=JsonObject(), between="", ids=True),
    "Mistral list": json_list("[TOOL_CALLS]", ids=True),
    "Nemotron list": json_list("<TOOLCALL>", "</TOOLCALL>"),
    "Granite 3": GRANITE_3,
    "Gemma": Marked(
        head="<|tool_call>call:",
        arguments=Keywords("{", ":", ",", "}", mark='<|"|>'),
        tail="<tool_call|>",
        between="",
        stop=("<|tool_response>",),
    ),
    "LFM": LFM,
    "DeepSeek V3": replace(
        _DEEPSEEK,
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        middle="\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
    ),
    "DeepSeek V3.1": _DEEPSEEK,
    "DeepSeek V3.2": _dsml("function_calls"),
    "DeepSeek V4": _dsml("tool_calls"),
    "gpt-oss": Channels(),
    "Llama": Marked(opener=r"<\|python_tag\|>|" + _BARE.format(""), stop=("<|eom_id|>",)),
    "JSON list": replace(json_list(""), opener=_BARE.format(r"\[\s*")),
    "Python list": Marked(begin="[", arguments=Keywords(), between=", ", end="]", opener=r"\A(?=\[\s*[\w.\-]+\()"),
}
_CALL_AS_TEXT = re.compile(
    r"""</?tool_call\b|<function[=_ >]|^[ \t]*+Action Input:|["']tool_calls["']\s*+:\s*+\[\s*+\{"""
    r"""|["']name["']\s*+:\s*+["'](?P<name>[\w.\-]++)["'][^{}]{1,200}["'](?:arguments|parameters)["']\s*+:""",
    re.MULTILINE,
)


def parse_calls(text: str, tools: Sequence[ToolSpec], dialect: Dialect | None = None) -> Completion:
    """Read a reply in its model's `dialect`, or else in any. An attempt at a call is never taken for prose.

    Text without a marker counts as a call of another dialect only if it names one of the `tools`, where they are known.
    """
    names = {tool.name for tool in tools}
    prose, problem = assistant(text.strip() or None), None
    for each in filter(None, (dialect, *DIALECTS.values())):
        doubtful = each is not dialect and isinstance(each, Marked) and each.opener and "<|python_tag|>" not in text
        try:
            message = each.read(text, tools)
        except ValueError as error:
            if not doubtful or any(name in text for name in names):
                problem = problem or error
            continue
        if message.calls and not (doubtful and names and names.isdisjoint(call.name for call in message.calls)):
            return Completion(message)
        if each is dialect or (isinstance(each, Channels) and "<|channel|>" in text):
            prose = message
    if not problem and any(found["name"] in (None, *names) for found in _CALL_AS_TEXT.finditer(text)):
        problem = ValueError("it holds a call that is not in the required form")
    return malformed(text, problem) if problem else Completion(prose)
