"""Searches that go on past a first answer."""

import math
from dataclasses import replace

import pytest

import engine
from engine.cli.main import main
from engine.core.model import Tokens
from engine.data.preprocess import preprocess
from tests.support.scripted import Script, call, reply, tide
from tests.support.talking import Basket, calls, says

GUIDE = """
class Longer:
    def score(self, case, trajectory, state):
        assert (case.answer, case.setup, trajectory.expected) == (None, {}, {})
        return len(trajectory.final_answer or "")
"""


@pytest.fixture
def infer(tmp_path):
    def run(method, *replies, query="Which of 3?", tools=(tide,), **given):
        model, place = Script(*replies), tmp_path / "run"
        given |= {"method": method, "tools": list(tools), "protocol": "own", "output_answer_file": place, "local": True}
        done = engine.infer([query], backbone_model=lambda: model, **given)
        assert done.ok and not model.replies, done.records
        return done

    return run


def odds(completion, probability):
    return replace(completion, tokens=Tokens((1,), (2, 3), (math.log(probability), None)))


@pytest.mark.parametrize(
    ("answers", "winner"),
    [
        (["It is 12.", "12", "Of the 3, I would say 12.0 today."], "It is 12."),
        (
            ["I think that it is 7.", "The answer has to be 12.", "12!", "8", "So it comes to 12."],
            "The answer has to be 12.",
        ),
        (["Oban", "Brest", "brest.", "Oban", "Hull"], "Oban"),
        (["1", "2", "3 and 4", "5", "-1"], "1"),
    ],
)
def test_a_vote_takes_the_commonest_answer_and_stops_once_that_is_safe(infer, answers, winner):
    assert infer("Vote@5", *map(says, answers)).records[0].final_answer == winner


def test_prose_agrees_by_what_a_tool_gave(infer):
    def attempt(port, words):
        return calls("tide", port=port), says(words)

    tries = (
        *attempt("Hull", "I found it, in Hull."),
        *attempt("Oban", "It is Oban, I see."),
        *attempt("Oban", "Go to Oban for it."),
    )
    assert infer("Vote@3", *tries).records[0].final_answer == "It is Oban, I see."


def test_attempts_that_write_agree_by_their_writes(infer):
    tries = [step for item in "abb" for step in (calls("add", item=item), says("Done."))]
    tree = infer("Vote@3", *tries, tools=[Basket]).trajectory(0)
    assert (tree.answer.score, tree.main_path()[0].messages[-1].content) == (2, '["b"]')


def test_calls_for_the_caller_agree_in_any_order(infer):
    schema = {"name": "f", "parameters": {"type": "object", "properties": {"x": {"type": "number"}}}}
    tries = says("No."), reply(call("f", x=1), call("f", x=2)), reply(call("f", x=2.0), call("f", x=1))
    assert '"x": 1' in infer("Vote@3", *tries, query={"query": "q", "tools": [schema]}).records[0].final_answer


@pytest.mark.parametrize("method", [{"method": "Vote@5"}, {"method": "BestFirst_w3", "guide": "logprob"}])
def test_an_irreversible_call_ends_the_choice(infer, method):
    paid = []

    def pay() -> None:
        paid.append(1)

    more = [odds(says("Paid."), 0.1)] * (3 if "guide" in method else 1)
    run = infer(method.pop("method"), odds(says("No."), 0.9), odds(calls("pay"), 0.1), *more, tools=[pay], **method)
    assert (paid, run.records[0].final_answer) == ([1], "Paid.")


def test_best_first_leaves_an_unlikely_answer_for_a_likelier_path(infer):
    first = odds(says("A guess."), 0.3), odds(calls("tide", port="Oban"), 0.9)
    tree = infer("BestFirst_w2", *first, odds(says("Hm."), 0.2), odds(says("High."), 0.4), guide="logprob").trajectory(
        0
    )
    assert [round(node.score, 2) for node in tree.nodes[1:]] == [0.3, 0.9, 0.42, 0.6] and tree.final_answer == "High."


def test_best_first_expands_only_its_width_on_each_level(infer):
    steps = [odds(calls("tide", port=str(number)), 0.5) for number in range(2 + 4 + 4)]
    assert infer("BestFirst_w2", *steps, guide="logprob", single_chain_max_step=6 + 1, max_turn_steps=3).summary[
        "unanswered"
    ]


