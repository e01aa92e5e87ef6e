import csv
import json

import pytest

from engine import InputError
from engine.toolbench.converted import convert, read_converted
from engine.toolbench.importer import import_answer
from engine.toolbench.subsets import read_leaderboard
from tests.evaluation.scripted import TOOLS, asked, converted, echo, save, save_run, verdict
from tests.support.servers import tool_call

COT, DFS, SET = "virtual_chatgpt_cot", "virtual_chatgpt_dfs", "G1_instruction"


@pytest.fixture
def stb(shared):
    return shared / "data/stabletoolbench"


@pytest.fixture
def three(tmp_path):
    return save(tmp_path / f"ids/{SET}.json", {"588": 0, "608": 0, "1073": 0}).parent


def sheet(path):
    with path.open(newline="") as file:
        return {row["query_id"]: row for row in csv.DictReader(file, delimiter="\t")}


@pytest.mark.parametrize(("model", "method"), [(COT, "CoT@1"), (DFS, "DFS_woFilter_w2")])
def test_convert_gives_upstreams_file(cli, stb, tmp_path, model, method):
    output = tmp_path / "new/converted.json"
    flags = ("--answer_dir", stb / "answer" / model / SET, "--method", method, "--output", output)
    assert cli("evaluate", "convert", *flags)[0] == 0
    # Upstream's queries are in the order of a directory listing.
    theirs = json.loads((stb / f"converted/{model}/{SET}.json").read_text())
    assert output.read_text() == json.dumps({key: theirs[key] for key in sorted(theirs, key=int)})


def test_golden_values_come_out_of_the_stored_verdicts(score, stb, three):
    for ending in ("json", "csv"):
        cot, dfs = (score(stb / f"pass_rate/{m}/{SET}_{m}.{ending}", "--test_ids", three) for m in (COT, DFS))
        assert (cot["pass_rate"], cot["sopr"], cot["sopr_std"], cot["missing"]) == (66.7, 66.7, 0.0, 0)
        assert (dfs["pass_rate"], dfs["sopr"], dfs["sopr_std"]) == (100.0, 100.0, 0.0)
        pair = score(stb / f"preference/{SET}_{COT}_{DFS}.{ending}", "--test_ids", three)
        assert (pair["run"], pair["win_rate"], pair["sowr"], pair["tie_rate"]) == (DFS, 100.0, 100.0, 0.0)
    whole = score(stb / f"pass_rate/{COT}/{SET}_{COT}.json", "--test_ids", stb / f"queries/{SET}.json")
    assert (whole["pass_rate"], whole["missing"]) == (1.2, 160)


def test_steps_write_upstreams_files(cli, score, serve, stb, three, tmp_path):
    server = serve(lambda body: verdict(body, 0 if asked(body) == "select_better_answer" else "Solved"))
    common = ("--converted_answer_path", stb / "converted", "--test_ids", three, "--evaluate_times", 3, "--local")
    common += ("--base_url", server.url)
    for model in (COT, DFS):
        ours, name = tmp_path / "pass" / model, f"{SET}_{model}"
        assert cli("evaluate", "pass-rate", *common, "--reference_model", model, "--save_path", ours)[0] == 0
        entries = json.loads((ours / f"{name}.json").read_text())
        assert {entry.pop("toolgrove")["judge"] for entry in entries.values()} == {
            "gpt-3.5-turbo-16k at temperature 0.2"
        }
        assert entries == json.loads((stb / f"pass_rate/{model}/{name}.json").read_text())
        rows, theirs = sheet(ours / f"{name}.csv"), sheet(stb / f"pass_rate/{model}/{name}.csv")
        assert [list(row.items())[:-1] for row in rows.values()] == [list(theirs[key].items())[:-1] for key in rows]

    del server.bodies[:]
    flags = ("--reference_model", COT, "--output_model", DFS, "--save_path", tmp_path / "pref")
    flags += ("--use_pass_rate", "true", "--pass_rate_result_path", stb / "pass_rate")
    assert cli("evaluate", "win-rate", *common, *flags)[0] == 0
    assert list(map(asked, server.bodies)) == ["select_better_answer"] * (2 * 2 * 3)
    name = f"{SET}_{COT}_{DFS}"
    assert sheet(tmp_path / f"pref/{name}.csv")["588"] == sheet(stb / f"preference/{name}.csv")["588"]
    pair = score(tmp_path / f"pref/{name}.json")
    assert (pair["wins"], pair["ties"], pair["flip_rate"]) == (1, 2, 100.0)


