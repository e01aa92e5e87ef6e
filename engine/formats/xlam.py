"""xLAM: the whole exchange in one user message of `[BEGIN OF …]` blocks, and a JSON reply."""

from collections.abc import Sequence
from typing import Any

from engine.core.literals import dump
from engine.core.model import Completion, Message, Request
from engine.core.tools import ToolSpec
from engine.formats import grammar
from engine.formats.base import THINK, Format, call_object, parse_json_calls
from engine.formats.dialects import parse_calls


class Xlam(Format):
    def render(self, request: Request) -> str:
        """The message inside the model's chat template, or bare if there is no template."""
        text = self._message(request)
        template = self.options.template
        switches = THINK.switches(request.reasoning)
        return template.apply([{"role": "user", "content": text}], **switches) if template else text

    def _message(self, request: Request) -> str:
        if not request.tools:
            return "\n\n".join(message.content or "" for message in request.messages)
        system = "\n".join(m.content or "" for m in request.messages if m.role == "system")
        query, *rest = (message for message in request.messages if message.role != "system")
        blocks = [
            *([("TASK INSTRUCTION", system.rstrip("\n"))] if system or not self.pack.own else []),
            ("AVAILABLE TOOLS", dump([_tool(tool) for tool in request.tools])),
            ("FORMAT INSTRUCTION", self.pack.xlam_format),
            *(("EXAMPLE", self._example(example)) for example in request.examples),
            ("QUERY", query.content),
        ]
        text = "".join(f"[BEGIN OF {name}]\n{body}\n[END OF {name}]\n\n" for name, body in blocks)
        if rest:
            text += f"\n[BEGIN OF HISTORY STEPS]\n{dump(_history(rest))}\n[END OF HISTORY STEPS]\n"
        return text

    def _example(self, messages: Sequence[Message]) -> str:
        labels = {"user": "Query", "assistant": "Reply", "tool": "Observation"}
        return "\n".join(
            f"{labels[m.role]}: {self.supervise(m) if m.role == 'assistant' else m.content}" for m in messages
        )

    def supervise(self, reply: Message, previous: Message | None = None) -> str:
        return dump({"thought": reply.content or "", "tool_calls": [call_object(c) for c in reply.calls]})

    def parse(self, text: str, tools: Sequence[ToolSpec] = ()) -> Completion:
        completion = parse_json_calls(text)
        prose = completion.message.content == text.strip() and not completion.problem
        return parse_calls(text, tools) if prose else completion

    def grammar(self, request: Request, lead: str = "") -> str:
        rules = grammar.GrammarRules(self.options.template)
        calls = grammar.repeated(rules.json_call(request.tools), '", "', self.options.max_calls)
        return rules.grammar(
            rf'"{{\"" ("thought\": \"" thought "\", \"")? "tool_calls\": [" {calls} "]}}"',
            grammar.free_text("thought", r'[^"\\\x00-\x1f]*', request),
        )


def _tool(tool: ToolSpec) -> dict[str, Any]:
    """xLAM takes the bare properties. Definitions that they refer to stay beside them."""
    entry = {**tool.schema(), "parameters": tool.parameters.get("properties", {})}
    return entry | ({"$defs": tool.parameters["$defs"]} if "$defs" in tool.parameters else {})


def _history(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """One step for each reply, holding its results and whatever the user said next."""
    groups: list[list[Message]] = []
    for message in messages:
        if message.role == "assistant":
            groups.append([message])
        elif groups:
            groups[-1].append(message)
        else:
            groups.append([Message("assistant"), message])
    steps = []
    for number, (reply, *after) in enumerate(groups, 1):
        results = [m.content or "" for m in after if m.role == "tool"]
        steps.append(
            {
                "step_id": number,
                "thought": reply.content or "",
                "tool_calls": [call_object(call) for call in reply.calls],
                "next_observation": results if len(results) > 1 else "".join(results),
                "user_input": "\n".join(m.content or "" for m in after if m.role == "user"),
            }
        )
    return steps
