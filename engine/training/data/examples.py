"""Write a solution's steps as rows or pairs, with the format and the prompter that inference uses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from engine.core.literals import dump, encodable
from engine.core.messages import Message
from engine.core.model import Request
from engine.core.tools import ToolSpec
from engine.core.validation import flaw
from engine.formats.base import Format
from engine.formats.pack import Pack
from engine.formats.reasoning import left_open, read_reply, split_reasoning
from engine.models.text import Prompter
from engine.toolbench.conversations import conversation
from engine.training.data.rows import Pair, Row, digest
from engine.training.data.siblings import Branches, same_call
from engine.training.data.solutions import Dropped, Solution, Turn


class Examples:
    """`tree` depends on the query and its tools alone, so that its repeats stay on one side of a split."""

    def __init__(self, format: Format, pack: Pack, special_tokens: Sequence[str] = ()) -> None:
        self._format = format
        self._prompter = Prompter(format, special_tokens)
        self._pack = pack
        self._opened = left_open(format.render(Request((Message("user", "Hello."),))))
        self._shown = pack.exchanges()
        self._control = (*special_tokens, *format.stop)

    def rows(self, solution: Solution, *, hints: bool) -> Iterator[Row | Dropped]:
        for place, turn in _numbered(solution):
            messages = (*turn.history, turn.hint) if hints and turn.hint else turn.history
            if reason := self._unfit(turn.reply, solution.tools):
                yield Dropped(place, reason)
            else:
                prompt = self._prompt(solution, messages)
                yield Row(id=place, tree=_tree(solution), prompt=prompt, reply=self._text(turn.reply))

    def pairs(self, solution: Solution, trees: Sequence[Branches]) -> Iterator[Pair | Dropped]:
        """The shared prompt has no hint, which would name the failed step."""
        for place, turn in _numbered(solution):
            failed: list[Message] = []
            for reply in (reply for tree in trees for reply in tree.failed_after(turn.history)):
                if not any(same_call(reply.calls[0], call) for known in (turn.reply, *failed) for call in known.calls):
                    failed.append(reply)
            for number, reply in enumerate(failed, 1):
                # The tree keeps no reasoning with the failed step.
                good = replace(turn.reply, reasoning=None)
                if reason := self._unfit(good, solution.tools) or self._unwritable(reply, solution.tools):
                    yield Dropped(f"{place}.{number}", reason)
                    continue
                # A thought on one side alone would be the easiest difference to learn.
                if not (good.content and reply.content):
                    reply = replace(reply, content=good.content)
                yield Pair(
                    id=f"{place}.{number}",
                    tree=_tree(solution),
                    prompt=self._prompt(solution, turn.history),
                    chosen=self._text(good),
                    rejected=self._text(reply),
                )

    def conversations(self, solution: Solution) -> Iterator[dict[str, Any] | Dropped]:
        """ToolBench's rows, which keep every call and every hint. The format must be toolllama."""
        for place, turn in _numbered(solution):
            if len(turn.reply.calls) != 1:
                yield Dropped(place, f"the reply makes {'several calls' if turn.reply.calls else 'no call'}")
                continue
            opening = self._format.render(Request(turn.history[:1], solution.tools))
            system = opening.removeprefix("System: ").rpartition("\nAssistant:")[0]
            yield conversation(solution.query, system, (*turn.history[1:], turn.reply))

    def _prompt(self, solution: Solution, messages: tuple[Message, ...]) -> str:
        return self._prompter.prompt(Request(messages, solution.tools, self._shown))

    def _text(self, reply: Message) -> str:
        return encodable(self._format.supervise(self._pack.written(reply)))

    def _unfit(self, reply: Message, tools: Sequence[ToolSpec]) -> str | None:
        if not reply.calls:
            return "the reply makes no call"
        return (
            flaw(reply.calls, tools) or flaw(self._pack.written(reply).calls, tools) or self._unwritable(reply, tools)
        )

    def _unwritable(self, reply: Message, tools: Sequence[ToolSpec]) -> str | None:
        """A model must be able to write the text to its end, and the format must read the same calls back."""
        parts = (reply.content or "", reply.reasoning or "", *(call.name + call.arguments for call in reply.calls))
        if any(token in part for token in self._control for part in parts):
            return "the reply spells a control token"
        text, calls = self._text(reply), self._pack.written(reply).calls
        text = text if split_reasoning(self._opened + text)[1] is None else self._opened + text
        completion = read_reply(self._format, text, tools)
        read = completion.message.calls
        if len(read) != len(calls) or not all(map(same_call, read, calls)) or (completion.problem and not calls):
            return "the format cannot hold the reply's calls"
        return None


def _numbered(solution: Solution) -> Iterator[tuple[str, Turn]]:
    name = "/".join(solution.place.split("/")[-2:])
    return ((encodable(f"{name}#{number}"), turn) for number, turn in enumerate(solution.turns, 1))


def _tree(solution: Solution) -> str:
    return digest(solution.query, dump([tool.name for tool in solution.tools]))
