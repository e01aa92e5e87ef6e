"""The paths to learn from: those of finished searches, and a suite's reference solutions."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from engine.core.calls import finish
from engine.core.concurrency import run_to_end
from engine.core.errors import InputError, expecting, one_line
from engine.core.folder import StorageError
from engine.core.model import Call, Message
from engine.core.task import Conversation
from engine.core.tools import FINISH, GIVE_UP, Code, ToolSpec, clipped
from engine.core.trajectory import Trajectory, messages_of
from engine.evaluation.stats import outcome
from engine.formats.pack import Pack
from engine.inference.plan import Plan
from engine.inference.reading import find_runs
from engine.inference.run_folder import RunFolder
from engine.inference.sources import named_bindings
from engine.inference.tasks import suite_tasks
from engine.tasks.scorers import apply_scorer
from engine.tasks.suite import Scorer, load_suite, worked
from engine.toolbench.answers import answer_name, histories
from engine.toolbench.converted import convert
from engine.toolbench.verdict_files import Votes, read_results, read_votes, step_texts
from engine.toolbench.wording import reword_hint, reword_opening, reword_tools

DEFAULT_METHOD = "DFS_woFilter_w2"


@dataclass(frozen=True, slots=True)
class Dropped:
    """A row, a pair or a whole tree that is left out. `reason` is one of a few texts, and `detail` may add to it."""

    place: str
    reason: str
    detail: str = ""
    tree: bool = False


@dataclass(frozen=True, slots=True)
class Remark:
    """Something that the user should know about a reply that is kept."""

    place: str
    text: str


@dataclass(frozen=True, slots=True)
class Turn:
    """A reply, after its `history` and the `hint` that the search added for this reply alone."""

    history: tuple[Message, ...]
    reply: Message
    hint: Message | None = None
    #: The names of the tools that only a later turn of the user's brings.
    withheld: frozenset[str] = frozenset()
    #: The places among the reply's calls of those that were turned away, and so did nothing.
    refused: frozenset[int] = frozenset()
    #: The worse reply of a preference that a data set gives.
    rejected: Message | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Solution:
    """`passed` is a scorer's or a judge's word, where there is one. `tree` is the search that found it, if one did.

    A data set's conversation has no `query_id`. Its `query` is its system text and the user's first turn.
    """

    place: str
    query_id: str
    query: str
    tools: tuple[ToolSpec, ...]
    turns: tuple[Turn, ...]
    passed: bool | None
    tree: Trajectory | None = None
    #: The replies of a data set's conversation that are not among the `turns`, though it meant them to be learned.
    left_out: tuple[Dropped, ...] = ()

    @property
    def answered(self) -> bool:
        if self.tree and self.tree.answer:
            return True
        last = self.turns[-1].reply.calls if self.turns else ()
        return bool(last) and last[-1].name == FINISH and finish(last[-1], salvage=True).code == Code.ANSWER


def as_searched(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Number the calls as a search does, and join a reply of thought alone to the reply that follows it."""
    joined: list[Message] = []
    unanswered: list[Call] = []
    count = 0
    for message in messages:
        if message.role == "tool":
            message = replace(message, answers=unanswered.pop(0))
        elif message.role == "assistant":
            unanswered = [replace(call, id=f"call{count + i:05}") for i, call in enumerate(message.calls, 1)]
            count += len(unanswered)
            thought = joined.pop().content if joined and joined[-1].role == "assistant" else None
            content = "\n".join(filter(None, (thought, message.content))) or None
            message = replace(message, content=content, calls=tuple(unanswered))
        joined.append(message)
    return tuple(joined)


