"""ToolLLaMA: `Role: text` turns, and replies of Thought, Action and Action Input lines."""

import re
from collections.abc import Sequence

from engine.core.literals import literal_end
from engine.core.model import Call, Completion, Message, Request, assistant
from engine.core.tools import ToolSpec
from engine.formats import grammar
from engine.formats.base import Format, malformed

_ROLES = {"system": "System", "user": "User", "tool": "Function"}
_ACTION = re.compile(r"^[ \t]*+Action:(.*)$", re.MULTILINE)
_INPUT = re.compile(r"^[ \t]*+Action Input:\s*+(?:```\w*\s*+)?", re.MULTILINE)


class ToolLlama(Format):
    stop = ("</s>", "\nFunction:", "\nObservation:")
    protocol = "finish"

    @property
    def _cue(self) -> str:
        """Training has a space after the colon, which upstream's inference leaves out."""
        return "Assistant:\n" if self.options.compat else "Assistant: \n"

    def render(self, request: Request) -> str:
        turns = request.turns()
        if request.tools and turns[0].role != "system":
            turns.insert(0, Message("system", ""))
        parts = []
        for index, message in enumerate(turns):
            previous = turns[index - 1] if index else None
            if message.role == "assistant":
                parts.append(("" if _is_thought(previous) else "Assistant: \n") + self.supervise(message, previous))
            else:
                text = message.content or ""
                text = self._system(text, request) if index == 0 and request.tools else text
                parts.append(f"{_ROLES[message.role]}: {text}")
        return "\n".join(parts) + "\n" + ("" if _is_thought(turns[-1]) else self._cue)

    def _system(self, text: str, request: Request) -> str:
        pack = self.pack
        if pack.toolllama_note_line is None:
            text = text.rstrip("\n") + "\n" + pack.toolllama_note
        else:
            lines = text.split("\n")
            lines[min(pack.toolllama_note_line, len(lines)) - 1] += pack.toolllama_note
            text = "\n".join(lines)
        return f"{text}\n{pack.toolllama_functions}{[tool.schema() for tool in request.tools]!r}"

    def supervise(self, reply: Message, previous: Message | None = None) -> str:
        if _is_thought(previous) and reply.calls and not reply.content:
            return _actions(reply)
        thought = "Thought: " + (reply.content or "").removeprefix("Thought: ")
        return f"{thought}\n{_actions(reply)}" if reply.calls else thought

    def parse(self, text: str, tools: Sequence[ToolSpec] = ()) -> Completion:
        """Only the first call counts: what follows it rests on a result that the model made up."""
        given, actions = _lines(text)
        if not given and not actions:
            return Completion(Message("assistant", text.strip().removeprefix("Thought:").strip()))
        if not actions or not actions[-1].group(1).strip():
            return malformed(text, "no `Action:` line names a function")
        if not given:
            return malformed(text, "the `Action Input:` line is missing")
        thought = text[: actions[-1].start()].strip().removeprefix("Thought:").strip() or None
        name = actions[-1].group(1).strip()
        try:
            call = Call(name, text[given.end() : literal_end(text, given.end())])
            call.values()
        except ValueError as error:
            broken = Call(name, text[given.end() :].strip())
            if not broken.arguments:
                return malformed(text, "the `Action Input:` line is empty")
            return Completion(assistant(thought, broken), problem=str(error))
        return Completion(assistant(thought, call))

    def lead(self, text: str) -> str:
        given, actions = _lines(text)
        end = actions[-1].start() if actions else given.start() if given else len(text)
        return text[:end].rstrip()

    def grammar(self, request: Request, lead: str = "") -> str:
        rules, indented = grammar.GrammarRules(None), self.pack.toolllama_indented
        calls = [
            grammar.quote(tool.name + "\nAction Input: ") + " " + rules.json_arguments(tool, indented=indented)
            for tool in request.tools
        ]
        thought = "" if lead else '"Thought:" thought'
        return rules.grammar(
            rf'{thought} "\nAction: " {grammar.either(calls)}', grammar.free_text("thought", r"[^\n]*", request)
        )


def _lines(text: str) -> tuple[re.Match[str] | None, list[re.Match[str]]]:
    """The first `Action Input:`, and each `Action:` before it."""
    given = _INPUT.search(text)
    return given, list(_ACTION.finditer(text, 0, given.start() if given else len(text)))


def _is_thought(message: Message | None) -> bool:
    """As in training, a reply without a call leaves its turn open, and the next reply continues it."""
    return message is not None and message.role == "assistant" and not message.calls


def _actions(reply: Message) -> str:
    return "\n".join(f"Action: {call.name}\nAction Input: {call.arguments}" for call in reply.calls)
