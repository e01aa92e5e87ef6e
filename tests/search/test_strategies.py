import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Call, observation
from engine.core.errors import ContextOverflow
from engine.core.task import Task
from engine.core.tools import Code
from engine.search.strategies import strategy_for
from tests.support.scripted import Script, Wanderer, answer, call, give_up, reply
from tests.support.searching import run_search, toolbox

BREST, OBAN = reply(call("tide", port="Brest")), reply(call("tide", port="Oban"))


def test_giving_up_backs_up_two_steps_and_the_hint_is_used_once():
    model = Script(BREST, OBAN, give_up(), reply(call("depth", metres=1)), answer("42"))
    search, outcome, file = run_search(model)
    assert outcome.answer.address() == (0, 1, 0)
    hint = model.requests[3].messages[-1].content
    assert "Oban" in hint and "high at Brest" in hint
    assert all("Oban" not in (message.content or "") for message in model.requests[4].messages)
    assert len({request.seed for request in model.requests}) == 5
    assert file["win"] and file["compare_candidates"][0][-1]["is_terminal"]
    assert search.meter.counts.tool_calls == 3


def test_chains_start_afresh_and_stop_at_the_first_answer():
    model = Script(BREST, give_up(), OBAN, answer())
    _, _, file = run_search(model, "CoT@5")
    assert model.requests[2].messages == model.requests[0].messages
    assert model.requests[2].seed != model.requests[0].seed
    assert (file["try_count"], [attempt["win"] for attempt in file["trys"]]) == (2, [False, True])
    assert len(file["answer_generation"]["train_messages"]) == 2


def test_empty_replies_end_at_the_depth_limit():
    _, outcome, file = run_search(Script(*[reply()] * 12), "CoT@1")
    assert outcome.stop == "exhausted" and file["trys"][0]["chain"][-1]["pruned"]
    assert (file["answer_generation"]["valid_data"], file["answer_generation"]["train_messages"]) == (False, [])


@pytest.mark.parametrize(
    ("verdicts", "scores", "first"),
    [(("B", "I pick A."), [0, 1], "Oban"), (("A", "A"), [0.5, 0.5], "Brest"), (("?", "B"), [0.75, 0.25], "Brest")],
)
def test_ranked_search_compares_both_orders_and_visits_the_best(verdicts, scores, first):
    model = Script(BREST, OBAN, *(reply(thought=v) for v in verdicts), answer(), give_up(), *[reply(thought="A")] * 2)
    search, outcome, file = run_search(model, "DFS_w2")
    assert [child.score for child in search.root.children] == scores
    assert first in outcome.answer.parent.results[0].text
    question = model.requests[2].messages[-1].content
    assert "When is high tide?" in question and question.index("Brest") < question.index("Oban")
    assert "step_3: Observation: " in question and not model.requests[2].tools
    assert file["forward_args"]["with_filter"] and file["answer_generation"]["query_count"] == 8


def test_parallel_calls_are_chained_in_the_file():
    model = Script(reply(call("tide", port="Brest"), call("depth", metres=59.9), thought="Both."), answer())
    _, _, file = run_search(model)
    path = file["compare_candidates"][0]
    assert [node["node_type"] for node in path] == ["Thought", *["Action", "Action Input"] * 3]
    assert [node["depth"] for node in path] == list(range(1, 8))
    assert "63.9" in path[4]["observation"]
    _, _, sent, *results, _ = file["answer_generation"]["train_messages"][-1]
    assert [c["id"] for c in sent["tool_calls"]] == [r["tool_call_id"] for r in results]


def test_nothing_runs_after_finish():
    search, outcome, _ = run_search(Script(reply(*answer().message.calls, call("tide", port="Brest"))))
    assert outcome.answer and search.meter.counts.tool_calls == 0


@pytest.mark.parametrize(
    ("step", "told"),
    [
        (reply(call("tide")), "'port' is a required property"),
        (reply(call("tide", port=5)), "port: 5 is not of type 'string'"),
        (reply(call("tide", port="x", day=1)), "unknown parameter day (parameters: port)"),
        (reply(Call("tide", '{"port": ')), "parse error"),
        (reply(call("ide", port="x")), "No such function name: ide"),
        (reply(call("Finish", return_type="give_answer")), "needs final_answer"),
        (reply(call("Finish", return_type="maybe")), "return_type must be"),
        (reply(call("tide", port="Bre"), cut=True), "token limit"),
        (reply(thought="<tool_call>?", problem="it is odd"), "could not be read: it is odd"),
    ],
)
def test_the_model_is_told_what_was_wrong_and_no_tool_runs(step, told):
    model = Script(step, answer())
    search, outcome, _ = run_search(model)
    assert told in model.requests[1].messages[-1].content
    assert outcome.answer and search.meter.counts.tool_calls == 0


