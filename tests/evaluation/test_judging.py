import asyncio
import json
import signal
import subprocess
import sys
import threading
from collections import Counter

import pytest

from engine.evaluation import grading as panel
from engine.evaluation.results import Tally
from tests.evaluation.scripted import asked, echo, final_answers, save, save_run, verdict
from tests.support.processes import free_port, wait_until
from tests.support.servers import chat_reply, in_turn, tool_call

NONSENSE = chat_reply(content="Hard to say!!")


def test_nonsense_is_a_judge_error_and_is_asked_again(judged, serve, tmp_path):
    run = save_run(tmp_path / "m", ["a", "b", "c"])
    replies = {"a": chat_reply(content="Solved"), "b": chat_reply(content="**unsolved.**"), "c": NONSENSE}
    server = serve(lambda body: replies[final_answers(body)[0]])
    results = judged(server, run)
    score = results.rows[0].overall
    assert score.tally == Tally(solved=1, unsolved=1, judge_errors=1) and not results.ok
    assert round(score.pass_rate.value) == 33 and score.pass_rate.high > 90
    replies["c"] = replies["a"]
    results = judged(server, run)
    assert (results.ok, results.judging.asked, results.judging.reused, len(server.bodies)) == (True, 1, 2, 4)


@pytest.mark.parametrize(
    "reply",
    [
        chat_reply(content="It is not Solved"),
        chat_reply(content=None),
        chat_reply(tool_calls=[tool_call("check_answer_status", '{"answer_status": "Maybe"}')]),
        chat_reply(tool_calls=[tool_call("check_answer_status", '{"answer_status": "Solved"')]),
        chat_reply(tool_calls=[tool_call("f", f'{{"answer_status": "{s}"}}') for s in ("Solved", "Unsolved")]),
        {"choices": ["Solved"]},
        (401, {"error": "bad key sk-a-long-secret"}, {}),
        (500, b"<html>", {"Retry-After": "0"}),
        None,
    ],
)
def test_a_broken_judge_gives_no_score(cli, score, serve, tmp_path, reply):
    url = serve(in_turn(reply)).url if reply else f"http://127.0.0.1:{free_port()}"
    runs = (save_run(tmp_path / "a", ["x", None, None]), save_run(tmp_path / "b", ["y", None, None]))
    flags = ("--judge_model", "j", "--base_url", url, "--openai_key", "sk-a-long-secret", "--max_retries", 0)
    code, out, err = cli("evaluate", *runs, *flags, "--local", "--json", "--output", tmp_path / "out")
    results = json.loads(out)
    assert code == 1 and "judge errors" in err
    for row in results["rows"]:
        assert (row["overall"]["pass_rate"], row["overall"]["tally"]["judge_errors"]) == (None, 1)
        assert "sopr" not in row["overall"]["rates"] and row["overall"]["win_rate"] is None
    assert results["comparisons"][0]["p_value"] is None
    assert score(tmp_path / "out/pass_rate/a/G1_tool_a.json")["pass_rate"] is None
    assert score(tmp_path / "out/preference/G1_tool_a_b.json")["win_rate"] is None
    assert not list((tmp_path / "out/verdicts").iterdir())
    written = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*.*") if path.is_file())
    assert "sk-a-long-secret" not in out + err + written.decode(errors="replace")


def test_a_judge_that_is_down_is_not_asked_for_ever(judged, serve, tmp_path):
    server = serve(in_turn((503, {}, {"Retry-After": "0"})))
    results = judged(server, save_run(tmp_path / "m", ["x"] * 200), max_eval_threads=2)
    assert results.rows[0].overall.tally.judge_errors == 200
    assert len(server.bodies) <= panel.MAX_OUTAGES + 2


def test_the_verdict_is_forced_where_the_server_allows(judged, serve, tmp_path):
    refusal = (400, {"error": "tool_choice is not supported"}, {})
    server = serve(lambda body: refusal if "tool_choice" in body else echo(body))
    results = judged(server, save_run(tmp_path / "m", ["Solved", "Solved"]), max_eval_threads=1)
    assert results.rows[0].overall.tally.solved == 2
    forced = {"type": "function", "function": {"name": "check_answer_status"}}
    assert [body.get("tool_choice") for body in server.bodies] == [forced, None, None]


