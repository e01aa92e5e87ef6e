"""Hermes: ChatML turns, tools within `<tools>`, and one JSON call within each `<tool_call>`."""

from collections.abc import Sequence
from itertools import groupby

from engine.core.model import Completion, Message, Request
from engine.core.tools import ToolSpec
from engine.formats.base import Format
from engine.formats.dialects import HERMES, parse_calls
from engine.formats.grammar import GrammarRules
from engine.formats.pack import fill


class Hermes(Format):
    stop = ("<|im_end|>", "<|im_start|>")

    def render(self, request: Request) -> str:
        turns = request.turns()
        if request.tools:
            system = turns.pop(0).content or "" if turns[0].role == "system" else ""
            functions = repr([tool.wrapped() for tool in request.tools])
            text = fill(self.pack.hermes_system, system=system.rstrip("\n"), functions=functions)
            text = text if system else text.lstrip("\n")
            if self.options.today:
                text = fill(self.pack.hermes_date, today=self.options.today) + text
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
        return "\n".join(filter(None, (reply.content, HERMES.write(reply.calls))))

    def parse(self, text: str, tools: Sequence[ToolSpec] = ()) -> Completion:
        return parse_calls(text, tools, HERMES)

    def lead(self, text: str) -> str:
        return HERMES.lead(text)

    def grammar(self, request: Request, lead: str = "") -> str:
        rules = GrammarRules(self.options.template)
        return rules.grammar(rf"/\n{{1,2}}/? {HERMES.rule(rules, request.tools, self.options.max_calls)}")
