"""Tasks with earlier messages, later turns and tools that are only schemas."""

import json
from dataclasses import replace

import pytest

import engine
from engine import Case, SimulatedUser, Suite, UserTurn
from engine.core.errors import ContextOverflow, Outage
from engine.data.preprocess import preprocess
from engine.data.rows import read_pairs, read_rows
from tests.support.scripted import Script, answer, call, give_up, reply
from tests.support.servers import chat_reply, in_turn
from tests.support.talking import Basket, calls, says, spoken

WEATHER = {"name": "weather", "parameters": {"type": "dict", "properties": {"degrees": {"type": "float"}}}}
PAST = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Add figs."},
    {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"item": "figs"}}}]},
    {"role": "tool", "content": '["figs"]'},
    {"role": "assistant", "content": "Added."},
]


@pytest.fixture
def infer(tmp_path):
    def run(query, model, **given):
        given = {"protocol": "own", "output_answer_file": tmp_path / "run", "local": True} | given
        given |= {} if "task" in given else {"tools": given.get("tools", [Basket])}
        return engine.infer(query and [query], backbone_model=lambda: model, **given)

    return run


def test_messages_come_before_the_query_and_their_writes_are_in_the_state(infer):
    model = Script(calls("look"), says("Figs."))
    run = infer({"messages": [*PAST, {"role": "user", "content": "What is in it?"}], "system": "Be kind."}, model)
    assert spoken(model.requests[1]) == [
        ("system", "Be kind.\nBe brief."),
        *[("user", "Add figs."), ("assistant", "add"), ("tool", '["figs"]'), ("assistant", "Added.")],
        *[("user", "What is in it?"), ("assistant", "look"), ("tool", '["figs"]')],
    ]
    assert run.trajectory(0).nodes[1].history() == model.requests[1].messages


def test_an_irreversible_call_of_the_history_is_not_made_again(infer):
    made = []

    def add(item: str) -> None:
        made.append(item)

    assert infer({"query": "Thanks.", "messages": PAST}, Script(says("Bye.")), tools=[add]).ok and made == []


@pytest.mark.parametrize(("protocol", "told"), [("own", "Which fruit?"), ("finish", "Finish")])
def test_a_question_back_ends_a_turn_and_the_last_answer_is_checked(infer, protocol, told):
    ends = says if protocol == "own" else answer
    model = Script(ends("Which fruit?"), calls("add", item="figs"), ends("It has figs."))
    run = infer({"query": "Add fruit.", "turns": ["Figs."], "expected": "figs"}, model, protocol=protocol)
    assert spoken(model.requests[1])[-3:] == [("user", "Add fruit."), ("assistant", told), ("user", "Figs.")]
    assert (run.records[0].solved, run.summary["user_turns"], model.requests[1].retry) == (True, 1, False)
    tree = run.trajectory(0)
    assert [[node.end for node in turn] for turn in tree.turns()] == [[None], [None, "answer"]]
    assert tree.nodes[2].history() == model.requests[2].messages
    assert [row.user for row in tree.rows(None)] == ["Figs.", None, None]


@pytest.mark.parametrize("method", ["CoT@3", "DFS_woFilter_w3"])
def test_a_search_goes_back_within_a_turn_and_never_past_what_the_user_was_told(infer, method):
    second_turn = [calls("add", item="wrong"), calls("give_up"), calls("look"), calls("give_up"), calls("give_up")]
    model = Script(calls("add", item="figs"), says("Added."), *second_turn)
    run = infer({"query": "Add figs.", "turns": ["More.", "Never said."]}, model, method=method)
    tree = run.trajectory(0)
    told = tree.nodes[2]
    assert (run.records[0].status, tree.stop, len(told.children)) == ("unanswered", "exhausted", 3)
    assert all(told in node.path() for node in tree.nodes[2:]) and told in tree.main_path()
    assert tree.nodes[5].messages[-1].content == '["figs"]' and not model.replies


def test_the_depth_limit_holds_for_each_turn(infer):
    model = Script(*[calls("look"), says("Empty.")] * 3)
    assert infer({"query": "Look.", "turns": ["Again."] * 2}, model, single_chain_max_step=4).summary["answered"] == 1


def test_a_budget_that_ends_mid_conversation_leaves_the_task_unanswered(infer):
    query = {"query": "Which?", "turns": ["Sure?"], "expected": "figs"}
    run = infer(query, Script(says("figs")), method="Vote@3", max_query_count=1)
    assert (run.records[0].status, run.records[0].stop, run.records[0].solved) == ("unanswered", "model_calls", False)