def test_keys_take_turns_and_a_long_question_is_shortened(judged, serve, tmp_path):
    def short_only(body):
        fits = len(body["messages"][-1]["content"]) < 6000
        return verdict(body, "Solved") if fits else (400, {"error": "maximum context length"}, {})

    server = serve(short_only)
    pool = save(tmp_path / "pool.json", [{"api_key": key, "api_base": server.url} for key in "ab"])
    results = judged(None, save_run(tmp_path / "m", ["x" * 20_000]), judge_model="j", api_pool_file=pool)
    assert results.rows[0].overall.tally.solved == 1 and any("shortened" in w for w in results.warnings)
    assert [headers["Authorization"] for headers in server.headers] == ["Bearer a", "Bearer b", "Bearer a"]


def test_rules_come_before_the_judge_and_unsure_gets_the_steps(judged, serve, tmp_path):
    server = serve(lambda body: verdict(body, "Solved") if asked(body) == "parse_answer_status" else echo(body))
    results = judged(server, save_run(tmp_path / "m", ["Unsure", None, " "]))
    assert results.rows[0].overall.tally == Tally(solved=1, unsolved=2)
    assert ["at noon" in body["messages"][-1]["content"] for body in server.bodies] == [False, True]


def test_the_majority_decides_and_sopr_counts_every_round(judged, serve, tmp_path):
    votes = {"a": ["Solved", "Solved", "Unsolved", "Solved"], "b": ["Solved", "Unsolved"] * 2}
    server = serve(lambda body: verdict(body, votes[final_answers(body)[0]].pop()))
    score = judged(server, save_run(tmp_path / "m", "ab"), evaluate_times=4).rows[0].overall
    assert (score.tally, score.pass_rate.value, score.rates["sopr"].value) == (Tally(solved=1, unsure=1), 50, 62.5)
    assert len({body["seed"] for body in server.bodies}) == 8


def test_toolevals_table_with_its_coins_worked_out(judged, score, serve, tmp_path):
    run, server = save_run(tmp_path / "m", ["Solved", "Unsolved", "Unsolved", "Unsure"]), serve(echo)
    ours = judged(server, run, solvability=True, evaluate_times=4).rows[0]
    # The unsolvable second query passes, and the fourth does on two heads or more out of four.
    expected = 100 * (1 + 1 + 0 + 11 / 16) / 4
    assert (ours.overall.pass_rate.value, ours.overall.rates["tooleval_pass_rate"].value) == (25, expected)
    assert ours.failures == {"task unsolvable": 1, "wrong answer": 1, "judge unsure": 1}
    results = judged(server, run, compat="toolbench", evaluate_times=4)
    assert (results.rows[0].overall.pass_rate.value, results.judging.asked) == (expected, 0)
    file = tmp_path / "out/pass_rate/m/G1_tool_m.json"
    entry = json.loads(file.read_text())["2"]
    assert (entry["passed"], entry["failed"], entry["task_solvable"]) == (4, 0, "TaskStatus.Unsolvable")
    assert score(file)["tooleval_pass_rate"] == round(expected, 1)


def test_fac_is_a_question_of_its_own(judged, serve, tmp_path):
    server = serve(lambda body: verdict(body, "Solved" if asked(body) == "check_final_answer" else "Unsolved"))
    score = judged(server, save_run(tmp_path / "m", ["x", None]), fac=True).rows[0].overall
    assert (score.pass_rate.value, score.rates["fac"].value) == (0, 50)


def test_pairs_are_judged_in_both_orders(judged, serve, tmp_path):
    theirs = ["Solved", "Solved at length", "Solved a", "Solved", "Unsolved at length", "Unsolved"]
    ours = ["Solved at length", "Solved", "Solved b", "Solved", "Solved"]
    server = serve(echo)
    results = judged(server, save_run(tmp_path / "ref", theirs), save_run(tmp_path / "new", ours))
    preferences = [query.preference for query in results.queries if query.run == "new"]
    assert preferences == ["win", "loss", "tie", "tie", "win", None]
    comparison, score = results.comparisons[0], results.row("new").overall
    assert (comparison.judged_pairs, round(comparison.flip_rate)) == (3, 33)
    assert (score.win_rate.value, round(score.rates["sowr"].value)) == (60, 40)
    # The fourth answer is the same in both runs, and is judged once.
    assert Counter(map(asked, server.bodies)) == {"check_answer_status": 10, "select_better_answer": 6}


def test_win_rate_run_twice_has_the_same_votes(cli, serve, tmp_path):
    save_run(tmp_path / "ref", ["Solved"]), save_run(tmp_path / "new", ["Solved at length"])
    server = serve(echo)
    flags = ("--converted_answer_path", tmp_path, "--reference_model", "ref", "--output_model", "new", "--local")
    flags += ("--test_ids", save(tmp_path / "ids.json", [1]), "--save_path", tmp_path / "out", "--base_url", server.url)
    for _ in range(2):
        assert cli("evaluate", "win-rate", *flags)[0] == 0
        entry = json.loads((tmp_path / "out/G1_tool_ref_new.json").read_text())["1"]
        assert (entry["ref"], entry["new"], entry["round_1"], len(server.bodies)) == (0, 2, "complete", 8)


