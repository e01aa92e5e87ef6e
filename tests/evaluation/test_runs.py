import csv
import json

import pyarrow.parquet
import pytest

import engine
from engine.evaluation.results import Tally
from tests.evaluation.scripted import converted, echo, first_word, save, save_run
from tests.support import scripted


class Sayer:
    """Calls an invented tool, and then answers with the query's first word."""

    async def complete(self, request):
        word = request.messages[1].content.split()[0]
        if word == "fail":
            raise RuntimeError("the model is down")
        if len(request.messages) == 2:
            return scripted.reply(scripted.call("invented"))
        return scripted.give_up() if word == "quit" else scripted.answer(word)


def infer(folder, words, **settings):
    queries = [{"query": word, "query_id": f"q_{n}", "expected": "Solved"} for n, word in enumerate(words)]
    settings |= {"backbone_model": Sayer, "tools": [scripted.tide], "local": True}
    engine.infer(queries, output_answer_file=folder, **settings)
    return folder


def test_exact_scores_need_no_judge(judged, tmp_path):
    run = infer(tmp_path / "run", ["Solved", "Solved", "wrong", "quit", "fail", "Solved"])
    for name in ("q_5_CoT@1.json", "records/q_5.json", "trajectories/q_5.json"):
        (run / name).unlink()
    results = judged(None, run, price="run=1000,5000")
    row = results.rows[0]
    assert row.overall.tally == Tally(solved=2, unsolved=2, failed=1, missing=1)
    assert row.failures == {"wrong answer": 1, "gave up": 1, "outage during the run": 1, "no answer file": 1}
    assert (row.judge, round(row.overall.pass_rate.value)) == ("exact scorer", 33)
    spend = row.spend
    assert (spend.tokens, spend.model_calls, spend.invented_rate, spend.cost) == (24, 2, 50, pytest.approx(0.04))
    assert "the model is down" in results.queries[4].reason
    assert any("outage" in warning for warning in results.warnings)


class Typist:
    """Types the word, with a slip if it has an even number of letters."""

    async def complete(self, request):
        word = request.messages[1].content.split()[-1].strip(".")
        typed = sum(message.role == "tool" for message in request.messages)
        if typed == len(word):
            return scripted.answer()
        return scripted.reply(scripted.call("type_letter", letter=word[typed] if len(word) % 2 else "q"))


def test_a_suites_checks_become_rates(judged, tmp_path):
    run = engine.infer(task="typewriter-1", backbone_model=Typist, output_answer_file=tmp_path / "m", local=True)
    solved = run.summary["solved"]
    results = judged(None, tmp_path / "m")
    score = results.row("m").subsets["typewriter-1"]
    assert 0 < solved < 20 and not results.warnings
    assert {name: rate.value for name, rate in score.rates.items()} == pytest.approx(
        {"exact_state": 5 * solved, "exact_steps": 100}
    )
    assert (score.means, results.row("m").failures) == ({"step_ratio": 1}, {"wrong final state": 20 - solved})


def test_a_check_is_a_rate_of_the_cases_that_expect_it(judged, tmp_path):
    cases = [engine.Case("yes", "yes"), engine.Case("no", "yes"), engine.Case("Anything", steps=[])]
    flags = {"backbone_model": Sayer, "tools": [scripted.tide], "local": True}
    engine.infer(task=engine.Suite(draw=lambda dice, split: cases), output=tmp_path / "m", **flags)
    assert judged(None, tmp_path / "m").row("m").overall.rates["exact_answer"].value == 50


def test_a_judge_is_measured_against_exact_scores_and_does_not_replace_them(judged, tmp_path):
    run = infer(tmp_path / "run", ["Solved", "Solved", "wrong", "quit"])
    results = judged(None, run, evaluator=lambda question: "Solved")
    assert results.rows[0].overall.pass_rate.value == 50
    (agreement,) = results.agreements
    assert agreement.confusion == {"solved": {"solved": 2}, "unsolved": {"solved": 1}}
    assert (round(agreement.rate.value), round(agreement.baseline), agreement.kappa) == (67, 67, 0)