class TreeFolder:
    """The trajectories in one folder, read one at a time. `settings` are empty for a folder of ToolBench's."""

    def __init__(
        self, location: str, method: str | None = None, pass_rate_file: str | None = None, scorer: Scorer | None = None
    ) -> None:
        self._scorer = scorer
        runs, folder = find_runs(location, method or DEFAULT_METHOD), RunFolder(location)
        self.name, self.settings = folder.name, runs[0].settings if runs else {}
        self.protocol: str = self.settings.get("protocol", "finish")
        # A model from the hub is known by its name and commit.
        hub_name, at, _ = str(self.settings.get("model")).partition("@")
        self.model_path: str | None = folder.load(folder.MANIFEST).get("model_path")
        self.model_path = self.model_path or (hub_name if at and self.settings["format"] else None)
        method = method or self.settings.get("method") or DEFAULT_METHOD
        # `CoT@1` is not `CoT@10`.
        self._runs = [run for run in runs if run.files and re.search(rf"{re.escape(method)}(?!\d)", run.method)]
        if not self._runs:
            raise InputError(f"{self.name}: there is no answer file with {method} in its name; see --method")
        self._votes = _read_verdicts(pass_rate_file) if pass_rate_file else {}
        if pass_rate_file and not any(self._votes.keys() & run.files.keys() for run in self._runs):
            raise InputError(f"{pass_rate_file}: none of its queries has an answer in {self.name}")

    def solutions(self, pack: Pack | None, query_id: str | None = None) -> Iterator[Solution | Dropped]:
        """Of every query or of one, in the `pack`'s words. Without a pack, all is exactly as recorded."""
        for run in self._runs:
            for key in run.files if query_id is None else run.files.keys() & {query_id}:
                place = f"{self.name}/{answer_name(key, run.method)}"
                try:
                    tree = run.trajectory(key)
                except StorageError:
                    raise
                except InputError as error:
                    yield Dropped(
                        place, "the file cannot be read", one_line(error).removeprefix(f"{place}: "), tree=True
                    )
                    continue
                if self._scorer:
                    try:
                        run_to_end(apply_scorer(self._scorer, tree))
                    except Exception as error:
                        yield Dropped(place, "the scorer failed", one_line(error), tree=True)
                        continue
                tools = reword_tools(tree.tools, pack) if pack else tree.tools
                turns, passed = tuple(_turns(tree, pack)), self._passed(tree)
                yield Solution(
                    place=place, query=tree.query, tools=tools, turns=turns, passed=passed, query_id=key, tree=tree
                )

    def _passed(self, tree: Trajectory) -> bool | None:
        """A verdict counts only if it is about this answer, and not about that of another run."""
        if votes := self._votes.get(tree.query_id):
            current = votes.final_step in (None, step_texts(convert(tree))[1])
            return outcome(votes) == "solved" if current and outcome(votes) not in ("failed", "judge_error") else None
        return tree.solved


def _read_verdicts(path: str) -> dict[str, Votes]:
    votes = {}
    for key, entry in read_results(path).items():
        with expecting(f"{path}: query {key}", "a pass-rate result"):
            votes[key] = read_votes(entry)
    return votes


def system_of(tree: Trajectory) -> str:
    """The pack's part of the system text, without the task's own."""
    text = "".join(message.content or "" for message in tree.root.messages if message.role == "system")
    return text.removesuffix(tree.system).removesuffix("\n") if tree.system else text


def _turns(tree: Trajectory, pack: Pack | None) -> Iterator[Turn]:
    """A thought that the next reply went on from is part of that reply, and passes its hint on."""
    if not (tree.chosen and pack):
        yield from (Turn(tuple(before), reply) for *before, reply in (histories(tree.chosen) if tree.chosen else ()))
        return
    messages, hint = list(reword_opening(system_of(tree), tree.query, pack, tree.system, tree.history)), None
    withheld = frozenset(name for node in tree.nodes for name in node.new_tools)
    for node in tree.main_path():
        (reply, *after), hint = node.messages, node.hint or hint
        reply = reply if node.user is None else node.reply or reply
        *before, joined = as_searched((*messages, reply))
        if reply.calls or after or node is tree.chosen:
            refused = frozenset(place for place, result in enumerate(node.results) if result.code.refused)
            yield Turn(tuple(before), joined, hint and reword_hint(hint, before[-1], pack), withheld, refused)
            hint = None
        if node.user is not None:
            messages += messages_of(node, pack.protocol, tree.compat)
            withheld -= set(node.new_tools)
            continue
        results = (pack.result(result.text) for result in node.results)
        messages += [reply, *(replace(each, content=next(results)) if each.answers else each for each in after)]


def reference_solutions(plan: Plan) -> Iterator[Solution | Dropped]:
    """The tools, the opening and the observations are those that a search of the same case has."""
    assert plan.suite
    suite, pack, limit = load_suite(plan.suite), plan.pack, plan.settings.max_observation_length
    for task in suite_tasks(plan, named_bindings(plan)):
        if task.case.steps is None:
            yield Dropped(task.id, "the case has no reference solution", tree=True)
            continue
        if suite.live or task.conversation != Conversation():
            yield Dropped(task.id, "a conversation or a live service has to be searched: preprocess a run", tree=True)
            continue
        shown = {"examples": [run_to_end(worked(suite, task.case))], "protocol": "finish"}
        (exchange,) = pack.model_copy(update=shown).exchanges()
        steps = [
            replace(m, content=pack.result(clipped(m.content or "", limit))) if m.answers else m for m in exchange[1:]
        ]
        gives_up = steps[-1].calls[0].values()["return_type"] == GIVE_UP
        messages = as_searched((*pack.opening(task.query, task.overview), *steps))
        solution = Solution(
            place=task.id,
            query_id=task.id,
            query=task.query,
            tools=pack.offer([binding.spec for binding in task.bindings], dead_ends=gives_up),
            turns=tuple(Turn(messages[:i], m) for i, m in enumerate(messages) if m.role == "assistant"),
            passed=None,
        )
        yield replace(solution, passed=solution.answered)