def test_a_tool_appears_with_its_turn_in_the_search_and_in_the_training_rows(infer, tmp_path):
    model = Script(calls("add", item="a"), says("I cannot."), calls("add", item="a"), says("Added."))
    query = {"messages": [*PAST[:1], {"role": "user", "content": "Add a."}]}
    run = infer(query | {"turns": [{"text": "Now you can.", "tools": ["add"]}]}, model)
    assert [[tool.name for tool in each.tools] for each in model.requests[1:3]] == [["look"], ["add", "look"]]
    assert (run.summary["invented_calls"], run.summary["tool_calls"]) == (1, 1)
    preprocess(tool_data_dir=tmp_path / "run", output_file=tmp_path / "rows.jsonl")
    refusal, _, last = read_rows(str(tmp_path / "rows.jsonl"))
    assert (refusal.reply, "'add'" in refusal.prompt, "'add'" in last.prompt) == ("I cannot.", False, True)
    assert last.prompt.count("Be brief.") == 1 and "I cannot.<|im_end|>\n<|im_start|>user\nNow you can." in last.prompt


def test_pairs_come_from_the_turn_in_which_a_branch_failed(infer, tmp_path):
    first, second = [calls("look"), calls("give_up"), says("Which?")], [calls("add", item="x"), calls("give_up")]
    model = Script(*first, *second, calls("add", item="figs"), says("Added."))
    infer({"query": "Add fruit.", "turns": ["Figs."]}, model, method="CoT@2")
    preprocess(tool_data_dir=tmp_path / "run", output_file=tmp_path / "pairs.jsonl", pairs=True)
    pairs = list(read_pairs(str(tmp_path / "pairs.jsonl")))
    assert [("Figs." in each.prompt, '"look"' in each.rejected, '"x"' in each.rejected) for each in pairs] == [
        (False, True, False),
        (True, False, True),
    ]


def test_a_detail_is_given_only_to_an_agent_that_did_not_act_on_a_guess(infer, tmp_path):
    case = Case("Add my fruit.", state=["figs"], turns=[UserTurn("Figs.", if_asked=True)])
    suite = Suite(draw=lambda dice, split: [case], environment=lambda case: Basket())
    asker = Script(calls("look"), says("Which?"), calls("add", item="figs"), says("Done."))
    assert infer(None, asker, task=suite).records[0].solved
    (guessed,) = infer(None, Script(calls("add", item="pears"), says("Done.")), task=suite, overwrite=True).records
    assert (guessed.counts.user_turns, guessed.score.reason) == (0, "The final state is ['pears'], not ['figs'].")


def test_a_model_plays_the_user_and_hears_only_the_answers(infer, serve, tmp_path):
    server = serve(in_turn(chat_reply(content="Figs, please."), chat_reply(content="[END]")))
    (tmp_path / "user.yaml").write_text(f"backbone_model: chatgpt_function\nbase_url: {server.url}\nchatgpt_model: u")
    model = Script(says("Which?"), calls("add", item="figs"), says("Added."))
    user = {"persona": "A cook in a hurry.", "goal": "Get figs."}
    run = infer({"query": "Add fruit.", "simulated_user": user}, model, user_model=tmp_path / "user.yaml")
    system, heard = (each["content"] for each in server.bodies[1]["messages"])
    assert "A cook in a hurry." in system and "Get figs." in system and "Get figs." not in repr(model.requests)
    assert "You: Add fruit.\n\nAssistant: Which?\n\nYou: Figs, please.\n\nAssistant: Added.\n" in heard
    assert (run.records[0].final_answer, run.summary["user_turns"], run.summary["model_calls"]) == ("Added.", 1, 3)


def test_a_played_user_stops_at_the_limit_and_is_not_asked_again_after_a_crash(infer):
    paid = []

    def pay(amount: int) -> None:
        paid.append(amount)

    case = Case("Pay my bill.", simulated_user=SimulatedUser("Pay 5.", max_turns=1))
    suite = Suite(draw=lambda dice, split: [case], environment=lambda case: [pay])
    assert not infer(None, Script(says("How much?"), says("5."), calls("pay", amount=5), Outage("down")), task=suite).ok
    run = infer(None, model := Script(says("Paid.")), task=suite)
    assert run.ok and paid == [5] and ("user", "5.") in spoken(model.requests[0])


def test_calls_of_a_tool_that_is_only_a_schema_are_the_answer(infer, tmp_path):
    model = Script(reply(call("weather", degrees=1), call("weather", degrees="x")), calls("weather", degrees=2.5))
    run = infer({"query": "Warm?", "tools": [{"type": "function", "function": WEATHER}]}, model, method="CoT@2")
    assert [tool.name for tool in model.requests[0].tools] == ["weather"]
    assert model.requests[0].tools[0].parameters == {"type": "object", "properties": {"degrees": {"type": "number"}}}
    assert "Not run yet" in model.requests[1].messages[2].content and run.summary["tool_calls"] == 0
    assert json.loads(run.records[0].final_answer) == [{"name": "weather", "arguments": {"degrees": 2.5}}]
    preprocess(tool_data_dir=tmp_path / "run", output_file=tmp_path / "rows.jsonl", only_passed=False)
    assert '"degrees": 2.5' in list(read_rows(str(tmp_path / "rows.jsonl")))[-1].reply