def test_a_judge_guides_a_model_that_gives_no_odds_and_is_not_asked_about_a_repeat(infer):
    run = infer("BestFirst_w3", says("a"), says("No."), says("a"), says("b"), says("yes"))
    assert run.records[0].final_answer == "b" and [each.end for each in run.trajectory(0).nodes[1:3]] == [
        "answer",
        "pruned",
    ]


def test_a_guide_of_the_users_sees_nothing_that_is_expected(infer, tmp_path):
    (tmp_path / "guide.py").write_text(GUIDE)
    query = {"query": "q", "expected": "a", "setup": {"secret": 1}}
    run = infer("BestFirst_w2", says("a"), says("bb"), query=query, guide=f"{tmp_path}/guide.py:Longer")
    assert (run.records[0].final_answer, run.records[0].solved, run.summary["sees_check"]) == ("bb", False, False)


def test_a_search_that_sees_the_check_makes_data_and_never_a_score(infer, tmp_path, capsys):
    tries = says("Hull"), calls("tide", port="Oban"), says("Brest"), says("Oban")
    run = infer("BestFirst_w2", *tries, query={"query": "q", "expected": "Oban"}, guide="check")
    assert (run.records[0].solved, run.summary["sees_check"]) == (True, True)
    assert preprocess(tool_data_dir=run.folder, output_file=tmp_path / "rows.jsonl").written == 2
    (copied := tmp_path / "copied").mkdir()
    (copied / "0_DFS+check.json").write_bytes((tmp_path / "run/0_BestFirst_w2+check.json").read_bytes())
    for place in (run.folder, copied, tmp_path / "run/0_BestFirst_w2+check.json"):
        with pytest.raises(engine.InputError, match="has no test score"):
            engine.evaluate(place, output=tmp_path / "scores", local=True)
    assert (
        main(["evaluate", "convert", "--answer_dir", run.folder, "--method", "BestFirst", "--output", f"{copied}/c"])
        == 2
    )
    assert "has no test score" in capsys.readouterr().err


def test_the_runs_own_scorer_as_a_guide_sees_the_check(infer, tmp_path):
    (tmp_path / "s.py").write_text("class S:\n  def score(self, case, tree, state): return tree.final_answer == 'b'")
    own = dict.fromkeys(("guide", "scorer"), f"{tmp_path}/s.py:S")
    run = infer("BestFirst_w2", says("a"), says("b"), **own)
    assert run.summary["sees_check"] and run.records[0].solved


def test_a_guide_needs_a_method_that_uses_one(infer):
    with pytest.raises(engine.InputError, match="--guide needs --method BestFirst"):
        infer("Vote@3", guide="judge")


def test_best_first_goes_on_below_an_irreversible_call_on_a_level_that_is_full(infer):
    def pay() -> None:
        pass

    def look(port, probability):
        return odds(calls("tide", port=port), probability)

    low = [look(port, 0.001) for port in "efgh"]
    steps = look("a", 0.9), look("b", 0.5), look("c", 0.9), look("d", 0.9), *low, odds(calls("pay"), 0.9)
    run = infer("BestFirst_w2", *steps, *[odds(says("Paid."), 0.9)] * 2, guide="logprob", tools=[tide, pay])
    assert run.records[0].final_answer == "Paid."


def test_the_check_does_not_fail_a_question_that_the_user_would_answer(infer):
    query = {"query": "Add it.", "turns": [{"text": "Figs.", "if_asked": True}], "expected": "figs"}
    first = calls("add", item="pears"), says("Which?"), says("pears"), says("Pears.")
    run = infer("BestFirst_w2", *first, says("figs"), says("figs"), query=query, tools=[Basket], guide="check")
    assert (run.records[0].solved, run.summary["user_turns"]) == (True, 1)


def test_a_guide_cannot_score_its_own_run_by_another_way(infer, tmp_path):
    (tmp_path / "s.py").write_text(
        f"from engine import *\n{GUIDE}\nS = Suite(draw=lambda *_: [Case('q')], scorer=Longer())"
    )
    guide = f"{tmp_path}/s.py:Longer"
    with pytest.raises(engine.InputError, match="write `--guide check`"):
        given = {"backbone_model": Script, "output_answer_file": tmp_path / "run", "local": True}
        engine.infer(task=f"{tmp_path}/s.py:S", method="BestFirst_w2", guide=guide, **given)
    run = infer("BestFirst_w2", says("a"), says("bb"), guide=guide)
    with pytest.raises(engine.InputError, match="has no test score"):
        engine.evaluate(run.folder, scorer=guide, output=tmp_path / "scores", local=True)
