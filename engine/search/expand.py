"""The one step that every strategy is made of: ask the model at a node, run its calls, add a child."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from itertools import takewhile
from os.path import commonprefix

from engine.core.calls import answering, giving_up
from engine.core.errors import ContextOverflow, ToolgroveError
from engine.core.model import Completion, Message, Model, Request, user_places
from engine.core.task import Task, UserTurn
from engine.core.tools import (
    CALLER,
    GIVE_UP_TOOL,
    Change,
    Code,
    Effect,
    Environment,
    Observation,
    ToolSpec,
    derive_seed,
)
from engine.core.trajectory import Node, Trajectory, messages_of
from engine.formats.pack import Pack, fill
from engine.search.calls import Calls
from engine.search.rules import BudgetSpent, Meter, Rules

MAX_CALLS_KEPT = 64
#: The same reads with the same results so many times, with no change between them, are a dead end.
MAX_REPEATS = 3

Guide = Callable[["Search", Node], Awaitable[float]]


class Observer:
    """Is told of each step, in this order. A step that ends the search may stop short. This one does nothing."""

    def asking(self, node: Node, request: Request) -> None:
        """The model is asked for a child of `node`."""

    def replied(self, child: Node) -> None:
        """The child has its reply, whose calls are about to run. It is not in the tree yet."""

    def added(self, child: Node) -> None:
        """The step is in the tree."""


class Search:
    """One task's tree, which a strategy grows with `expand`, from `root`.

    In a conversation, `root` moves to each answer that the user is told. `floor` is that node, or a later one with an
    irreversible call. `start` has the changes that the task's history made. `guide` gives a value to a node's path.
    """

    def __init__(
        self,
        task: Task,
        model: Model,
        environment: Environment,
        pack: Pack,
        rules: Rules,
        observer: Observer | None = None,
        *,
        start: tuple[Change, ...] = (),
        guide: Guide | None = None,
    ) -> None:
        self.task, conversation = task, task.conversation
        self.pack = pack
        self.rules = rules
        self.meter = Meter(rules.budget, discard_last=rules.compat)
        opening = pack.opening(task.query, task.overview, conversation.system, conversation.history)
        self.root = self.floor = Node(messages=opening, changes=start)
        self.nodes = [self.root]
        self._one_at_a_time = asyncio.Lock()
        self._model = model
        self._observer = observer or Observer()
        self._environment = environment
        self._examples = pack.exchanges()
        self._guide = guide
        self._withheld, self._turn_starts = conversation.withheld, user_places(opening)
        self._unrun = {binding.spec.name for binding in task.bindings if binding.source == CALLER}

    @property
    def tools(self) -> tuple[ToolSpec, ...]:
        """What is offered now. An environment may gain tools on the way.

        Where no call is run, no result can show that a path is hopeless, so there is no giving up.
        """
        specs = self._specs()
        nothing_runs = bool(self._unrun) and specs.keys() <= self._unrun
        return self.pack.offer(list(specs.values()), dead_ends=self.rules.dead_ends and not nothing_runs)

    def _specs(self) -> dict[str, ToolSpec]:
        return {tool.name: tool for tool in self._environment.tools if tool.name not in self._withheld}

    def tell(self, answer: Node, turn: UserTurn) -> None:
        """Give the user this answer, and begin their next turn. No search goes back past it."""
        answer.end, answer.user, answer.new_tools = None, fill(self.pack.user, query=turn.text), tuple(turn.tools)
        answer.messages = messages_of(answer, self.pack.protocol, self.rules.compat)
        self._begin_turn(answer)
        self.meter.counts.user_turns += 1

    def retrace(self, end: Node) -> None:
        """Copy the path to `end` from another search of this task. Nothing is called."""
        node = self.root
        for step in end.path()[1:]:
            self.nodes.append(node := node.adopt(replace(step, children=[])))
            if node.user is not None:
                self._begin_turn(node)

    def _begin_turn(self, answer: Node) -> None:
        self.root = self.floor = answer
        self._withheld -= set(answer.new_tools)
        self._turn_starts += (len(answer.history()) - 1,)

    async def value(self, node: Node) -> float:
        """What the run's guide makes of the path to `node`; more is better. It is kept as the node's `score`."""
        if not self._guide:
            raise ToolgroveError("the strategy asks for the value of a node; name a --guide")
        node.score = await self._guide(self, node)
        return node.score

    def trajectory(self, chosen: Node | None) -> Trajectory:
        """The tree as it is now, with the path to `chosen` as the one to judge."""
        task, budget = self.task, self.rules.budget
        return Trajectory(
            query_id=task.id,
            query=task.query,
            system=task.conversation.system,
            history=task.conversation.history,
            search={"depth": budget.depth, "model_calls": budget.model_calls},
            protocol="own" if self.pack.own else "finish",
            compat=self.rules.compat,
            tools=self.tools,
            nodes=self.nodes,
            chosen=chosen,
            counts=asdict(self.meter.counts),
        )

    def request(self, node: Node, hint: Message | None = None) -> Request:
        """The request for the next child of `node`. Its seed depends on the child's place alone."""
        rules, place = self.rules, (*node.address(), len(node.children))
        thought = node.reply is not None and not node.results and node.fault is None
        return Request(
            messages=node.history() + ((hint,) if hint else ()),
            tools=self.tools,
            examples=self._examples,
            temperature=rules.temperature,
            max_tokens=rules.max_tokens,
            seed=derive_seed(rules.seed, self.task.id, *place),
            session=self.task.id,
            retry=any(place[len(self.root.path()) - 1 :]) and not rules.compat,
            calls="required" if thought and not rules.compat else "optional",
            reasoning=rules.reasoning,
            reasoning_tokens=rules.reasoning_tokens,
            logprobs=rules.logprobs,
            turn_starts=self._turn_starts,
        )

    async def ask(self, request: Request, model: Model | None = None) -> Completion:
        """Call the search's model, or another, within the budget. Raises `BudgetSpent`."""
        self.meter.before_model_call()
        completion = await (model or self._model).complete(request)
        self.meter.after_model_call(completion)
        return completion

    def is_open(self, node: Node) -> bool:
        """Whether `node` may get a child: its branch has not ended, and every irreversible call is on its path."""
        return node.end is None and self.floor in node.path()

    async def expand(self, node: Node, hint: Message | None = None) -> Node:
        """Add one child to an open node, and return it. The model sees the `hint` for this one reply.

        The tree changes only once the child is whole, or has done what cannot be undone. Raises `BudgetSpent`.
        """
        async with self._one_at_a_time:
            if not self.is_open(node):
                raise ToolgroveError("the strategy expanded a node that is not open; check it with `search.is_open`")
            child = await self._reply_at(node, hint)
            if child.reply and child.reply.calls:
                await self._act(child, node)
            return self._attach(child, node)

    async def _reply_at(self, node: Node, hint: Message | None) -> Node:
        request, started = self.request(node, hint), time.monotonic()
        self._observer.asking(node, request)
        try:
            completion = await self.ask(request)
        except ContextOverflow as error:
            if node.parent is None and hint is None:
                raise
            self.meter.counts.overflows += 1
            fault = Observation.failure(str(error), Code.MODEL_FAILED)
            return Node(reply=Message("assistant", ""), hint=hint, fault=fault, end="overflow")
        reply, problem = self._reply_of(completion)
        # Nine letters and digits: the strictest chat templates take no other id.
        earlier = sum(len(message.calls) for message in request.messages)
        calls = tuple(replace(call, id=f"call{earlier + i:05}") for i, call in enumerate(reply.calls, 1))
        reply = replace(reply, calls=calls, content=reply.content if calls else reply.content or "")
        child = Node(reply=reply, hint=hint, usage=completion.usage, cut=completion.cut, model_seconds=_since(started))
        if tokens := completion.tokens:
            shared = len(commonprefix([node.token_ids(), tokens.prompt]))
            child.tokens = replace(tokens, prompt=tokens.prompt[shared:], shared=shared)
        if problem and not calls:
            self.meter.counts.malformed += 1
            child.fault = Observation(fill(self.pack.malformed, problem=problem), Code.BAD_INPUT)
        self._observer.replied(child)
        return child

    async def _act(self, child: Node, parent: Node) -> None:
        assert child.reply
        started = time.monotonic()
        step = Calls(self._environment, self._specs(), self.meter, self.rules, parent.state(), self._unrun)
        try:
            try:
                await step.run(child.reply.calls, cut=child.cut)
            finally:
                child.reply = replace(child.reply, calls=child.reply.calls[: len(step.results)])
                child.results, child.changes = tuple(step.results), tuple(step.changes)
                child.tool_seconds = _since(started)
        except (BudgetSpent, asyncio.CancelledError):
            if step.irreversible:
                self._attach(child, parent)
            raise
        if child.code in (Code.ANSWER, Code.GAVE_UP):
            child.end = "answer" if child.code == Code.ANSWER else "gave_up"
        elif self.pack.own and self.rules.dead_ends and _is_loop(child, parent):
            self.meter.counts.loops += 1
            child.end = "loop"

    def _attach(self, child: Node, parent: Node) -> Node:
        self.nodes.append(parent.adopt(child))
        child.messages = messages_of(child, self.pack.protocol, self.rules.compat)
        budget = self.rules.budget
        too_long = budget.steps is not None and len(child.this_turn()) >= budget.steps
        if child.end is None and (too_long or child.depth - self.root.depth >= budget.depth):
            child.end = "depth"
        if any(result.effect == Effect.IRREVERSIBLE for result in child.results):
            self.floor = child
        self._observer.added(child)
        return child

    def _reply_of(self, completion: Completion) -> tuple[Message, str | None]:
        """The reply as it is taken, and why it is malformed if it is."""
        reply, problem = completion.message, completion.problem
        if len(reply.calls) > MAX_CALLS_KEPT:
            return replace(reply, calls=()), f"it has more than {MAX_CALLS_KEPT} calls"
        if self.rules.text_is_answer and not (reply.calls or problem):
            if reply.content and reply.content.strip():
                return replace(reply, content=None, calls=(answering(reply.content),)), None
            return reply, "it is empty" if self.pack.own else None
        if self.pack.own and all(tool.name != GIVE_UP_TOOL for tool in self._environment.tools):
            reply = replace(reply, calls=tuple(giving_up() if c.name == GIVE_UP_TOOL else c for c in reply.calls))
        return reply, problem


def _is_loop(child: Node, parent: Node) -> bool:
    def deed(node: Node) -> list[object]:
        return [(call.name, call.values_or_empty(), result.text) for call, result in node.calls]

    idle = takewhile(lambda node: not node.changes and node.user is None, (child, *reversed(parent.path())))
    return sum(deed(node) == deed(child) for node in idle) >= MAX_REPEATS


def _since(started: float) -> float:
    return round(time.monotonic() - started, 4)