def test_agreement_with_labels(judged, tmp_path):
    runs = [save_run(tmp_path / name, ["Solved", "Unsolved", "Solved"]) for name in "ab"]
    labels = tmp_path / "labels.csv"
    labels.write_text("Query ID,label,run\n1.0,Solved,a\n2,FALSE,a\n3,unsolved,b\n")
    (agreement,) = judged(None, *runs, evaluator=first_word, labels=labels).agreements
    assert (agreement.answers, round(agreement.rate.value), agreement.kappa) == (3, 67, pytest.approx(0.4))
    with pytest.raises(engine.InputError, match="entry 1: there are 2 attempts at query 1; add run"):
        judged(None, *runs, evaluator=first_word, labels=save(tmp_path / "l.json", [{"query_id": 1, "label": True}]))
    label = {"query_id": 1, "label": "Solved", "run": "a", "repeat": 0.0}
    assert judged(None, *runs, evaluator=first_word, labels=save(tmp_path / "l.json", label)).agreements[0].answers == 1
    with pytest.raises(engine.InputError, match=r"no such attempt \(query 1, run A, repeat 0\)"):
        judged(None, *runs, evaluator=first_word, labels=save(tmp_path / "l.json", label | {"run": "A"}))


def test_subsets_weigh_equally_and_runs_are_paired(judged, tmp_path):
    for name, large, small in (("old", "Unsolved", "Solved"), ("new", "Solved", "Solved")):
        save_run(tmp_path / name, [large] * 8, "G3_instruction")
        save_run(tmp_path / name, [small] * 2, "G1_category")
    save(tmp_path / "ids/G3_instruction.json", list(range(1, 9)))
    save(tmp_path / "ids/G1_category.json", [1, 2, 3, 4])
    runs = (tmp_path / "new", tmp_path / "old")
    results = judged(None, *runs, evaluator=first_word, test_ids=tmp_path / "ids", reference="old")
    assert results.subsets == ("G1_category", "G3_instruction") and not results.warnings
    assert [row.overall.pass_rate.value for row in results.rows] == [75, 25]
    (comparison,) = results.comparisons
    assert (comparison.run, comparison.difference.value, comparison.p_value) == ("new", 50, 2 / 2**8)


def test_repeats_give_pass_at_k(judged, tmp_path):
    rounds = [["Solved", "Solved", "Unsolved"], ["Solved", "Unsolved", "Unsolved"], ["Solved", "Unsolved", "Unsolved"]]
    runs = [f"m={save_run(tmp_path / f'seed{n}', texts)}" for n, texts in enumerate(rounds)]
    (row,) = judged(None, *runs, evaluator=first_word).rows
    rates = {name: rate.value * 9 / 100 for name, rate in row.overall.rates.items() if name.startswith("pass")}
    assert rates == pytest.approx({"pass@2": 5, "pass@3": 6, "pass^2": 3, "pass^3": 3})
    assert (row.repeats, row.overall.pass_rate.value) == (3, pytest.approx(400 / 9))


def test_different_judges_warn_and_stale_verdicts_are_not_used(judged, serve, tmp_path):
    old, new = save_run(tmp_path / "old", ["Solved", "Solved"]), save_run(tmp_path / "new", ["Solved b", "Solved b"])
    server = serve(echo)
    judged(server, old, judge_model="earlier", output=tmp_path / "earlier")
    save_run(old, ["Solved", "Unsolved"])
    results = judged(server, old, new, pass_rate_result_path=tmp_path / "earlier/pass_rate")
    assert results.row("old").overall.tally == Tally(solved=1, unsolved=1)
    warnings = " ".join(results.warnings)
    assert "the runs have different judges" in warnings and "1 verdicts are about other answers" in warnings


