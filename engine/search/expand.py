"""The one step that every strategy is made of: ask the model at a node, run its calls, add a child."""

import asyncio
from dataclasses import replace
from itertools import takewhile

from engine.core.errors import ContextOverflow
from engine.core.finish import answering, giving_up
from engine.core.messages import Message
from engine.core.model import Completion, Model, Request
from engine.core.task import Task, derive_seed
from engine.core.tools import GIVE_UP_TOOL, Code, Effect, Environment, Observation, ToolSpec
from engine.core.tree import Node
from engine.formats.pack import Pack, fill
from engine.search.budget import BudgetSpent, Meter
from engine.search.calls import Calls
from engine.search.observer import Observer
from engine.search.rules import Rules

INVENTED_NAME = "invalid_hallucination_function_name"
MAX_CALLS_KEPT = 64
#: The same reads with the same results so many times, with no change between them, are a dead end.
MAX_REPEATS = 3


class Search:
    """One task's tree, and what it takes to grow it. `floor` is the last node that made an irreversible call."""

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
        )

    async def ask(self, request: Request) -> Completion:
        """Call the model within the budget. Raises `BudgetSpent`."""
        self.meter.before_model_call()
        completion = await self._model.complete(request)
        self.meter.after_model_call(completion)
        return completion

    def is_open(self, node: Node) -> bool:
        """Whether `node` may get a child: every irreversible call so far is on its path."""
        return self.floor in node.path()

    async def expand(self, node: Node, hint: Message | None = None) -> Node:
        """Add one child to `node`. The tree changes only once the child is whole, or has done what cannot be undone."""
        request = self.request(node, hint)
        self._observer.asking(node, request)
        try:
            completion = await self.ask(request)
        except ContextOverflow as error:
            if node is self.root and hint is None:
                raise
            self.meter.counts.overflows += 1
            fault = Observation.failure(str(error), Code.MODEL_FAILED)
            return self._attach(Node(reply=Message("assistant", ""), fault=fault, pruned=True), node, hint)
        reply, problem = self._reply_of(completion)
        self._observer.replied(reply, completion.usage)
        if not reply.calls:
            return self._attach(self._thought(replace(reply, content=reply.content or ""), problem), node, hint)

        # Nine letters and digits: the strictest chat templates take no other id.
        earlier = sum(len(step.results) for step in node.path())
        calls = tuple(replace(call, id=f"call{earlier + i:05}") for i, call in enumerate(reply.calls, 1))
        reply = replace(reply, calls=calls)
        specs = {tool.name: tool for tool in self._environment.tools}
        step = Calls(self._environment, specs, self.meter, self.rules, node.state())
        try:
            await step.run(calls, cut=completion.cut)
        except (BudgetSpent, asyncio.CancelledError):
            if step.irreversible:
                self._attach(self._acted(reply, step), node, hint)
            raise
        child = self._acted(reply, step)
        if self.pack.own and self.rules.dead_ends and _is_loop(child, node):
            self.meter.counts.loops += 1
            child.pruned = True
        return self._attach(child, node, hint)

    def _attach(self, child: Node, parent: Node, hint: Message | None) -> Node:
        assert child.reply
        child.parent, child.hint = parent, hint
        child.depth = parent.depth + (child.reply.content is not None) + 2 * len(child.reply.calls)
        parent.children.append(child)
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

    def _acted(self, reply: Message, step: Calls) -> Node:
        calls, results = reply.calls[: len(step.results)], step.results
        shown = [
            replace(call, name=INVENTED_NAME) if self.rules.compat and result.code == Code.UNKNOWN_TOOL else call
            for call, result in zip(calls, results, strict=True)
        ]
        messages = (
            replace(reply, calls=tuple(shown)),
            *(Message("tool", self.pack.result(r.text), answers=call) for call, r in zip(shown, results, strict=True)),
        )
        return Node(
            messages=messages,
            reply=replace(reply, calls=calls),
            results=tuple(results),
            changes=tuple(step.changes),
            pruned=results[-1].code == Code.GAVE_UP,
        )

    def _thought(self, reply: Message, problem: str | None) -> Node:
        if problem is None:
            return Node(messages=(reply,), reply=reply)
        self.meter.counts.malformed += 1
        feedback = fill(self.pack.malformed, problem=problem)
        fault = Observation(feedback, Code.BAD_INPUT)
        return Node(messages=(reply, Message("user", feedback)), reply=reply, fault=fault)


def _is_loop(child: Node, parent: Node) -> bool:
    def deed(node: Node) -> list[object]:
        calls = node.reply.calls if node.reply else ()
        return [
            (call.name, call.values_or_empty(), result.text) for call, result in zip(calls, node.results, strict=True)
        ]

    idle = takewhile(lambda node: not node.changes, (child, *reversed(parent.path())))
    return sum(deed(node) == deed(child) for node in idle) >= MAX_REPEATS
