"""The search tree, and the trajectory that stores it. A node holds one reply and its results.

A history is a walk over parent links and is never stored, so a trajectory grows with its nodes alone.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import zip_longest
from typing import Any, Literal

from pydantic import TypeAdapter

from engine.core.calls import answering, final_answer, without_finish
from engine.core.literals import dump, encodable
from engine.core.model import Call, Message, Tokens, Usage, assistant
from engine.core.tools import FINISH, PASSED_ON, Change, Code, Effect, Observation, ToolSpec, unwrapped

MARKER, VERSION = "toolgrove_trajectory", 1
INVENTED_NAME = "invalid_hallucination_function_name"
#: A branch that ends in one of these ways is a dead end. `pruned` is for a strategy's own reason.
DEAD_ENDS = ("gave_up", "depth", "loop", "overflow", "pruned")


@dataclass(frozen=True, slots=True, kw_only=True)
class Score:
    """Each check is None where the case expects nothing of it.

    `solved` needs the answer and the state to be right. Only a case that expects neither is solved by its
    steps, since a longer way to the right end is still a solution. `step_ratio` is calls made over calls expected.
    `reason` says what is wrong. A scorer gives that and the `value`, and decides `solved`.
    """

    solved: bool | None = None
    answer: bool | None = None
    state: bool | None = None
    steps: bool | None = None
    step_ratio: float | None = None
    value: float | None = None
    reason: str | None = None


@dataclass(eq=False, slots=True)
class Node:
    """One reply of the model, with one of `results` for each of its calls. The root has no reply.

    `messages` are the node's share of the history, and `changes` its calls that were more than reads. `hint` asked for
    a reply unlike the siblings', and no later request sees it. `fault` is why a reply without calls was of no use.
    `depth` counts a thought as one level and a call as two, as ToolBench does. `end` is why a branch ends here:
    `answer`, one of `DEAD_ENDS`, the budget that ran out, or `left` if the search went on elsewhere. `cut` says
    that the token limit ended the reply. `user` is what the user said to this answer: the branch then goes on, with
    the tools that are named in `new_tools`.
    """

    parent: "Node | None" = field(default=None, repr=False)
    messages: tuple[Message, ...] = ()
    reply: Message | None = None
    results: tuple[Observation, ...] = ()
    changes: tuple[Change, ...] = ()
    hint: Message | None = None
    fault: Observation | None = None
    children: list["Node"] = field(default_factory=list, repr=False)
    depth: int = 0
    visit: int = 0
    score: float | None = None
    end: str | None = None
    cut: bool = False
    usage: Usage | None = None
    tokens: Tokens | None = None
    model_seconds: float | None = None
    tool_seconds: float | None = None
    user: str | None = None
    new_tools: tuple[str, ...] = ()

    @property
    def code(self) -> Code | None:
        """How the step ended."""
        last = self.results[-1] if self.results else self.fault
        return last.code if last else None

    @property
    def pruned(self) -> bool:
        return self.end in DEAD_ENDS

    @property
    def calls(self) -> list[tuple[Call, Observation]]:
        """Each call with its result."""
        return list(zip(self.reply.calls if self.reply else (), self.results, strict=True))

    @property
    def finish(self) -> Call:
        """The `Finish` of an ending. Where calls for the caller to run are the answer, it lists them as JSON."""
        if (last := self.calls[-1][0]).name == FINISH:
            return last
        calls = [call for call, result in self.calls if result.text == PASSED_ON.text]
        return answering(dump([{"name": call.name, "arguments": call.values_or_empty()} for call in calls]))

    def this_turn(self) -> list["Node"]:
        """The steps to this one, since the user last spoke before it."""
        path = self.path()
        return path[1 + max((place for place, node in enumerate(path[:-1]) if node.user is not None), default=0) :]

    def adopt(self, child: "Node") -> "Node":
        assert child.reply
        child.parent, child.depth = self, self.depth + (child.reply.content is not None) + 2 * len(child.reply.calls)
        self.children.append(child)
        return child

    def path(self) -> list["Node"]:
        """The nodes from the root to this one."""
        nodes = [self]
        while nodes[-1].parent:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]

    def address(self) -> tuple[int, ...]:
        return tuple(node.parent.children.index(node) for node in self.path() if node.parent)

    def history(self) -> tuple[Message, ...]:
        return tuple(message for node in self.path() for message in node.messages)

    def state(self) -> tuple[Change, ...]:
        """All that was changed on the way to here."""
        return tuple(change for node in self.path() for change in node.changes)

    def token_ids(self) -> tuple[int, ...]:
        """The ids of this step's whole prompt and of its reply, if the run kept them."""
        ids: tuple[int, ...] = ()
        for tokens in filter(None, (node.tokens for node in self.path())):
            ids = ids[: tokens.shared] + tokens.prompt + tokens.reply
        return ids

    def walk(self) -> Iterator["Node"]:
        """This node and all below it, parents first."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.children))


def messages_of(node: Node, protocol: str, compat: bool) -> tuple[Message, ...]:
    """A step as the model sees it in later requests. With `compat`, an invented name is hidden from it."""
    assert node.reply
    if not node.results:
        return (node.reply, Message("user", node.fault.text)) if node.fault else (node.reply,)
    calls = [replace(c, name=INVENTED_NAME) if compat and r.code == Code.UNKNOWN_TOOL else c for c, r in node.calls]
    texts = (unwrapped(result.text) if protocol == "own" else result.text for result in node.results)
    answers = [Message("tool", text, answers=call) for call, text in zip(calls, texts, strict=True)]
    if node.user is None:
        return replace(node.reply, calls=tuple(calls)), *answers
    steps = (replace(node.reply, calls=tuple(calls[:-1])), *answers[:-1]) if calls[:-1] else ()
    told = assistant(None, calls[-1]) if steps else node.reply
    return *steps, without_finish(told) if protocol == "own" else told, Message("user", node.user)


@dataclass(eq=False, slots=True, kw_only=True)
class Trajectory:
    """One search for the answer to one query. `nodes` are in the order in which they were made, from the root.

    `chosen` ends the path that is judged and learned from: the answer, or else an attempt that gave up. `expected` has
    what the task demanded, `search` the limits and the width of the search, and `sources` where each called tool
    leads. `system` and `history` are the task's own, and `state` is the final state as JSON data, so that the
    trajectory can be scored again. One that is imported from ToolBench's files has only the `counts` that those tell.
    """

    query_id: str = ""
    query: str
    system: str = ""
    history: tuple[Message, ...] = ()
    expected: dict[str, Any] = field(default_factory=dict)
    method: str = ""
    search: dict[str, Any] = field(default_factory=dict)
    protocol: str = "finish"
    compat: bool = False
    tools: tuple[ToolSpec, ...] = ()
    sources: dict[str, Any] = field(default_factory=dict)
    nodes: list[Node]
    chosen: Node | None = None
    stop: str | None = None
    counts: dict[str, int] = field(default_factory=dict)
    seconds: float | None = None
    state: Any = None
    solved: bool | None = None
    score: Score | None = None

    @property
    def root(self) -> Node:
        return self.nodes[0]

    @property
    def answer(self) -> Node | None:
        return self.chosen if self.chosen and self.chosen.code == Code.ANSWER else None

    @property
    def final_answer(self) -> str | None:
        return encodable(final_answer(self.answer.finish)) if self.answer else None

    def main_path(self) -> list[Node]:
        """The steps to `chosen`. Without one it is the longest path of the last turn, and of several the first."""
        start = next((node for node in reversed(self.nodes) if node.user is not None), self.root)
        end = self.chosen or max(start.walk(), key=lambda node: node.depth - sum(len(n.results) for n in node.path()))
        return end.path()[1:]

    def turns(self) -> list[list[Node]]:
        """The steps of the main path, with one list for each turn of the user's."""
        turns: list[list[Node]] = [[]]
        for node in self.main_path():
            turns[-1].append(node)
            turns += [[]] if node.user is not None else []
        return turns

    def encode(self) -> bytes:
        """The stored form. What follows from the rest is left out, and a node names its parent by its place."""
        places: dict[Node | None, int] = {node: place for place, node in enumerate(self.nodes)}
        bare = [replace(node, parent=None, children=[], changes=(), messages=(), depth=0) for node in self.nodes]
        bare[0].messages = self.root.messages
        fields = _adapter().dump_python(replace(self, nodes=bare, chosen=None), exclude_defaults=True)
        for node, stored in zip(self.nodes, fields["nodes"], strict=True):
            stored["parent"] = places.get(node.parent)
        return json.dumps({MARKER: VERSION, **fields, "chosen": places.get(self.chosen)}, default=repr).encode()

    @staticmethod
    def decode(fields: dict[str, Any]) -> "Trajectory":
        """From the stored form's JSON object. Raises what walking JSON of another shape raises."""
        if fields[MARKER] != VERSION:
            raise ValueError(f"format {fields[MARKER]} needs a later release")
        parents = [node.pop("parent") for node in fields["nodes"]]
        trajectory = _adapter().validate_python(fields | {"chosen": None})
        nodes = trajectory.nodes
        for place, node in enumerate(nodes[1:], 1):
            nodes[range(place)[parents[place]]].adopt(node)
            node.messages = messages_of(node, trajectory.protocol, trajectory.compat)
        trajectory.chosen = None if fields["chosen"] is None else nodes[fields["chosen"]]
        return trajectory

    def rows(self, end: Node | None) -> list["TreeRow"]:
        """The tree as the pages draw it, with the path to `end` marked as chosen."""
        rows: list[TreeRow] = []
        last: dict[Node | None, int] = {}
        marked = set(end.path()) if end else set()
        for node in self.nodes[1:]:
            rows += rows_of(node, len(rows), last.get(node.parent), chosen=node in marked)
            last[node] = len(rows) - 1
        return rows