def test_a_report_from_upstreams_answers_and_verdicts_needs_no_judge(judged, stb, three):
    runs = (stb / "answer" / COT, stb / "answer" / DFS)
    results = judged(None, *runs, test_ids=three, pass_rate_result_path=stb / "pass_rate")
    assert [round(row.overall.rates["sopr"].value, 1) for row in results.rows] == [66.7, 100.0]
    assert results.row(COT).failures == {"no final answer": 1}
    tree = next(query.tree for query in results.queries if (query.run, query.query_id) == (DFS, "588"))
    path = [step for step in tree if step.chosen]
    assert len(path) < len(tree) and (path[0].parent, path[-1].name, path[-1].code) == (None, "Finish", 3)


def test_all_of_tooleval_loads(judged, shared):
    root = shared / "data/toolbench/tooleval"
    boards = sorted(root.glob("*.csv"))
    results = judged(None, root / "gpt-3.5-turbo_CoT", leaderboard=boards, evaluator=lambda question: "Solved")
    ours = results.rows[0]
    solved = {subset: score.tally.solved for subset, score in ours.subsets.items()}
    assert solved == {"G1_instruction": 64, "G1_tool": 68, "G2_instruction": 31, "G3_instruction": 38}
    assert (ours.overall.tally.total, ours.failures["gave up"]) == (400, 34)
    assert sum(row.imported for row in results.rows) == 14
    assert results.row("GPT4-DFSDT").subsets["G1_tool"].win_rate.value == 71.5
    rate = results.row("llama-65B-finetuned-5k_CoT").overall.win_rate
    assert (rate.value, rate.low) == pytest.approx((67.5, 63.75), abs=0.01)
    assert results.row("gpt-3.5-turbo_CoT (imported)").overall.win_rate.value == 50
    assert any("different judges" in warning for warning in results.warnings)


def test_tool_calls_beside_a_null_function_call_are_steps():
    history = [
        {"role": "system", "content": ""},
        {"role": "user", "content": "q"},
        {"role": "assistant", "function_call": None, "tool_calls": [tool_call("tide", "{}")]},
        {"role": "tool", "content": "noon"},
    ]
    parallel = {"role": "assistant", "tool_calls": [tool_call("a", "{}"), tool_call("b", "{}")]}
    results = [{"role": "tool", "content": text} for text in "AB"]

    def steps(history):
        generation = {"valid_data": True, "final_answer": "", "query": "q", "function": TOOLS}
        answer = convert(import_answer({"answer_generation": generation | {"train_messages": [history]}}))
        return [(turn.name, turn.message["response"]) for turn in answer.turns]

    assert steps(history) == [("tide", "noon")]
    assert steps([*history[:2], parallel, *results]) == [("a", "A"), ("b", "B")]


@pytest.mark.parametrize(
    ("finish", "text"),
    [
        ('{"return_type": "give_answer", "final_answer": "give_up_and_restart"}', "give_up_and_restart"),
        ('{"return_type": "give_up_and_restart", "final_answer": "no"}', None),
        ('{"return_type": "give_answer", "final_answer": " "}', None),
        ('{"return_type": "give_answer"}', None),
        ('{"return_type": "give_answer", "final_answer": "cut sho', "cut sho"),
        ("plain words", "plain words"),
    ],
)
def test_the_final_answer(tmp_path, finish, text):
    entry = converted("x")
    entry["answer"]["final_answer"] = finish
    assert read_converted(save(tmp_path / "a.json", {1: entry}))["1"].text == text


