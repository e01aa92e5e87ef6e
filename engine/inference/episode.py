"""One episode is one search for a task's answer. Batch runs and HTTP both run episodes, on Ray or in one process."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import aclosing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from engine.core.errors import ToolgroveError
from engine.core.folder import Folder
from engine.core.model import Message, Model, close
from engine.core.plugins import Reference
from engine.core.task import Task
from engine.core.tools import CALLER, Binding, Change, Effect, Environment
from engine.core.trajectory import Node, Trajectory
from engine.execution import Services
from engine.formats.pack import Pack
from engine.inference.journal import Journal
from engine.inference.marks import Marks
from engine.inference.open_domain import ToolLookup, offered
from engine.inference.plan import Plan
from engine.inference.sources import ToolRuntime, undone_by_suite, unresettable
from engine.inference.tasks import CaseTools
from engine.models.loading import build_model
from engine.retrieval.lookup import Hit, Lookup
from engine.search.calls import was_refused
from engine.search.expand import Guide, Observer, Search
from engine.search.guides import JUDGE, judgement, likelihood
from engine.search.rules import Budget, Counts, Meter, Rules
from engine.search.strategies import Strategy, solve
from engine.search.user import User
from engine.tasks.service import ServiceQueue
from engine.tasks.suite import Scorer, load_suite
from engine.tools.toolbox import Toolbox


class Agent:
    """What the episodes of one process share: the model, the tools, the retriever and the scorer."""

    def __init__(self, plan: Plan, services: Services) -> None:
        assert services.model
        self.plan, self.model, self.retriever = plan, services.model, services.retriever
        self.tools = ToolRuntime(plan, services.model, services.pacer)
        self.suite = load_suite(plan.suite) if plan.suite else None
        self.scorer: Scorer | None = plan.scorer.make("score") if plan.scorer else plan.suite_scorer
        self.guide: Scorer | None = plan.guide.make("score") if isinstance(plan.guide, Reference) else None
        self.user_model, self.guide_model = (each and build_model(each) for each in (plan.user_model, plan.guide_model))
        self.rules = plan.rules()
        self.queue = ServiceQueue(self.suite, plan.settings.tool_timeout) if self.suite else None

    def episode(self, task: Task) -> "Episode":
        """An episode with the plan's settings, which the caller may change before it runs."""
        plan, settings = self.plan, self.plan.settings
        return Episode(
            self, task, settings.method_name, plan.new_strategy(), plan.pack, self.rules, settings.retrieved_api_nums
        )

    async def aclose(self) -> None:
        for resource in (self.tools, self.user_model, self.guide_model):
            await close(resource)


@dataclass(frozen=True, slots=True)
class Fork:
    """A node, with the user and the spending as they were there. The tools' state follows from the node's path."""

    node: Node
    user: User
    counts: Counts


