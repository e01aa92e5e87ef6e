"""A suite's reference solutions, worked in their environments."""

from collections.abc import Iterator
from dataclasses import replace

from engine.core.loops import run_to_end
from engine.core.tools import GIVE_UP, clipped
from engine.runs.cases import suite_tasks
from engine.runs.plan import Plan
from engine.tasks.prompt import worked
from engine.tasks.registry import load_suite
from engine.training.data.solutions import Dropped, Solution, Turn, as_searched


def reference_solutions(plan: Plan) -> Iterator[Solution | Dropped]:
    """The tools, the opening and the observations are those that a search of the same case has."""
    assert plan.suite
    suite, pack, limit = load_suite(plan.suite), plan.pack, plan.settings.max_observation_length
    for task in suite_tasks(plan):
        if task.case.steps is None:
            yield Dropped(task.id, "the case has no reference solution", tree=True)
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