def test_a_verdict_belongs_to_its_judge_and_its_prompt(judged, serve, tmp_path):
    server, run = serve(echo), save_run(tmp_path / "m", ["Solved", "Solved"])
    assert judged(server, run).judging.asked == 2
    stored = sorted((tmp_path / "out/verdicts").iterdir())
    assert json.loads(stored[0].read_text())["judge"] == "judge at temperature 0"
    stored[0].write_text('{"toolgrove_verd')
    assert judged(server, run).judging.asked == 1
    assert judged(server, save_run(run, ["Solved", "Unsolved"])).judging.asked == 1
    assert judged(server, run, judge_model="another").judging.asked == 2
    assert judged(server, run).judging.asked == 0
    assert judged(server, run, overwrite=True).judging.asked == 2


def test_an_edited_evaluator_is_another_judge(judged, tmp_path):
    run, code = save_run(tmp_path / "m", ["x"]), tmp_path / "mine.py"
    for body, expected in [("'Solved'", Tally(solved=1)), ("'Unsolved', 'why'", Tally(unsolved=1)), ("1 / 0", None)]:
        code.write_text(f"async def grade(question):\n    return {body}\n")
        results = judged(None, run, evaluator=f"{code}:grade")
        assert results.rows[0].overall.tally == (expected or Tally(judge_errors=1))
    assert "ZeroDivisionError" in results.queries[0].reason


def test_so_is_one_whose_imports_were_edited(judged, tmp_path):
    run, code = save_run(tmp_path / "m", ["x"]), tmp_path / "mine.py"
    code.write_text("def grade(question):\n    return 'Solved'\n\ndef rules():\n    import grading_rules\n")
    asked = []
    for text in ("STRICT = True", "STRICT = True", "STRICT = False"):
        (tmp_path / "grading_rules.py").write_text(text)
        asked.append(judged(None, run, evaluator=f"{code}:grade").judging.asked)
    assert asked == [1, 0, 1]


def test_calls_in_flight_reach_the_limit_and_no_more(judged, tmp_path):
    held, most, full = 0, 0, asyncio.Event()

    async def judge(question):
        nonlocal held, most
        held += 1
        most = max(most, held)
        if held == 64:
            full.set()
        await asyncio.wait_for(full.wait(), 30)
        await asyncio.sleep(0.01)
        held -= 1
        return "Solved"

    results = judged(None, save_run(tmp_path / "m", ["x"] * 200), evaluator=judge, max_eval_threads=64)
    assert (results.rows[0].overall.tally.solved, most) == (200, 64)


def test_calls_are_spaced_by_the_rate_limit(judged, monkeypatch, tmp_path):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    judged(None, save_run(tmp_path / "m", "abcd"), evaluator=lambda question: "Solved", requests_per_minute=0.1)
    assert [max(wait, 0) for wait in waits] == pytest.approx([0, 600, 600, 600], abs=30)


def test_killed_and_resumed(judged, serve, tmp_path):
    words = ("Solved", "Unsolved", "Unsure", "Solved at length")
    runs = [save_run(tmp_path / f"m{step}", [f"{words[n * step % 4]} {step}" for n in range(20)]) for step in (1, 3)]
    whole = serve(echo)
    judged(whole, *runs, evaluate_times=2, output=tmp_path / "whole")

    answered, release = [], threading.Event()

    def stalls(body):
        if len(answered) >= 60:
            release.wait(120)
        else:
            answered.append(body)
        return echo(body)

    first = serve(stalls)
    flags = ("--judge_model", "judge", "--base_url", first.url, "--evaluate_times", 2, "--max_eval_threads", 4)
    command = (sys.executable, "-m", "engine", "evaluate", *runs, *flags, "--local", "--output", tmp_path / "out")
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            wait_until(lambda: len(first.bodies) - len(answered) == 4 and len(answered) >= 60)
        finally:
            process.send_signal(signal.SIGKILL)
            release.set()

    second = serve(echo)
    results = judged(second, *runs, evaluate_times=2, unchanged="endpoint")
    assert results.judging.reused == len(answered)
    assert sorted(map(json.dumps, answered + second.bodies)) == sorted(map(json.dumps, whole.bodies))
    for name in ("leaderboard.csv", "queries.csv", "pass_rate/m3/G1_tool_m3.json", "preference/G1_tool_m1_m3.json"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
