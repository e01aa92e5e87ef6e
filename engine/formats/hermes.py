"""Hermes: ChatML turns, tools within `<tools>`, and one JSON call within each `<tool_call>`."""

import re
from itertools import groupby

from engine.core.literals import dump, literal_end, read_literal
from engine.core.messages import Message, assistant
from engine.core.model import Completion, Request
from engine.formats import grammar
from engine.formats.base import FormatOptions, malformed
from engine.formats.calls import call_object, read_call, split_reasoning
from engine.formats.pack import Pack, fill

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_SPACE = re.compile(r"\s*")


class Hermes:
    stop: tuple[str, ...] = ("<|im_end|>", "<|im_start|>")

    def __init__(self, pack: Pack, options: FormatOptions) -> None:
        self._pack = pack
        self._options = options

    def render(self, request: Request) -> str:
        turns = request.turns()
        if request.tools:
            system = turns.pop(0).content or "" if turns[0].role == "system" else ""
            functions = repr([tool.wrapped() for tool in request.tools])
            text = fill(self._pack.hermes_system, system=system.rstrip("\n"), functions=functions)
            if self._options.today:
                text = fill(self._pack.hermes_date, today=self._options.today) + text
            turns.insert(0, Message("system", text))
        parts = []
        for role, group in groupby(turns, lambda message: message.role):
            body = "\n".join(map(self._body, group))
            parts.append(f"<|im_start|>{role}\n{body}<|im_end|>\n")
        return "".join(parts) + "<|im_start|>assistant\n"

    def _body(self, message: Message) -> str:
        if message.role == "tool":
            return f"<tool_response>\n{message.content}\n</tool_response>"
        return self.supervise(message)

    def supervise(self, reply: Message, previous: Message | None = None) -> str:
        calls = [f"{OPEN}\n{dump(call_object(call))}\n{CLOSE}" for call in reply.calls]
        return "\n".join([reply.content, *calls] if reply.content else calls)

    def parse(self, text: str) -> Completion:
        return parse_tagged_calls(text)

    def grammar(self, request: Request) -> str:
        return tagged_grammar(request, self._options)


def parse_tagged_calls(text: str) -> Completion:
    reasoning, body = split_reasoning(text)
    if reasoning and not reasoning.endswith("</think>"):
        return malformed(text, "the reasoning block is not closed")
    prose, calls, position = [reasoning], [], 0
    try:
        while (opened := body.find(OPEN, position)) >= 0:
            prose.append(body[position:opened])
            start = _skip_space(body, opened + len(OPEN))
            end = literal_end(body, start)
            calls.append(read_call(read_literal(body[start:end])))
            position = _skip_space(body, end)
            if position < len(body) and not body.startswith(CLOSE, position):
                raise ValueError(f"{CLOSE} must follow the call")
            position += len(CLOSE)
    except ValueError as error:
        return malformed(text, error)
    prose.append(body[position:])
    if any(CLOSE in part for part in prose[1:]):
        return malformed(text, f"{CLOSE} has no {OPEN} before it")
    content = "\n".join(part.strip() for part in prose if part.strip())
    return Completion(assistant(content or None, *calls))


def tagged_grammar(request: Request, options: FormatOptions, key: str = "arguments") -> str:
    def marker(text: str) -> str:
        return grammar.marker(text, options.template)

    thinks = options.template and "<think>" in options.template.added_tokens
    reasoning = rf'({marker("<think>")} thought? {marker("</think>")} "\n\n")?' if thinks else ""
    more = grammar.more_calls("\n", "tagged", options.max_calls)
    return "\n".join(
        [
            f"start: {reasoning} thought? tagged {more}",
            grammar.free_text("thought", "[^<]+", request),
            rf'tagged: {marker(OPEN)} "\n" call "\n" {marker(CLOSE)}',
            *grammar.call_rules(request.tools, key),
        ]
    )


def _skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position
