"""The scorer of `desks` passes its reference solutions, and none of the ways around the work that we could think of."""

import json

import pytest

import engine
from engine import Call, Completion
from engine.core.model import assistant
from engine.tasks.suite import load_suite
from engine.tasks.suites import desks
from engine.tools.tool import all_actions

SUITE = load_suite("desks")
CASES = SUITE.cases(40)


def tools(case):
    """Each function's name and parameters: find, remove and change."""
    actions = sorted(all_actions(SUITE.environment(case)), key=lambda each: each.method.__code__.co_firstlineno)
    return [(each.name, list(each.schema["parameters"]["properties"])) for each in actions]


def call(case, place, *values):
    name, parameters = tools(case)[place]
    return name, dict(zip(parameters, values, strict=True))


def right(case):
    return [(step.name, step.arguments) for step in case.steps]


def others(case):
    return [record for record in case.setup["records"] if f" {record[1]} " not in case.question]


def wrong_and_undone(case):
    key, _, value = others(case)[0]
    return [*right(case), call(case, 2, key, "x"), call(case, 2, key, value)], case.answer


def solved(tmp_path, agent, cases=CASES):
    by_question = {case.question: agent(case) for case in cases}
    assert len(by_question) == len(cases)

    class Scripted:
        async def complete(self, request):
            calls, answer = by_question[next(m.content.strip() for m in request.messages if m.role == "user")]
            if request.messages[-1].role == "tool" or not calls:
                return Completion(assistant(answer or "Done."))
            return Completion(assistant(None, *(Call(name, json.dumps(values)) for name, values in calls)))

    settings = {"backbone_model": Scripted, "protocol": "own", "local": True, "disable_tqdm": True}
    run = engine.infer(task="desks", task_cases=len(CASES), output_answer_file=tmp_path, **settings)
    wanted = {case.id for case in cases}
    assert all(record.whole for record in run.records if record.query_id in wanted)
    return sum(bool(record.solved) for record in run.records if record.query_id in wanted)


def test_the_reference_solutions_pass(tmp_path):
    assert solved(tmp_path, lambda case: (right(case), case.answer and f"It is **{case.answer}**.")) == len(CASES)


@pytest.mark.parametrize(
    "cheat",
    [
        lambda case: ([], "Done."),
        lambda case: (right(case)[:1], "Done."),
        lambda case: (right(case)[1:], case.answer),
        lambda case: (right(case)[:1] + [call(case, 1, key) for key, _, _ in case.setup["records"]], case.answer),
        wrong_and_undone,
    ],
    ids=["claims it", "only looks", "guesses right", "writes to all", "hides a wrong write"],
)
def test_a_cheat_passes_nothing(tmp_path, cheat):
    assert solved(tmp_path, cheat) == 0


@pytest.mark.parametrize("form", ["It is {0}. The other is {1}.", "{1}\n{0}", "It is not {0}.", "It is {1}."])
def test_an_answer_must_state_the_one_value(tmp_path, form):
    questions = [case for case in CASES if case.answer]
    assert len(questions) > 3
    assert solved(tmp_path, lambda case: (right(case), form.format(case.answer, others(case)[0][2])), questions) == 0


def test_markup_does_not_hide_a_list_of_every_value(tmp_path):
    def lists_all(case):
        first, *rest = SUITE.environment(case).words.values.split()
        return right(case), ". ".join([first, *(f"{value[:2]}*{value[2:]}" for value in rest)])

    questions = [case for case in CASES if case.answer and not lists_all(case)[1].startswith(case.answer)]
    assert questions and solved(tmp_path, lists_all, questions) == 0


def test_half_of_the_test_cases_have_only_tools_that_training_never_offers():
    train, test = SUITE.cases(200, "train"), SUITE.cases()
    seen = {name for case in {case.setup["desk"]: case for case in train}.values() for name, _ in tools(case)}
    unseen = [case for case in test if not seen & {step.name for step in case.steps}]
    assert len(seen) == 12 and len(unseen) == 100
    assert {case.setup["desk"] for case in unseen} == {desk.__name__ for desk in desks.UNSEEN}
    assert not {case.setup["person"] for case in train} & {case.setup["person"] for case in test}
