"""Write a solution's steps as rows or pairs, with the format and the prompter that inference uses."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from engine.core.calls import flaw
from engine.core.errors import InputError, one_line
from engine.core.literals import dump, encodable
from engine.core.model import Call, Message, Request, assistant
from engine.core.tools import FINISH, Code, ToolSpec, unwrapped
from engine.core.trajectory import INVENTED_NAME, Trajectory, TreeRow
from engine.data.rows import Header, Pair, Row, digest
from engine.data.solutions import Dropped, Remark, Solution, Turn
from engine.formats.base import left_open, read_reply, split_reasoning
from engine.formats.native import TOOL
from engine.formats.pack import Pack
from engine.models.plan import ModelPlan
from engine.models.text import Prompter
from engine.toolbench.conversations import conversation

Item = Row | Pair | dict[str, Any] | Dropped | Remark
_NO_ROOM = "the format cannot hold the reply's calls"


def numbered(solution: Solution) -> Iterator[tuple[str, Turn]]:
    name = "/".join(solution.place.split("/")[-2:]) if solution.query_id else solution.place
    return ((encodable(f"{name}#{number}"), turn) for number, turn in enumerate(solution.turns, 1))


def offered(solution: Solution, turn: Turn) -> tuple[ToolSpec, ...]:
    return tuple(tool for tool in solution.tools if tool.name not in turn.withheld)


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


class Steps(ABC):
    """Chooses the steps that are fit to learn from. A subclass writes them."""

    def __init__(self, pack: Pack) -> None:
        self._pack, self._shown = pack, pack.exchanges()

    def rows(self, solution: Solution, *, hints: bool) -> Iterator[Item]:
        yield from solution.left_out
        for place, turn in numbered(solution):
            messages = (*turn.history, turn.hint) if hints and turn.hint else turn.history
            request = Request(messages, offered(solution, turn), self._shown)
            if reason := self._unfit(turn.reply, request.tools):
                yield Dropped(place, reason)
            else:
                yield from self._write(place, solution, request, self._pack.written(turn.reply))

    def pairs(self, solution: Solution, trees: Sequence[Branches]) -> Iterator[Item]:
        """The shared prompt has no hint, which would name the failed step."""
        said = {node.user for node in solution.tree.nodes} if solution.tree else set()
        yield from solution.left_out
        for place, turn in numbered(solution):
            request = Request(turn.history, offered(solution, turn), self._shown)
            both = [(turn.reply, turn.rejected)] if turn.rejected else _failures(turn, trees, said)
            for number, (good, bad) in enumerate(both, 1):
                if reason := self._unfit(good, request.tools) or self._unwritable(bad, solution.tools):
                    yield Dropped(f"{place}.{number}", reason)
                else:
                    yield from self._write(
                        f"{place}.{number}", solution, request, *map(self._pack.written, (good, bad))
                    )

    def _unfit(self, reply: Message, tools: Sequence[ToolSpec]) -> str | None:
        if not reply.calls:
            return "the reply makes no call"
        written = self._pack.written(reply).calls
        if self._pack.own and len(written) > 1 and any(call.name == FINISH for call in written):
            return "the reply calls Finish beside other functions"
        return flaw(reply.calls, tools) or flaw(written, tools) or self._unwritable(reply, tools)

    @abstractmethod
    def _unwritable(self, reply: Message, tools: Sequence[ToolSpec]) -> str | None:
        """Why the file cannot hold this reply, if it cannot."""

    @abstractmethod
    def _write(self, place: str, solution: Solution, request: Request, *replies: Message) -> Iterator[Item]:
        """A row for one reply, or a pair for the chosen and the rejected one."""


def _failures(turn: Turn, trees: Sequence[Branches], said: Collection[str | None]) -> list[tuple[Message, Message]]:
    """The turn's reply beside each other reply that failed in its place."""
    failed: list[Message] = []
    for reply in (reply for tree in trees for reply in tree.failed_after(turn.history, said)):
        if not any(same_call(reply.calls[0], call) for known in (turn.reply, *failed) for call in known.calls):
            failed.append(reply)
    # The tree keeps no reasoning with the failed step.
    good = replace(turn.reply, reasoning=None)
    # A thought on one side alone would be the easiest difference to learn.
    return [(good, bad if good.content and bad.content else replace(bad, content=good.content)) for bad in failed]


