"""One episode is one search for a task's answer. Batch runs and HTTP both run episodes, on Ray or in one process."""

import asyncio
import math
import time
from collections.abc import Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from engine.core.errors import ToolgroveError
from engine.core.folder import Folder
from engine.core.model import Model
from engine.core.tools import FINISH, Binding, Environment, Task
from engine.core.trajectory import Trajectory
from engine.execution import Services
from engine.formats.pack import Pack
from engine.inference.journal import Journal
from engine.inference.open_domain import ToolLookup, offered
from engine.inference.plan import Plan
from engine.inference.sources import ToolRuntime
from engine.inference.tasks import CaseTools
from engine.retrieval.lookup import Hit, Lookup
from engine.search.expand import Observer, Search
from engine.search.rules import Budget, Meter, Rules
from engine.search.strategies import Strategy, solve
from engine.tasks.scoring import Scorer, score
from engine.tasks.suite import Case, load_suite
from engine.tools.function import invoke


class Agent:
    """What the episodes of one process share: the model, the tools, the retriever and the scorer."""

    def __init__(self, plan: Plan, services: Services) -> None:
        assert services.model
        self.plan, self.model, self.retriever = plan, services.model, services.retriever
        self.tools = ToolRuntime(plan, services.model, services.pacer)
        self.suite = load_suite(plan.suite) if plan.suite else None
        self.scorer: Scorer | None = plan.scorer.make("score") if plan.scorer else None
        self.rules = plan.rules()

    def episode(self, task: Task) -> "Episode":
        """An episode with the plan's settings, which the caller may change before it runs."""
        plan, settings = self.plan, self.plan.settings
        return Episode(
            self, task, settings.method_name, plan.new_strategy(), plan.pack, self.rules, settings.retrieved_api_nums
        )

    async def aclose(self) -> None:
        await self.tools.aclose()


@dataclass(eq=False, slots=True)
class Episode:
    """`hits` are the APIs that were retrieved. `meter` and `journal` tell what was done even if `run` raises."""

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

    async def retrieve(self, text: str) -> None:
        """Offer the APIs that fit the text best, if the agent has a retriever."""
        if self.agent.retriever:
            self.hits = await self.agent.retriever.retrieve(Lookup(text, self.top_k))
            self.task = offered(self.task, self.hits, compat=self.rules.compat)

    async def run(
        self, observer: Observer | None = None, *, folder: Folder | None = None, scored: bool = True
    ) -> Trajectory:
        """Search, and score the result. A journal in the `folder` keeps irreversible calls from being repeated."""
        agent, task, started = self.agent, self.task, time.monotonic()
        settings, guarded = agent.plan.settings, agent.tools.irreversible(task.bindings)
        case = CaseTools(agent.suite, task) if agent.suite else None
        async with aclosing(agent.tools.toolbox(task, case)) as toolbox:
            model: Model = agent.model
            environment: Environment = toolbox
            if folder:
                model = environment = self.journal = Journal(folder, task.id, model, toolbox, guarded)
                if guarded or settings.tool_lookups or settings.unchanged:
                    await asyncio.to_thread(self.journal.load)

            def add(binding: Binding) -> None:
                toolbox.add(binding)
                guarded.update(agent.tools.irreversible([binding]))

            if agent.retriever and settings.tool_lookups:
                environment = ToolLookup(
                    environment, list(task.bindings), add, agent.retriever, self.top_k, settings.tool_lookups
                )
            search = Search(task, model, environment, self.pack, self.rules, observer)
            self.meter = search.meter
            trajectory = await solve(search, self.strategy)
            trajectory.method, trajectory.seconds = self.method, round(time.monotonic() - started, 4)
            trajectory.sources = _sources(trajectory, toolbox.bindings)
            if scored:
                wanted = agent.scorer or (task.case and task.case.state is not None)
                end = trajectory.answer if wanted else None
                await self._score(trajectory, await case.final_state(toolbox, end) if case and end else None)
        return trajectory

    async def _score(self, trajectory: Trajectory, state: Any) -> None:
        """Only the path to the answer counts. The user's scorer overrules what the task expects."""
        task, answer = self.task, trajectory.answer
        case = task.case or Case(task.query, task.expected, exact=task.exact)
        expected = {"answer": case.answer, "exact": case.exact or None, "state": case.state}
        expected["steps"] = case.steps and [{"name": step.name, "arguments": step.arguments} for step in case.steps]
        trajectory.expected = {name: value for name, value in expected.items() if value is not None}
        calls = [
            call.name for node in (answer.path() if answer else ()) for call, _ in node.calls if call.name != FINISH
        ]
        checks = score(case, answer=trajectory.final_answer, calls=calls, state=state)
        if checks.state is False and self.journal and self.journal.replayed:
            raise ToolgroveError("its state cannot be checked: it was resumed, and its tools have lost their memory")
        trajectory.solved, trajectory.score = checks.solved, checks if task.case else None
        if scorer := self.agent.scorer:
            given = await invoke(partial(scorer.score, trajectory, state), {})
            value, reason = given if isinstance(given, tuple) else (given, None)
            if not math.isfinite(value):
                raise ToolgroveError(f"the scorer gave {value}, which is no score")
            trajectory.solved = bool(value >= 1)
            trajectory.score = replace(
                checks, solved=trajectory.solved, value=float(value), reason=reason and str(reason)
            )


def _sources(trajectory: Trajectory, bindings: Iterable[Binding]) -> dict[str, Any]:
    """Where each tool that was called leads, which its name does not tell."""
    called = {call.name for node in trajectory.nodes for call, _ in node.calls}
    return {
        b.spec.name: {"source": b.source, "address": b.address, "effect": b.spec.effect, "renamed": dict(b.renamed)}
        for b in bindings
        if b.spec.name in called
    }