_adapter = cache(lambda: TypeAdapter(Trajectory))


@dataclass(slots=True, kw_only=True)
class TreeRow:
    """One call, or a reply without one. A reply's thought, score, tokens and times are on its first row.

    `id` is the row's place in the list, and `parent` that of an earlier row, or null below the query. `arguments` are
    as the model wrote them, and `code` is an answer file's `observation_code`. `pruned` says that the path ends here
    without an answer, and `end` why it ends. `chosen` marks the path to the answer. `user` is what the user said to
    this row's answer. `score` is what the search made of the step, or in a tree of `rl` the reward expected after it.
    `cut` says that the token limit ended the reply. An `irreversible` call cannot be undone, and one that is `in_doubt`
    may or may not have taken effect. The tokens are null if the model did not report them. A step that is not
    done has `retry` once a request has failed and is being tried again.
    """

    id: int
    parent: int | None
    state: Literal["thinking", "calling", "done"] = "done"
    reasoning: str | None = None
    thought: str | None = None
    name: str | None = None
    arguments: str | None = None
    observation: str | None = None
    code: int | None = None
    simulated: bool = False
    irreversible: bool = False
    in_doubt: bool = False
    cut: bool = False
    pruned: bool = False
    end: str | None = None
    chosen: bool = False
    score: float | None = None
    model_seconds: float | None = None
    tool_seconds: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    user: str | None = None
    retry: str | None = None