def test_the_test_set_is_the_denominator(score, tmp_path):
    file = save(tmp_path / "a.json", {key: {"is_solved": {"0": "AnswerStatus.Solved"}} for key in (1, 2, 9)})
    for ids in ({"1": 0, "2": 0, "3": 0, "4": 0}, [1, "2", 3.0, 4], [{"query_id": n} for n in (1, 2, 3, 4)]):
        scores = score(file, "--test_ids", save(tmp_path / "ids.json", ids))
        assert (scores["pass_rate"], scores["solved"], scores["missing"]) == (50.0, 2, 2)
        assert "1 of the file's queries" in scores["warnings"][0]


def test_stored_rounds(score, tmp_path):
    def scored(*queries):
        return score(save(tmp_path / "a.json", {n: {"is_solved": dict(enumerate(q))} for n, q in enumerate(queries)}))

    scores = scored(["Solved"], ["Unsolved"], ["Hard to say!!"])
    assert (scores["solved"], scores["unsolved"], scores["judge_errors"]) == (1, 1, 1)
    assert scored(["?"], ["?"], ["Unsolved"])["pass_rate"] is None
    # The second query has no second round, which upstream would score as 0.
    scores = scored(["Solved", "Unsure"], ["Solved"])
    assert (scores["sopr"], scores["sopr_std"], scores["unsure"]) == (87.5, 12.5, 1)


def test_toolevals_file_and_facs(score, tmp_path):
    entry = {"is_solved": "AnswerStatus.Unsolved", "task_solvable": "TaskStatus.Unsure", "passed": 2, "failed": 2}
    scores = score(save(tmp_path / "a.json", {1: entry, 2: entry | {"passed": 1, "failed": 3}}))
    assert (scores["pass_rate"], scores["tooleval_pass_rate"]) == (0.0, 50.0)
    fac = tmp_path / "fac.csv"
    fac.write_text("query,final_answer,evaluation,prompt\nq,a,Status: Solved,p\nq,a,Unsolved,p\nq,,Solved,p\n")
    scores = score(fac, "--test_ids", save(tmp_path / "ids.json", [5, 6, 7, 8]))
    assert (scores["fac"], scores["unsolved"], scores["missing"]) == (25.0, 2, 1)


def test_leaderboard_as_a_spreadsheet_saves_it(tmp_path):
    path = tmp_path / "board.csv"
    path.write_bytes("\ufeffResults\r\n\r\nMethod;WinRate;g1_tool_WinRate;\r\n;;;\r\nA;0,5;25%;\r\n".encode())
    assert read_leaderboard(path)[0].rates == {"": (50, None), "G1_tool": (25, None)}
    path.write_text("Method,Win Rate\nA,0.7\nB,0.6\nTotal,1.3\n")
    with pytest.raises(InputError, match="line 4: winrate: expected a number from 0 to 1,"):
        read_leaderboard(path)


def test_upstreams_verdicts_are_not_overwritten(cli, serve, tmp_path):
    theirs = save(tmp_path / "pass/G1_tool_m.json", {"1": {"is_solved": {"0": "AnswerStatus.Unsolved"}}})
    flags = ("--converted_answer_path", save_run(tmp_path / "m", ["Solved"]).parent, "--reference_model", "m")
    flags += ("--test_ids", save(tmp_path / "ids.json", [1]), "--save_path", theirs.parent)
    flags += ("--local", "--base_url", serve(echo).url)
    code, _, err = cli("evaluate", "pass-rate", *flags)
    assert code == 2 and "another judge" in err and "Unsolved" in theirs.read_text()
    assert cli("evaluate", "pass-rate", *flags, "--overwrite")[0] == 0
    assert "Unsolved" not in theirs.read_text()
