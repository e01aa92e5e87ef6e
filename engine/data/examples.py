"""Write a solution's steps as rows or pairs, with the format and the prompter that inference uses."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from engine.core.calls import flaw
from engine.core.literals import dump, encodable
from engine.core.model import Call, Message, Request, assistant
from engine.core.tools import Code, ToolSpec, unwrapped
from engine.core.trajectory import INVENTED_NAME, Trajectory, TreeRow
from engine.data.rows import Pair, Row, digest
from engine.data.solutions import Dropped, Solution, Turn
from engine.formats.base import Format, left_open, read_reply, split_reasoning
from engine.formats.pack import Pack
from engine.models.text import Prompter
from engine.toolbench.conversations import conversation


def _numbered(solution: Solution) -> Iterator[tuple[str, Turn]]:
    name = "/".join(solution.place.split("/")[-2:])
    return ((encodable(f"{name}#{number}"), turn) for number, turn in enumerate(solution.turns, 1))


def _offered(solution: Solution, turn: Turn) -> tuple[ToolSpec, ...]:
    return tuple(tool for tool in solution.tools if tool.name not in turn.withheld)


def _tree(solution: Solution) -> str:
    return digest(solution.query, dump([tool.name for tool in solution.tools]))


class Branches:
    """The branches of a search. In one that is `wrong`, a branch has failed even if it ends in an answer."""

    def __init__(self, tree: Trajectory, *, wrong: bool) -> None:
        self._history = len(tree.history)
        self._children: dict[int | None, list[TreeRow]] = defaultdict(list)
        self._answers: set[int | None] = set()
        for row in reversed(tree.rows(None)):
            self._children[row.parent].insert(0, row)
            if not wrong and (row.code == Code.ANSWER or row.id in self._answers):
                self._answers |= {row.id, row.parent}

    def failed_after(self, history: tuple[Message, ...], said: Collection[str | None]) -> Iterator[Message]:
        """The replies that failed after the same calls and results, each cut to its first call.

        A reply that the search made and never went on from has not failed. `said` has the user's later turns.
        """
        points: list[int | None] = [None]
        for message in [message for message in history if message.role != "system"][self._history + 1 :]:
            rows = (row for point in points for row, _ in self._next(point))
            if message.answers:
                points = [row.id for row in rows if _gave(row, message)]
            elif message.role == "user" and message.content in said:
                points = [row.id for row in rows if row.user == message.content]
        for row, reply in (found for point in points for found in self._next(point)):
            if row.id not in self._answers and (row.end, row.code) != ("left", Code.OK):
                yield reply

    def _next(self, point: int | None, thoughts: tuple[str | None, ...] = ()) -> Iterator[tuple[TreeRow, Message]]:
        """The calls that follow a point, each with the thoughts before it. A malformed reply is no thought."""
        for row in self._children[point]:
            if row.name is not None:
                thought = "\n".join(filter(None, (*thoughts, row.thought))) or None
                yield row, assistant(thought, Call(row.name, row.arguments or ""))
            else:
                yield from self._next(row.id, () if row.code else (*thoughts, row.thought))


def _gave(row: TreeRow, result: Message) -> bool:
    assert result.answers
    made = Call(INVENTED_NAME if result.answers.name == INVENTED_NAME else str(row.name), row.arguments or "")
    return same_call(made, result.answers) and result.content in (row.observation, unwrapped(row.observation or ""))


def same_call(one: Call, other: Call) -> bool:
    try:
        return one.name == other.name and one.values() == other.values()
    except ValueError:
        return (one.name, one.arguments) == (other.name, other.arguments)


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
            if reason := self._unfit(turn.reply, _offered(solution, turn)):
                yield Dropped(place, reason)
            else:
                prompt = self._prompt(solution, turn, messages)
                yield Row(id=place, tree=_tree(solution), prompt=prompt, reply=self._text(turn.reply))

    def pairs(self, solution: Solution, trees: Sequence[Branches]) -> Iterator[Pair | Dropped]:
        """The shared prompt has no hint, which would name the failed step."""
        said = {node.user for node in solution.tree.nodes} if solution.tree else set()
        for place, turn in _numbered(solution):
            failed: list[Message] = []
            for reply in (reply for tree in trees for reply in tree.failed_after(turn.history, said)):
                if not any(same_call(reply.calls[0], call) for known in (turn.reply, *failed) for call in known.calls):
                    failed.append(reply)
            for number, reply in enumerate(failed, 1):
                # The tree keeps no reasoning with the failed step.
                good = replace(turn.reply, reasoning=None)
                if reason := self._unfit(good, _offered(solution, turn)) or self._unwritable(reply, solution.tools):
                    yield Dropped(f"{place}.{number}", reason)
                    continue
                # A thought on one side alone would be the easiest difference to learn.
                if not (good.content and reply.content):
                    reply = replace(reply, content=good.content)
                yield Pair(
                    id=f"{place}.{number}",
                    tree=_tree(solution),
                    prompt=self._prompt(solution, turn, turn.history),
                    chosen=self._text(good),
                    rejected=self._text(reply),
                )

    def conversations(self, solution: Solution) -> Iterator[dict[str, Any] | Dropped]:
        """ToolBench's rows, which keep every call and every hint. The format must be toolllama."""
        for place, turn in _numbered(solution):
            if len(turn.reply.calls) != 1:
                yield Dropped(place, f"the reply makes {'several calls' if turn.reply.calls else 'no call'}")
                continue
            opening = self._format.render(Request(turn.history[:1], _offered(solution, turn)))
            system = opening.removeprefix("System: ").rpartition("\nAssistant:")[0]
            yield conversation(solution.query, system, (*turn.history[1:], turn.reply))

    def _prompt(self, solution: Solution, turn: Turn, messages: tuple[Message, ...]) -> str:
        return self._prompter.prompt(Request(messages, _offered(solution, turn), self._shown))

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
