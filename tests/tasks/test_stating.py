import json

import pytest

from engine import Case, infer
from engine.tasks.scoring import score, states
from tests.support import scripted
from tests.support.scripted import Script, answer


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ticket 1 is assigned to alice.", "alice"),
        ("It is assigned to **Alice** and is still open.", "alice"),
        ("Yes, alice.", "alice"),
        ("The assignee, alice, is on call.", "alice"),
        ("It is not bob's; alice has it.", "alice"),
        ("The ticket is open and alice owns it.", "alice"),
        ("The captain of the Petrel is Mona.", "Mona"),
        ("It is in New York, where it rains.", "New York"),
        ("High tide is at 06:10.", "06:10"),
        ('The receipt is "R604".', "R604"),
        ("It costs $87.00.", "87"),
        ("347 times 29 is 10,063.", "10063"),
        ("The total is $299, at $23 each.", "299"),
        ("First I get 24.\nThen I get 96.\nSo the result is \\(-12\\).", "-12"),
        ("No, it is closed.", "no"),
        ("Total: 299\n- 13 shovels", "299"),
    ],
)
def test_stated(text, expected):
    assert states(text, expected, "What is 347 times 29?")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It is assigned to malice.", "alice"),
        ("It is alice or bob.", "alice"),
        ("It is either bob or alice.", "alice"),
        ("It is assigned to alice and bob.", "alice"),
        ("The users are bob, alice, and carol.", "alice"),
        ("bob, carol, alice", "alice"),
        ("alice/bob", "alice"),
        ("The candidates:\n- bob\n- alice", "alice"),
        ("Maybe alice has it. Or perhaps bob has.", "alice"),
        ("It is not assigned to alice.", "alice"),
        ("It went to bob instead of alice.", "alice"),
        ("Dover, Turku and Naples are ports.", "Turku"),
        ("It costs 870.", "87"),
        ("It costs 87.5.", "87"),
        ("It costs 1,087.", "87"),
        ("It is -87.", "87"),
        ("It is order A87, of 2024-01-87.", "87"),
        ("It is 87 or 19.", "87"),
        ("1, 2, 3, 4, 5", "3"),
        ("High tide is at 06:10.", "10"),
        ("347 times 29 is 5.", "29"),
        ("I start with 3. That gives 24. So it is 96.", "24"),
        ("I have no idea.", "no"),
        ("", "87"),
    ],
)
def test_not_stated(text, expected):
    assert not states(text, expected, "What is 347 times 29?")


def test_a_case_can_ask_for_an_exact_match(tmp_path):
    assert score(Case("Who?", "alice"), answer="It is alice.").solved
    assert [score(Case("Who?", "alice", exact=True), answer=text).solved for text in ("It is alice.", "Alice.")] == [
        False,
        True,
    ]
    queries = [{"query": "Who?", "expected": "alice", "exact": exact} for exact in (False, True)]
    model = Script(*[answer("It is alice.")] * 2)
    run = infer(queries, backbone_model=lambda: model, tools=[scripted.tide], output_answer_file=tmp_path, local=True)
    assert [record.solved for record in run.records] == [True, False]


def test_a_query_that_expects_nothing_is_not_shown_as_unsolved(cli, tmp_path):
    queries = [{"query": "alice", "expected": "alice"}, {"query": "Anything."}]
    (tmp_path / "queries.json").write_text(json.dumps(queries))
    flags = "--backbone_model", f"{scripted.__file__}:Obedient", "--input_query_file", tmp_path / "queries.json"
    _, out, err = cli("demo", *flags, "--local", "--output_answer_file", tmp_path / "run")
    assert "2 answered, 1 of 1 solved" in err and "│ yes" in out and "│ no " not in out
