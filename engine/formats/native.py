"""The model's own chat template. How it writes a call is learned by rendering one."""

import os
import re
from dataclasses import dataclass
from typing import Any

from engine.core.errors import InputError
from engine.core.messages import Call, Message, assistant
from engine.core.model import Completion, Request
from engine.core.tools import ToolSpec
from engine.formats import grammar, hermes
from engine.formats.base import ChatTemplate, FormatOptions
from engine.formats.calls import call_object, parse_json_calls
from engine.formats.pack import Pack

_PROBE_TOOL = ToolSpec(
    "probe_tool", "A probe.", {"type": "object", "properties": {"key": {"type": "string", "description": ""}}}
)
_PROBE_CALL = Call(_PROBE_TOOL.name, '{"key": "value"}', "call00001")
_QUESTION = {"role": "user", "content": "Hello."}
_JSON_CALL = re.compile(r'(\[\s*)?\{\s*"name":\s*"probe_tool",\s*"(arguments|parameters)"')


@dataclass(frozen=True, slots=True)
class _Dialect:
    tagged: bool
    lead: str
    listed: bool
    key: str


class Native:
    stop: tuple[str, ...] = ()

    def __init__(self, pack: Pack, options: FormatOptions) -> None:
        if options.template is None:
            raise InputError("the native format needs a model with a chat template; give --model_path")
        self._template = options.template
        self._options = options
        self._dialect = _learn_dialect(options.template)

    def render(self, request: Request) -> str:
        tools = [tool.wrapped() for tool in request.tools] or None
        return self._template.apply([_turn(message) for message in request.turns()], tools)

    def supervise(self, reply: Message, previous: Message | None = None) -> str:
        return _reply_text(self._template, reply)

    def parse(self, text: str) -> Completion:
        if self._dialect.tagged:
            return hermes.parse_tagged_calls(text)
        return parse_json_calls(text, self._dialect.lead.strip())

    def grammar(self, request: Request) -> str:
        dialect = self._dialect
        if dialect.tagged:
            return hermes.tagged_grammar(request, self._options, dialect.key)
        lead = f'{grammar.marker(dialect.lead.strip(), self._template)} " "?' if dialect.lead.strip() else ""
        more = grammar.more_calls(", ", "call", self._options.max_calls)
        calls = f'"[" call {more} "]"' if dialect.listed else "call"
        return "\n".join([f"start: {lead} {calls}", *grammar.call_rules(request.tools, dialect.key)])


def _turn(message: Message) -> dict[str, Any]:
    turn: dict[str, Any] = {"role": message.role, "content": message.content or ""}
    if message.calls:
        turn["tool_calls"] = [
            {"id": call.id, "type": "function", "function": call_object(call)} for call in message.calls
        ]
    if message.answers:
        turn |= {"name": message.answers.name, "tool_call_id": message.answers.id}
    return turn


def _reply_text(template: ChatTemplate, reply: Message) -> str:
    tools = [_PROBE_TOOL.wrapped()]
    prompt = template.apply([_QUESTION], tools)
    whole = template.apply([_QUESTION, _turn(reply)], tools, cue=False)
    text = whole[len(os.path.commonprefix([prompt, whole])) :].rstrip()
    return next((text.removesuffix(end) for end in template.special_tokens if text.endswith(end)), text)


def _learn_dialect(template: ChatTemplate) -> _Dialect:
    advice = "choose --format toolllama, hermes or xlam"
    try:
        offered = template.apply([_QUESTION], [_PROBE_TOOL.wrapped()])
        written = _reply_text(template, assistant(None, _PROBE_CALL))
    except ValueError as error:
        raise InputError(f"the chat template does not take tools ({error}); {advice}") from None
    if _PROBE_TOOL.name not in offered:
        raise InputError(f"the chat template ignores tools; {advice}")
    call = _JSON_CALL.search(written)
    if not call:
        raise InputError(f"the chat template does not write calls as JSON; {advice}, or use chatgpt_function")
    lead = written[: call.start()]
    return _Dialect(hermes.OPEN in lead, lead, bool(call.group(1)), call.group(2))