def test_runs_of_other_queries_warn(judged, tmp_path):
    runs = [save(tmp_path / f"{query}.json", {1: converted("Solved", query)}) for query in ("one", "other")]
    assert any("different queries" in warning for warning in judged(None, *runs, evaluator=first_word).warnings)


def test_text_stays_text(cli, serve, tmp_path):
    text, query = "Solved [red]\x1b[2J \ud800", '=HYPERLINK("x")'
    run = save(tmp_path / "a.json", {"@1": converted(text, query)})
    flags = ("--judge_model", "j", "--base_url", serve(echo).url, "--local", "--output", tmp_path / "out")
    code, out, _ = cli("evaluate", f"[bold]+m={run}", *flags)
    assert code == 0 and "[bold]+m" in out and "100.0 [20.7, 100.0]" in out
    with (tmp_path / "out/queries.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["query"], row["query_id"]) == (f"'{query}", "'@1")
    (row,) = pyarrow.parquet.read_table(tmp_path / "out/queries.parquet").to_pylist()
    assert (row["query"], row["outcome"], row["tokens"]) == (query, "solved", None)
    board = pyarrow.parquet.read_table(tmp_path / "out/leaderboard.parquet").to_pylist()
    assert [(row["subset"], row["pass_rate"]) for row in board] == [("mean", 100), ("all", 100)]
    assert json.loads((tmp_path / "out/results.json").read_text())["toolgrove_evaluation"] == 1


def test_uris_work_for_runs_and_results(judged, tmp_path):
    infer(tmp_path / "m/G1_tool", ["Solved"])
    results = judged(None, (tmp_path / "m").as_uri(), output=(tmp_path / "results").as_uri())
    assert results.row("m").subsets["G1_tool"].tally.solved == 1 and (tmp_path / "results/queries.csv").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "at least one run"),
        ("nowhere", "nowhere: no such file or folder"),
        ("empty", "it holds no run"),
        ("a/m", "needs a judge"),
        ("a/m --judge_model j", "--base_url is needed"),
        ("a/m --judge_model j --judge_path p", "only one of"),
        ("a/m b/m", "would both be named m"),
        ("x=a/m x=a/m", "is given twice"),
        ("a/m --reference z", "no run is named z"),
        ("a/m --price m=1", "expected NAME=PROMPT,COMPLETION"),
        ("a/m --evaluate_times 0", "evaluate_times: Input should be greater"),
        ("a/m --leaderboard ids.json", "expected a header line with the column Method"),
        ("a/m --leaderboard board.csv", "board.csv: line 2: winrate: expected a number"),
        ("a/m --evaluator ids.json:f", "importing it failed"),
        ("a/m --pass_rate_result_path empty", "it holds no <subset>_<run>.json"),
        ("ids.json", "expected an object keyed by query id"),
        ("mixed", "choose one with --method"),
        ("mixed --method CoT@1", "1_CoT@1.json: not an answer file: it has no 'answer_generation'"),
        ("score a/m/G1_tool.json", "query 1: not a pass-rate result: it has no 'is_solved'"),
        ("convert --method CoT", "--answer_dir is needed"),
        ("convert --method DFS --answer_dir a/m", "there is no answer file with DFS in its name"),
        ("pass-rate --converted_answer_path a --reference_model m", "--test_ids is needed"),
    ],
)
def test_bad_input_gives_one_line_and_writes_nothing(cli, monkeypatch, tmp_path, words, message):
    monkeypatch.chdir(tmp_path)
    for name in ("a/m", "b/m"):
        save_run(tmp_path / name, ["Solved"])
    for name in ("mixed/1_CoT@1.json", "mixed/1_CoT@10.json", "empty/.hidden"):
        save(tmp_path / name, {})
    save(tmp_path / "ids.json", [1])
    (tmp_path / "board.csv").write_text("Method,WinRate\nA,high\n")
    code, out, err = cli("evaluate", *words.split())
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err
    assert not (tmp_path / "evaluation").exists()