def rows_of(node: Node, first: int, parent: int | None, *, chosen: bool = False) -> list[TreeRow]:
    """The rows of a node, numbered from `first`. A call that is still running has no result yet."""
    assert node.reply
    rows: list[TreeRow] = []
    for call, result in zip_longest(node.reply.calls, node.results or [node.fault]):
        rows.append(
            row := TreeRow(id=first + len(rows), parent=first + len(rows) - 1 if rows else parent, chosen=chosen)
        )
        if call:
            row.name, row.arguments = call.name, call.arguments
        if result:
            row.observation, row.code, row.simulated = result.text, int(result.code), result.simulated
            row.irreversible = result.effect == Effect.IRREVERSIBLE
            row.in_doubt = row.irreversible and result.code.doubtful
    head, tail = rows[0], rows[-1]
    tail.pruned, tail.end, tail.user, tail.cut = node.pruned, node.end, node.user, node.cut
    head.reasoning, head.thought = node.reply.reasoning, node.reply.content
    # JSON has no infinity, which a strategy of the user's may give.
    head.score = node.score if math.isfinite(node.score or 0) else None
    head.model_seconds, head.tool_seconds = node.model_seconds, node.tool_seconds
    if (usage := node.usage) and usage != Usage():
        head.prompt_tokens, head.cached_tokens, head.completion_tokens = usage.prompt, usage.cached, usage.completion
    return rows
