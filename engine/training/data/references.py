"""A suite's reference solutions, worked in their environments."""

from collections.abc import Iterator
from dataclasses import replace

from engine.core.loops import run_to_end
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
        (exchange,) = pack.model_copy(update={"examples": [run_to_end(worked(suite, task.case))]}).exchanges()
        steps = (
            replace(m, content=m.content[:limit] + "...") if m.answers and m.content and len(m.content) > limit else m
            for m in exchange[1:]
        )
        messages = as_searched((*pack.opening(task.query, task.overview), *steps))
        solution = Solution(
            place=task.id,
            query_id=task.id,
            query=task.query,
            tools=(*(binding.spec for binding in task.bindings), pack.finish_tool()),
            turns=tuple(Turn(messages[:i], m) for i, m in enumerate(messages) if m.role == "assistant"),
            passed=None,
        )
        yield replace(solution, passed=solution.answered)
