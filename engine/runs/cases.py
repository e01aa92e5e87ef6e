"""A suite's cases as tasks: their tools, a fresh environment for each search, and the score."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from engine.core.errors import InputError, ToolgroveError, one_line
from engine.core.task import Binding, Task
from engine.core.tools import FINISH
from engine.core.tree import Node
from engine.runs.plan import Plan
from engine.tasks.registry import load_suite
from engine.tasks.scoring import Score, read_state, score
from engine.tasks.suite import Case, Suite
from engine.tools.invoking import invoke
from engine.tools.tool import close_tool
from engine.tools.toolbox import Toolbox
from engine.tools.toolset import Instance, Toolset, is_tool

SOURCE = "task"


def suite_tasks(plan: Plan, beside: Sequence[Binding] = ()) -> list[Task]:
    """Each case is offered the tools of its environment, and those `beside` them."""
    assert plan.suite
    settings, suite, overrides = plan.settings, load_suite(plan.suite), plan.overrides
    drawing = settings.task_split, settings.task_seed
    count = settings.task_cases and min(settings.task_cases, settings.limit or settings.task_cases)
    cases = [suite.ask(settings.question, *drawing)] if settings.question else suite.cases(count, *drawing)
    known: dict[str, Binding] = {}
    tasks = []
    for case in cases[: settings.limit]:
        instance = Instance(_environment(suite, case))
        own = [known.setdefault(repr(binding), binding) for binding in instance.bindings(SOURCE, overrides)]
        for tool in filter(is_tool, instance.items):
            close_tool(tool)
        if twice := instance.actions.keys() & {binding.spec.name for binding in beside}:
            raise InputError(f"--task: the suite and another source both offer {min(twice)}")
        tasks.append(Task(case.id, case.question, (*own, *beside), case=case))
    return tasks


def _environment(suite: Suite, case: Case) -> list[Any]:
    try:
        made = suite.environment(case)
    except ToolgroveError:
        raise
    except Exception as error:
        raise InputError(f"--task: making the environment of case {case.id} failed: {one_line(error)}") from None
    return list(made) if isinstance(made, list | tuple) else [made]


class CaseTools:
    """The source of one case's tools. They are all one toolset, so the toolbox makes every call itself."""

    def __init__(self, suite: Suite, task: Task) -> None:
        self._case: Case = task.case
        effects = {binding.spec.name: binding.spec.effect for binding in task.bindings if binding.source == SOURCE}
        self._toolset = Toolset(partial(_environment, suite, task.case), effects)

    def toolset(self, address: tuple[str, ...]) -> Toolset:
        return self._toolset

    def host(self, address: tuple[str, ...]) -> str:
        return address[0]

    async def score(self, toolbox: Toolbox, node: Node | None, answer: str | None) -> Score:
        """Score the path to the answer's `node`, and the state that this path leaves."""
        if node is None:
            return score(self._case, answer=None)
        state = None
        if self._case.state is not None:
            instance = await toolbox.instance(self._toolset, node.state(), SOURCE)
            state = await invoke(read_state, {"environment": instance.items[0]})
        calls = [call.name for step in node.path() if step.reply for call in step.reply.calls if call.name != FINISH]
        return score(self._case, answer=answer, calls=calls, state=state)
