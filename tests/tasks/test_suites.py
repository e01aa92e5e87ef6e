import asyncio
import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from engine.core.errors import InputError
from engine.core.trajectory import Score
from engine.formats.pack import load_pack
from engine.tasks.agents import score_agent
from engine.tasks.scoring import read_state, score
from engine.tasks.suite import BUILT_IN, Case, Step, Suite, load_suite, suite_pack, worked
from engine.tools.tool import Tool

# The others have worked examples and no scorer of their own.
every_suite = pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "desks"])


@every_suite
@pytest.mark.parametrize("split", ["train", "test"])
def test_each_reference_solution_replays_to_a_full_score(name, split):
    suite = load_suite(name)
    for case in suite.cases(60, split):
        environment = suite.environment(case)
        results = [environment.use(environment.find_action(step.name), **step.arguments) for step in case.steps]
        calls = [step.name for step in case.steps]
        got = score(case, answer=str(results[-1]), calls=calls, state=read_state(environment))
        assert (got.solved, got.steps, got.step_ratio) == (True, True, 1)
        assert 3 * len(calls) < suite.depth
        untouched = score(case, answer="done", state=read_state(suite.environment(case)))
        assert untouched.solved is False


@every_suite
def test_cases_are_distinct_seeded_and_never_an_example(name):
    suite = load_suite(name)
    train, test = suite.cases(1500, "train"), suite.cases(1500, "test")
    assert len({repr((case.question, case.setup)) for case in train + test}) == 3000
    assert not {case.question for case in train} & {case.question for case in test}
    assert len(suite.examples) >= 3
    assert not {case.question for case in train + test} & {case.question for case in suite.examples}
    assert suite.cases() == test[:20]
    assert [case.question for case in suite.cases(seed=1)] != [case.question for case in test[:20]]


def test_another_process_draws_the_same_cases():
    code = "from engine.tasks.suite import *; print(ascii([load_suite(name).cases() for name in BUILT_IN]))"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert printed.strip() == ascii([load_suite(name).cases() for name in BUILT_IN])


def test_each_maths_test_case_needs_a_tool_that_training_never_offers():
    suite = load_suite("maths")
    offered = {tool["name"] for case in suite.cases(50, "train") for tool in suite.environment(case).json_schema()}
    assert all({step.name for step in case.steps} - offered for case in suite.cases(200))


@pytest.mark.parametrize("name", ["relational", "flaky"])
def test_test_names_do_not_occur_in_training(name):
    def names(split):
        return set(re.findall(r"'([A-Z][a-z]+)'", repr([case.setup for case in load_suite(name).cases(200, split)])))

    assert len(names("test")) > 5
    assert not names("test") & names("train")


def test_the_typewriters_offer_one_tool_or_one_for_each_letter():
    def offered(name):
        suite = load_suite(name)
        return [tool["name"] for tool in suite.environment(suite.cases(1)[0]).json_schema()]

    assert offered("typewriter-1") == ["type_letter"]
    assert "".join(offered("typewriter-26")) == "abcdefghijklmnopqrstuvwxyz"


def test_no_chain_recovers_from_a_supplier_that_is_down():
    def tries_both(tools):
        def agent(question):
            machine, *suppliers = re.fullmatch(r"Order the part for the (\w+) from (\w+) or (\w+)\.", question).groups()
            part = tools.find_action("get_part")(machine)
            try:
                return tools.find_action("order")(suppliers[0], part)
            except RuntimeError:
                return tools.find_action("order")(suppliers[1], part)

        return agent

    result = score_agent("flaky", tries_both, cases=100)
    assert [t.score.solved for t in result.trials] == [
        t.case.setup["down"] != t.case.setup["suppliers"][0] for t in result.trials
    ]
    assert 0.45 < result.summary["solved"] < 0.75
    assert {t.error for t in result.trials} == {None, "RuntimeError: the one order is spent"}


def test_examples_show_real_observations_and_give_up_after_a_failure():
    examples = suite_pack(load_suite("flaky"), load_pack()).examples
    assert json.loads(examples[0].steps[1].observation) == {"error": "", "response": "R604"}
    assert examples[0].steps[-1].arguments == {"return_type": "give_answer", "final_answer": "R604"}
    assert "Cedar is down" in examples[1].steps[1].observation
    assert examples[1].steps[-1].arguments == {"return_type": "give_up_and_restart"}


def test_a_system_text_may_hold_a_dollar_sign():
    suite = replace(load_suite("maths"), system="Prices are in $.")
    assert suite_pack(suite, load_pack()).opening("q", "")[0].content == "Prices are in $."


def test_a_solution_that_calls_an_unknown_tool_is_named():
    with pytest.raises(InputError, match="calls erase, which is not offered"):
        asyncio.run(worked(load_suite("typewriter-1"), Case("Type a.", steps=[Step("erase")])))


def test_a_question_of_the_users_is_not_scored():
    suite = load_suite("relational")
    case = suite.ask("Who sails?")
    assert suite.environment(case).find_action("find_ship")
    assert score(case, answer="Mona", calls=["find_ship"]) == Score()


def test_a_finite_suite_gives_what_it_has_and_refuses_more():
    listed = [Case("One?", answer=1), Case("Two?", answer=2), Case("One?", answer=1)]
    suite = Suite(draw=lambda dice, split: listed, environment=lambda case: Tool())
    assert [(case.id, case.answer) for case in suite.cases()] == [("test-0-0", "1"), ("test-0-1", "2")]
    with pytest.raises(InputError, match="has 2 distinct cases, not 3"):
        suite.cases(3)


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda dice, split: iter(lambda: Case("Same?"), None), "has 1 distinct cases, not 2"),
        (lambda dice, split: ["A question?"], "must yield a Case"),
        (lambda dice, split: 1 / 0, "drawing the suite's cases failed: ZeroDivisionError"),
    ],
)
def test_a_faulty_draw_gives_one_line(draw, cause):
    with pytest.raises(InputError, match=cause):
        Suite(draw=draw, environment=lambda case: Tool()).cases(2)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("math", "'math' is none of the tasks; use typewriter-1"),
        ("json:loads", "loads is not a Suite"),
        ("no.py:x", "no.py"),
    ],
)
def test_a_wrong_task_name_gives_one_line(task, cause):
    with pytest.raises(InputError, match=cause):
        load_suite(task)
