"""The model's own chat template."""

from collections.abc import Sequence
from dataclasses import replace

from engine.core.errors import InputError
from engine.core.literals import dump
from engine.core.messages import Call, Message
from engine.core.model import Completion, Request
from engine.core.tools import ToolSpec
from engine.formats.base import FormatOptions
from engine.formats.dialects import parse_calls
from engine.formats.grammar import Rules
from engine.formats.pack import Pack, fill
from engine.formats.probing import NoTools, learn, written
from engine.formats.reasoning import THINK, after_block, left_open, markers_of, split_reasoning
from engine.formats.turns import alternating, one_call_each, with_system, without_system

_EXAMPLE = Call("function_name", '{"parameter": "value"}')


class Native:
    """Raises `NoTools` or `InputError` for a template that cannot serve."""

    def __init__(self, pack: Pack, options: FormatOptions) -> None:
        if options.template is None:
            raise NoTools("the native format needs a model with a chat template; give --model_path")
        self._pack = pack
        self._template = options.template
        self._max_calls = options.max_calls
        self._markers = markers_of(options.template.source) or THINK
        self.habits = learn(options.template)
        self.stop = self.habits.stop

    def render(self, request: Request) -> str:
        """The conversation goes to the template as it is, but for what the template would refuse or lose."""
        habits, turns = self.habits, request.turns()
        tools = [tool.wrapped() for tool in request.tools] or None
        if tools and not habits.lists_tools:
            functions, call = "\n".join(map(dump, tools)), habits.dialect.write([_EXAMPLE])
            turns = with_system(turns, fill(self._pack.native_tools, functions=functions, call=call))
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
        return prompt + habits.answer_cue if request.choices else prompt

    def supervise(self, reply: Message, previous: Message | None = None) -> str:
        begun, text = written(self._template, self.habits, reply)
        if text.startswith(begun) and split_reasoning(text)[1] is not None:
            return text.removeprefix(begun)
        # This template writes a past turn otherwise than it cues a new one.
        rest = after_block(written(self._template, self.habits, replace(reply, reasoning=None))[1])
        return f"{reply.reasoning or ''}{self._markers.close}{rest}" if left_open(begun) else rest

    def parse(self, text: str, tools: Sequence[ToolSpec] = ()) -> Completion:
        return parse_calls(text, tools, self.habits.dialect)

    def lead(self, text: str) -> str:
        return self.habits.dialect.lead(text)

    def grammar(self, request: Request, lead: str = "") -> str | None:
        rules = Rules(self._template)
        calls = self.habits.dialect.rule(rules, request.tools, self._max_calls)
        return calls and rules.grammar(rf"/\n{{1,2}}/? {calls}")