def test_null_for_an_optional_parameter_means_not_given():
    search, _, _ = run_search(Script(reply(call("depth", metres=1, exact=None)), answer()))
    assert search.root.children[0].code == Code.OK


def test_long_results_are_cut():
    search, _, _ = run_search(Script(BREST, answer()), max_observation=10)
    assert search.root.children[0].results[0].text == '{"error": ...'


def test_text_is_an_answer_only_where_the_format_says_so():
    assert run_search(Script(reply(thought="06:10"), give_up()), "CoT@1")[1].answer is None
    _, _, file = run_search(Script(reply(thought="06:10")), "CoT@1", text_is_answer=True)
    assert file["answer_generation"]["final_answer"] == '{"return_type": "give_answer", "final_answer": "06:10"}'


@pytest.mark.parametrize(
    ("budget", "compat", "steps"),
    [
        ({"model_calls": 3}, False, 3),
        ({"model_calls": 3}, True, 2),
        ({"tool_calls": 2}, False, 2),
        ({"tokens": 40}, False, 4),
    ],
)
def test_budgets(budget, compat, steps):
    search, outcome, file = run_search(Script(*[BREST] * 9), budget=budget, compat=compat)
    assert (outcome.stop, len(list(search.root.walk())) - 1) == (next(iter(budget)), steps)
    assert file["answer_generation"]["finish_type"] == ("give_answer" if compat else "no_answer")


def test_the_time_budget_interrupts_a_call_and_keeps_the_tree():
    @observation
    async def tide(port: str) -> str:
        await asyncio.sleep(0 if port == "Brest" else 60)
        return "high"

    _, outcome, file = run_search(Script(BREST, OBAN), environment=toolbox(tide), budget={"seconds": 0.5})
    assert (outcome.stop, file["tree"]["size"]) == ("seconds", 3)


def test_overflow_prunes_a_branch_but_fails_a_query_that_cannot_start():
    search, outcome, _ = run_search(Script(BREST, ContextOverflow("long"), answer()))
    assert outcome.answer and search.root.children[0].children[0].code == Code.MODEL_FAILED
    with pytest.raises(ContextOverflow):
        run_search(Script(ContextOverflow("long")))


def test_broken_finish_arguments_are_salvaged_only_with_compat():
    broken = reply(Call("Finish", '{"return_type": "give_answer", "final_answer": "a "b" c"}'))
    assert run_search(Script(broken), compat=True)[1].answer
    assert run_search(Script(broken, give_up()), "CoT@1")[1].answer is None


def test_the_deepest_allowed_tree_can_be_written():
    _, _, file = run_search(Script(*[reply(thought="Hm.")] * 200), "DFS_woFilter_w1", budget={"depth": 200})
    assert json.loads(json.dumps(file, indent=2))["tree"]["max_length"] == 201


@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(1, 9))
def test_random_searches_keep_their_limits(query_id, width, depth):
    class Prompt(Wanderer):
        delay = 0

    task = Task(str(query_id), "q", ())
    budget = {"depth": depth, "model_calls": 25}
    search, outcome, file = run_search(Prompt(), f"DFS_woFilter_w{width}", task=task, budget=budget)
    nodes = list(search.root.walk())
    assert len(nodes) - 1 == search.meter.counts.model_calls <= 25
    assert all(len(node.children) <= width and (node.depth < depth or not node.children) for node in nodes)
    assert [node.visit for node in nodes] == list(range(len(nodes)))
    assert file["win"] == (nodes[-1].code == Code.ANSWER) == (outcome.answer is nodes[-1])


@pytest.mark.parametrize("method", ["DFS", "CoT@0", "DFS_woFilter_w65", "DFS_/../_w2", "cot@1"])
def test_bad_methods(method):
    with pytest.raises(ValueError):
        strategy_for(method)
