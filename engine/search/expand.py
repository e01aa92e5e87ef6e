"""The one step that every strategy is made of: ask the model at a node, run its calls, add a child."""

import asyncio
import time
from dataclasses import replace
from itertools import takewhile
from os.path import commonprefix

from engine.core.calls import answering, giving_up
from engine.core.errors import ContextOverflow, ToolgroveError
from engine.core.model import Completion, Message, Model, Request
from engine.core.tools import GIVE_UP_TOOL, Code, Effect, Environment, Observation, Task, ToolSpec, derive_seed
from engine.core.trajectory import Node, messages_of
from engine.formats.pack import Pack, fill
from engine.search.calls import Calls
from engine.search.rules import BudgetSpent, Meter, Rules

MAX_CALLS_KEPT = 64
#: The same reads with the same results so many times, with no change between them, are a dead end.
MAX_REPEATS = 3


class Observer:
    """Is told of each step, in this order. A step that ends the search may stop short. This one does nothing."""

    def asking(self, node: Node, request: Request) -> None:
        """The model is asked for a child of `node`."""

    def replied(self, child: Node) -> None:
        """The child has its reply, whose calls are about to run. It is not in the tree yet."""

    def added(self, child: Node) -> None:
        """The step is in the tree."""


class Search:
    """One task's tree, which a strategy grows with `expand`. `floor` is the last node with an irreversible call."""

    def __init__(
        self,
        task: Task,
        model: Model,
        environment: Environment,
        pack: Pack,
        rules: Rules,
        observer: Observer | None = None,
    ) -> None:
        self.task = task
        self.pack = pack
        self.rules = rules
        self.meter = Meter(rules.budget, discard_last=rules.compat)
        self.root = self.floor = Node(messages=pack.opening(task.query, task.overview))
        self.nodes = [self.root]
        self._one_at_a_time = asyncio.Lock()
        self._model = model
        self._observer = observer or Observer()
        self._environment = environment
        self._examples = pack.exchanges()

    @property
    def tools(self) -> tuple[ToolSpec, ...]:
        """What is offered now. An environment may gain tools on the way."""
        return self.pack.offer(self._environment.tools, dead_ends=self.rules.dead_ends)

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
            retry=any(place) and not rules.compat,
            calls="required" if thought and not rules.compat else "optional",
            reasoning=rules.reasoning,
            reasoning_tokens=rules.reasoning_tokens,
            logprobs=rules.logprobs,
        )

    async def ask(self, request: Request) -> Completion:
        """Call the model within the budget. Raises `BudgetSpent`."""
        self.meter.before_model_call()
        completion = await self._model.complete(request)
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
            if node is self.root and hint is None:
                raise
            self.meter.counts.overflows += 1
            fault = Observation.failure(str(error), Code.MODEL_FAILED)
            return Node(reply=Message("assistant", ""), hint=hint, fault=fault, end="overflow")
        reply, problem = self._reply_of(completion)
        # Nine letters and digits: the strictest chat templates take no other id.
        earlier = sum(len(step.results) for step in node.path())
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
        specs, started = {tool.name: tool for tool in self._environment.tools}, time.monotonic()
        step = Calls(self._environment, specs, self.meter, self.rules, parent.state())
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
        if child.end is None and child.depth >= self.rules.budget.depth:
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

    idle = takewhile(lambda node: not node.changes, (child, *reversed(parent.path())))
    return sum(deed(node) == deed(child) for node in idle) >= MAX_REPEATS


def _since(started: float) -> float:
    return round(time.monotonic() - started, 4)