def test_a_schema_describes_a_tool_of_the_same_name_anew(infer):
    schema = {"name": "add", "description": "New words.", "parameters": {"type": "object", "properties": {"item": {}}}}
    run = infer({"query": "Add a.", "tools": [schema]}, model := Script(calls("add", item="a"), says("Done.")))
    assert (model.requests[0].tools[0].description, model.requests[1].messages[-1].content) == ("New words.", '["a"]')
    assert run.summary["irreversible_calls"] == 0


def test_on_overflow_the_oldest_turns_go_first(infer):
    class Narrow(Script):
        async def complete(self, request):
            if len(request.messages) > 5:
                raise ContextOverflow("too long")
            return await super().complete(request)

    model = Narrow(says("1"), says("2"), calls("look"), says("3"))
    run = infer({"query": "a", "system": "Rules.", "turns": ["b", "c"]}, model)
    assert spoken(model.requests[2]) == [("system", "Rules."), ("user", "b"), ("assistant", "2"), ("user", "c")]
    assert spoken(model.requests[3]) == [("system", "Rules."), ("user", "c"), ("assistant", "look"), ("tool", "[]")]
    assert run.summary["dropped_turns"] == 2


def test_a_judge_sees_the_whole_conversation(infer, tmp_path):
    infer({"query": "Add fruit.", "messages": PAST, "turns": ["Figs."]}, Script(says("Which?"), says("Added.")))
    asked = []
    engine.evaluate(
        tmp_path / "run", output=tmp_path / "e", evaluator=lambda q: asked.append(q) or "Solved", local=True
    )
    assert asked[0].shown == {"steps": ["Which?", {"user": "Figs."}], "final_answer": "Added."}
    assert asked[0].query.splitlines()[::2] == [
        "system: Be brief.",
        'assistant: add {"item": "figs"}',
        "assistant: Added.",
    ]


def test_another_later_turn_is_another_run(infer):
    infer({"query": "a", "turns": ["b"]}, Script(says("1"), says("2")))
    with pytest.raises(engine.InputError, match="conversations was"):
        infer({"query": "a", "turns": ["c"]}, Script(give_up()))


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"messages": PAST}, "entry 1: messages: the last one must be the user's"),
        ({"query": "a", "messages": PAST[3:]}, "messages.0: its tool_call_id is that of no earlier call"),
        ({"query": "a", "turns": [" "]}, "turns: one of them is blank"),
        ({"query": "a", "turns": [{"text": "b", "tool": []}]}, r"turns\.0.*tool"),
        ({"query": "a", "turns": [{"text": "b", "tools": ["ad"]}]}, "turns: no tool is named ad"),
        ({"query": "a", "turns": ["b"], "tools": [WEATHER]}, "nothing can run weather"),
        ({"query": "a", "tools": ["add", {"name": "x", "parameters": {"type": "string"}}]}, "tools: function x"),
        ({"query": "a", "simulated_user": {"persona": "p"}}, "simulated_user.goal"),
    ],
)
def test_a_conversation_that_cannot_run_is_refused(infer, tmp_path, query, message):
    with pytest.raises(engine.InputError, match=message):
        infer(query, Script())
    assert not (tmp_path / "run").exists()


def test_a_case_takes_messages_too():
    case = Case(messages=[*PAST, {"role": "user", "content": "More?"}])
    (drawn,) = Suite(draw=lambda dice, split: [case, replace(case)]).cases()
    assert (drawn.question, len(drawn.dialogue().conversation().history)) == ("More?", 4)


def test_a_call_that_was_refused_in_the_history_is_not_in_the_state(infer):
    refused = [PAST[2], {"role": "tool", "content": "Error: Not run: the reply reached its token limit."}]
    infer(
        {"query": "And now?", "messages": [PAST[1], *refused, *PAST[2:]]}, model := Script(calls("look"), says("Figs."))
    )
    assert model.requests[1].messages[-1].content == '["figs"]'


def test_a_call_that_has_run_is_not_passed_on_to_the_caller_too(infer):
    run = infer({"query": "q", "tools": ["add", WEATHER]}, Script(reply(call("weather"), call("add", item="a"))))
    assert json.loads(run.records[0].final_answer) == [{"name": "weather", "arguments": {}}]


def test_the_query_stays_on_overflow_when_the_assistant_spoke_first(infer):
    class Narrow(Script):
        async def complete(self, request):
            if len(request.messages) > 4:
                raise ContextOverflow("too long")
            return await super().complete(request)

    infer({"query": "Look.", "messages": PAST[-1:]}, model := Narrow(calls("look"), calls("look"), says("Empty.")))
    assert model.requests[-1].messages[1].content.startswith("Look.\n(1 earlier steps")


def test_format_render_prints_the_conversation(cli, tmp_path):
    (tmp_path / "q.json").write_text(json.dumps({"query": "Warm?", "messages": PAST, "tools": [WEATHER]}))
    out = cli("format", "render", "--format", "hermes", "--input_query_file", tmp_path / "q.json")[1]
    assert out.index("Be brief.") < out.index("weather") < out.index("Add figs.") < out.index("Warm?")
