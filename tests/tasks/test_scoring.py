import asyncio
import inspect
from dataclasses import replace

import pytest

from engine.core.trajectory import Score
from engine.tasks.agents import score_agent
from engine.tasks.scoring import score
from engine.tasks.suite import Case, Step, Suite
from engine.tools.function import observation
from engine.tools.tool import Tool

CASE = Case("?", answer="12", state=["x"], steps=[Step("a"), Step("b")])


@pytest.mark.parametrize(
    ("changes", "attempt", "expected"),
    [
        ({}, ("12.0", "ab", ["x"]), (True, True, True, True, 1)),
        ({}, ("12", "abab", ["x"]), (True, True, True, False, 2)),
        ({}, ("120", "ab", ["x"]), (False, False, True, True, 1)),
        ({}, ("12", "ab", ["x", "x"]), (False, True, False, True, 1)),
        ({}, ("12", "ba", ["x"]), (True, True, True, False, 1)),
        ({"ordered": False}, ("12", "ba", ["x"]), (True, True, True, True, 1)),
        ({"ordered": False}, ("12", "bab", ["x"]), (True, True, True, False, 1.5)),
        ({"answer": None}, (None, "ab", ["x"]), (False, None, True, True, None)),
        ({"answer": None, "state": ""}, ("done", "", "a"), (False, None, False, False, 0)),
        ({"answer": None, "state": None}, ("done", "ab", None), (True, None, None, True, 1)),
        ({"answer": None, "state": None, "steps": []}, ("done", "a", None), (False, None, None, False, None)),
    ],
)
def test_scores(changes, attempt, expected):
    answer, calls, state = attempt
    got = score(replace(CASE, **changes), answer=answer, calls=list(calls), state=state)
    assert bool(got.reason) == (got.solved is False and answer is not None)
    assert replace(got, reason=None) == Score(
        **dict(zip(("solved", "answer", "state", "steps", "step_ratio"), expected, strict=True))
    )


def typist(tools):
    def agent(question):
        for letter in question.removeprefix("Type the word ").removesuffix("."):
            tools.use(tools.find_action("type_letter"), letter=letter)

    return agent


def test_an_agent_gets_a_fresh_environment_for_each_case():
    summary = score_agent("typewriter-1", typist, cases=8, in_flight=4).summary
    assert summary == {"cases": 8, "errors": 0, "solved": 1, "answer": None, "state": 1, "steps": 1, "step_ratio": 1}


def test_an_agent_is_scored_by_what_it_did_and_not_by_what_it_says():
    summary = score_agent("typewriter-26", lambda tools: lambda question: question.split()[-1], cases=3).summary
    assert (summary["solved"], summary["step_ratio"]) == (0, 0)


def test_async_agents_run_together_over_async_tools_from_a_running_loop():
    barrier = asyncio.Barrier(3)

    class Doubler(Tool):
        @observation
        async def double(self, number: int) -> int:
            """Twice a number."""
            await asyncio.wait_for(barrier.wait(), 20)
            return 2 * number

    def factory(tools):
        assert tools.json_schema() == Doubler().json_schema()
        assert inspect.iscoroutinefunction(tools.observations()[0].method)

        async def agent(question):
            return await tools.observe(tools.find_action("double"), number=question)

        return agent

    async def notebook():
        cases = [Case(str(n), answer=str(2 * n), steps=[Step("double")]) for n in range(3)]
        return score_agent(Suite(draw=lambda *_: cases, environment=lambda case: Doubler()), factory, in_flight=3)

    assert [(t.error, t.answer, t.score.steps) for t in asyncio.run(notebook()).trials] == [
        (None, answer, True) for answer in "024"
    ]