class Examples(Steps):
    """`tree` depends on the query and its tools alone, so that its repeats stay on one side of a split."""

    def __init__(self, plan: ModelPlan, kind: str) -> None:
        super().__init__(plan.pack)
        tokenizer = plan.tokenizer()
        template = tokenizer.hf.chat_template if tokenizer and plan.format in ("xlam", "native") else None
        fields = {"kind": kind, "format": plan.format, "pack": plan.pack, "today": plan.settings.today}
        self.header = Header.model_validate(fields | {"template": digest(str(template)) if template else None})
        self._format, special = plan.build_format(tokenizer), tokenizer.special_tokens if tokenizer else []
        self._prompter = Prompter(self._format, special)
        self._opened = left_open(self._format.render(Request((Message("user", "Hello."),), (TOOL,))))
        self._control = (*special, *self._format.stop)
        # A reply is written once to check it, and once to keep it.
        self._text = lru_cache(4)(lambda reply: encodable(self._format.supervise(reply)))

    def conversations(self, solution: Solution) -> Iterator[Item]:
        """ToolBench's rows, which keep every call and every hint. The format must be toolllama."""
        for place, turn in numbered(solution):
            if len(turn.reply.calls) != 1:
                yield Dropped(place, f"the reply makes {'several calls' if turn.reply.calls else 'no call'}")
                continue
            opening = self._format.render(Request(turn.history[:1], offered(solution, turn)))
            system = opening.removeprefix("System: ").rpartition("\nAssistant:")[0]
            yield conversation(solution.query, system, (*turn.history[1:], turn.reply))

    def _write(self, place: str, solution: Solution, request: Request, *replies: Message) -> Iterator[Item]:
        try:
            prompt = self._prompter.prompt(request)
        except InputError as error:
            yield Dropped(place, "the chat template refuses the conversation", one_line(error))
            return
        # The steps of one conversation can be separate records of a data set, each with the tools that it had so far.
        tree = digest(solution.query, dump([tool.name for tool in solution.tools if solution.query_id]))
        texts = list(map(self._text, replies))
        if len(texts) == 1:
            yield Row(id=place, tree=tree, prompt=prompt, reply=texts[0])
        elif texts[0] != texts[1]:
            yield Pair(id=place, tree=tree, prompt=prompt, chosen=texts[0], rejected=texts[1])
        else:
            yield Dropped(place, "the format writes both replies alike")
            return
        good = replies[0]
        if good.reasoning and self._text(replace(good, reasoning=None)) == texts[0]:
            yield Remark(place, "the format has no place for the reply's reasoning")
        if good.calls and (good.content or "").strip() and self._text(replace(good, content=None)) == texts[0]:
            yield Remark(place, "the format has no place for the text beside the reply's calls")

    def _unwritable(self, reply: Message, tools: Sequence[ToolSpec]) -> str | None:
        """A model must be able to write the text to its end, and the format must read the same calls back."""
        parts = (reply.content or "", reply.reasoning or "", *(call.name + call.arguments for call in reply.calls))
        if any(token in part for token in self._control for part in parts):
            return "the reply spells a control token"
        written = self._pack.written(reply)
        try:
            text, calls = self._text(written), written.calls
        except ValueError:
            return _NO_ROOM
        text = text if split_reasoning(self._opened + text)[1] is None else self._opened + text
        completion = read_reply(self._format, text, tools or (tools if calls else None))
        read = completion.message.calls
        if len(read) != len(calls) or not all(map(same_call, read, calls)):
            return _NO_ROOM
        return "the format takes the answer for a call" if completion.problem and reply.calls and not calls else None
