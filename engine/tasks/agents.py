"""Score an agent that is not ours on a suite. It gets the tools and the question, and nothing else."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from statistics import fmean
from typing import Any

from engine.core.concurrency import for_each, run_to_end
from engine.core.errors import InputError, one_line
from engine.core.trajectory import Score
from engine.tasks.scoring import CHECKS, read_state, score
from engine.tasks.service import ServiceQueue, call_hook
from engine.tasks.suite import Case, Split, Suite, load_suite
from engine.tools.function import invoke
from engine.tools.tool import Action, Observation, Tool, all_actions, close_tool, tool_from_object

#: Takes a case's tools, and gives a function from the question to the answer. Either may be `async`.
AgentFactory = Callable[[Tool], Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """`error` is what the agent raised. Its case is then unsolved."""

    case: Case
    answer: str | None
    calls: tuple[str, ...]
    score: Score
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Trials:
    trials: list[Trial]

    @property
    def summary(self) -> dict[str, float | None]:
        """The counts of `cases` and `errors`, and each score's mean over the cases that have it."""
        summary: dict[str, float | None] = {
            "cases": len(self.trials),
            "errors": sum(trial.error is not None for trial in self.trials),
        }
        for name in ("solved", *CHECKS):
            values = [value for trial in self.trials if (value := getattr(trial.score, name)) is not None]
            summary[name] = fmean(values) if values else None
        return summary


def score_agent(
    task: str | Suite,
    factory: AgentFactory,
    *,
    cases: int | None = None,
    split: Split = "test",
    seed: int = 0,
    in_flight: int = 1,
) -> Trials:
    """`factory` is called once for each case, with a fresh environment. `in_flight` cases run at a time."""
    if in_flight < 1:
        raise InputError("in_flight must be at least 1")
    suite = load_suite(task)
    drawn = suite.cases(cases, split, seed)
    plain = (not (c.messages or c.system or c.turns or c.simulated_user) and c.tools is None for c in drawn)
    if not suite.environment or suite.openapi or suite.mcp or suite.scorer or not all(plain):
        raise InputError(
            "score_agent takes single questions on Python tools, without a scorer; use `infer` for this suite"
        )
    done: dict[str, Trial] = {}
    queue, offered = ServiceQueue(suite), []
    if in_flight > 1 and not (suite.live or suite.service):
        first = tool_from_object(suite.environment(drawn[0]))
        offered = [action.function.spec for action in all_actions(first)]
        close_tool(first)

    async def attempt(case: Case) -> None:
        async with queue.turn(case, suite.service_of(case, offered)):
            done[case.id] = await _try(suite, case, factory)

    run_to_end(for_each(attempt, drawn, min(in_flight, len(drawn))))
    return Trials([done[case.id] for case in drawn])


async def _try(suite: Suite, case: Case, factory: AgentFactory) -> Trial:
    assert suite.environment
    source = suite.environment(case)
    environment, offered = tool_from_object(source), Tool()
    calls: list[str] = []
    for action in all_actions(environment):
        add = offered.add_observation if isinstance(action, Observation) else offered.add_action
        add(_recorded(action, calls))
    answer = error = None
    try:
        agent = await invoke(partial(factory, offered), {})
        reply = await invoke(partial(agent, case.question), {})
        answer = "" if reply is None else str(reply)
    except Exception as raised:
        error = one_line(raised)
    state = await call_hook("read_state", suite.read_state, case) if suite.read_state else read_state(source)
    result = score(case, answer=answer, calls=calls, state=state)
    close_tool(environment)
    return Trial(case=case, answer=answer, calls=tuple(calls), score=result, error=error)


def _recorded(action: Action, calls: list[str]) -> Callable[..., Any]:
    """The same function to any framework that inspects it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        calls.append(action.name)
        return action(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    recorded = wraps(action.method)(call_async if inspect.iscoroutinefunction(action.method) else call)
    recorded.__name__ = action.name
    return recorded