@dataclass(eq=False, slots=True)
class Episode:
    """`hits` are the APIs that were retrieved. `meter` and `journal` tell what was done even if `run` raises.

    A `model` replies in place of the agent's, which still plays the user and the tools. With a `fork`, the search goes
    on from a place in an earlier episode of the task.
    """

    agent: Agent
    task: Task
    method: str
    strategy: Strategy
    pack: Pack
    rules: Rules
    top_k: int
    hits: Sequence[Hit] = ()
    meter: Meter = field(default_factory=lambda: Meter(Budget()))
    journal: Journal | None = None
    model: Model | None = None
    fork: Fork | None = None
    user: User | None = None

    def fork_at(self, node: Node) -> Fork:
        """For the node at which the running search is about to ask."""
        assert self.user
        return Fork(node, self.user.copy(), replace(self.meter.counts))

    async def retrieve(self, text: str) -> None:
        """Offer the APIs that fit the text best, if the agent has a retriever."""
        if self.agent.retriever:
            self.hits = await self.agent.retriever.retrieve(Lookup(text, self.top_k))
            self.task = offered(self.task, self.hits, compat=self.rules.compat)

    async def run(
        self, observer: Observer | None = None, *, folder: Folder | None = None, scored: bool = True
    ) -> Trajectory:
        """Search, and score the result. A journal in the `folder` keeps irreversible calls from being repeated.

        An episode that is not `scored` leaves a suite's service as it finds it.
        """
        agent, task = self.agent, self.task
        case = CaseTools(agent.suite, task) if agent.suite else None
        async with (
            agent.queue.turn(task.case, task.service) if agent.queue and scored else nullcontext(),
            aclosing(agent.tools.toolbox(task, case)) as toolbox,
        ):
            started, marks = time.monotonic(), Marks(agent.suite, task, toolbox, case)
            search, user = await self._parties(toolbox, marks, observer, folder)
            if self.fork:
                search.retrace(self.fork.node)
                user, search.meter.counts = self.fork.user.copy(), replace(self.fork.counts)
            self.meter, self.user = search.meter, user
            trajectory = await solve(search, self.strategy, user)
            trajectory.method, trajectory.seconds = self.method, round(time.monotonic() - started, 4)
            trajectory.sources = _sources(trajectory, toolbox.bindings)
            if scored:
                await marks.mark(trajectory, trajectory.answer or search.floor, agent.scorer)
                forgot = self.journal and self.journal.replayed and not undone_by_suite(agent.plan, task.bindings)
                if forgot and _failed_on_state(trajectory):
                    raise ToolgroveError(
                        "its state cannot be checked: it was resumed, and its tools have lost their memory"
                    )
        return trajectory

    async def _parties(
        self, toolbox: Toolbox, marks: Marks, observer: Observer | None, folder: Folder | None
    ) -> tuple[Search, User]:
        agent, task, settings = self.agent, self.task, self.agent.plan.settings
        guarded, undone = unresettable(agent.plan, task.bindings), undone_by_suite(agent.plan, task.bindings)
        environment: Environment = toolbox
        if folder:
            environment = self.journal = Journal(folder, task.id, agent.model, toolbox, guarded, undone)
            if guarded or settings.tool_lookups or settings.unchanged:
                await asyncio.to_thread(self.journal.load)

        def add(binding: Binding) -> None:
            toolbox.add(binding)
            guarded.update(unresettable(agent.plan, [binding]))

        if agent.retriever and settings.tool_lookups:
            environment = ToolLookup(
                environment, list(task.bindings), add, agent.retriever, self.top_k, settings.tool_lookups
            )
        start = await _redone(task.conversation.history, toolbox)
        own = agent.plan.user_model
        manner = (own.settings.temperature, own.max_tokens) if own else ()
        user = User(task, self._journalled(agent.user_model or agent.model), self.rules.seed, *manner)
        model, guide = self._journalled(self.model or agent.model), self._guide(marks, user)
        return Search(task, model, environment, self.pack, self.rules, observer, start=start, guide=guide), user

    def _journalled(self, model: Model) -> Model:
        return self.journal.around(model) if self.journal else model

    def _guide(self, marks: Marks, user: User) -> Guide | None:
        agent = self.agent
        if agent.plan.settings.sees_check:
            return partial(marks.checked, agent.scorer, user)
        if agent.guide:
            return partial(marks.guessed, agent.guide)
        if agent.plan.guide == JUDGE:
            return partial(judgement, self._journalled(agent.guide_model or agent.model))
        return likelihood if agent.plan.guide else None


def _failed_on_state(trajectory: Trajectory) -> bool:
    """Whether the state may be why it failed. There is no telling what a scorer went by."""
    score = trajectory.score
    if not (score and trajectory.answer and trajectory.solved is False):
        return False
    return score.state is False or (score.value is not None and trajectory.state is not None)


def _sources(trajectory: Trajectory, bindings: Iterable[Binding]) -> dict[str, Any]:
    """Where each tool that was called leads, which its name does not tell."""
    called = {call.name for node in trajectory.nodes for call, _ in node.calls}
    return {
        b.spec.name: {"source": b.source, "address": b.address, "effect": b.spec.effect, "renamed": dict(b.renamed)}
        for b in bindings
        if b.spec.name in called and b.source != CALLER
    }


async def _redone(history: Sequence[Message], toolbox: Toolbox) -> tuple[Change, ...]:
    """Bring this search's copies of the tools to the state that the history left. Nothing irreversible is called."""
    forked = {tool.name for tool in toolbox.tools if tool.effect == Effect.WRITE}
    changes: list[Change] = []
    made = (message.answers for message in history if message.answers and not was_refused(message.content or ""))
    for call in (call for call in made if call.name in forked):
        result = await toolbox.call(call.name, call.values_or_empty(), changes)
        changes += [] if result.effect == Effect.READ else [Change(call.name, call.values_or_empty(), result)]
    return tuple(changes)
