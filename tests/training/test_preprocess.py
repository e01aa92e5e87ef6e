import gc
import json
import shutil
import tracemalloc

import pytest

from engine import infer
from engine.core.errors import InputError
from engine.core.model import Completion, Message
from engine.data.preprocess import preprocess
from engine.data.rows import digest, read_header, read_pairs, read_rows
from engine.formats.base import FormatOptions
from engine.formats.hermes import Hermes
from engine.formats.pack import load_pack
from engine.formats.toolllama import ToolLlama
from engine.formats.xlam import Xlam
from engine.models.text import Prompter
from tests.support import scripted
from tests.support.scripted import Script, answer, call, give_up, reply
from tests.support.tiny import SMALL, tokenizer

DFS = "DFS_woFilter_w2"
BREST, OBAN = reply(call("tide", port="Brest"), thought="Brest."), reply(call("tide", port="Oban"), thought="Oban.")
DEPTH = reply(call("depth", metres=2), thought="How deep?")
BACKTRACKING = (BREST, give_up(), OBAN, DEPTH, answer("6"))


@pytest.fixture
def searched(tmp_path):
    """Search one query, whose right answer is 6. Returns the run's folder and the model's requests."""

    def search(*replies, name="run", method=DFS, **settings):
        script = Script(*replies)
        query = {"query": "How deep at high tide?", "query_id": "a_1", "expected": "6"}
        settings |= {"tools": scripted.__file__, "method": method, "single_chain_max_step": 30, "local": True}
        assert infer([query], backbone_model=lambda: script, output_answer_file=tmp_path / name, **settings).ok
        assert not script.replies
        return tmp_path / name, script.requests

    return search


@pytest.fixture
def out(tmp_path):
    return str(tmp_path / "out/rows.jsonl")


@pytest.mark.parametrize(("name", "kind"), [("toolllama", ToolLlama), ("hermes", Hermes), ("xlam", Xlam)])
def test_each_prompt_is_the_one_that_the_search_sent(searched, out, name, kind):
    run, requests = searched(*BACKTRACKING)
    assert preprocess(tool_data_dir=run, output_file=out, format=name).written == 3
    format, rows = kind(load_pack(), FormatOptions()), list(read_rows(out))
    assert len({row.tree for row in rows}) == 1
    assert [row.prompt for row in rows] == [Prompter(format).prompt(request) for request in requests[2:]]
    assert ["Earlier attempts" in row.prompt for row in rows] == [True, False, False]
    assert rows[1].reply == format.supervise(DEPTH.message)
    assert (read_header(out).format, read_header(out).pack) == (name, load_pack().settled(own=False))


def test_a_model_gives_its_chat_template_and_its_control_tokens(searched, out):
    run, _ = searched(reply(call("tide", port="<repo_name>")), answer("6"))
    summary = preprocess(tool_data_dir=run, output_file=out, format="xlam", model_path=SMALL)
    (row,) = read_rows(out)
    assert summary.dropped == {"the reply spells a control token": 1}
    assert row.prompt.endswith("<|im_start|>assistant\n") and "high at <\u200brepo_name>" in row.prompt
    assert read_header(out).template == digest(tokenizer().hf.chat_template)


def test_without_hints_each_row_extends_the_last(searched, out):
    preprocess(tool_data_dir=searched(*BACKTRACKING)[0], output_file=out, drop_hints=True)
    first, second, _ = read_rows(out)
    assert second.prompt.startswith(first.prompt + first.reply)


def test_a_thought_alone_joins_the_call_after_it(searched, out):
    run, _ = searched(reply(thought="Hm."), reply(call("tide", port="Oban")), answer("6"))
    assert not preprocess(tool_data_dir=run, output_file=out).dropped
    first, second = read_rows(out)
    assert first.reply == 'Thought: Hm.\nAction: tide\nAction Input: {"port": "Oban"}'
    assert second.prompt.startswith(first.prompt + first.reply)


def test_a_dry_run_shows_the_supervised_text_and_every_reason(searched, cli, tmp_path):
    run, _ = searched(
        Completion(Message("assistant", "Action"), problem="no input"),
        reply(call("sail")),
        reply(call("tide", port=3)),
        reply(call("tide", port="Oban"), call("tide", port="Brest")),
        reply(call("tide", port="</s>")),
        reply(call("tide", port="Mull"), thought="\x1b[2J"),
        answer("6"),
    )
    code, shown, err = cli("preprocess", "--tool_data_dir", run, "--dry-run", "--output_file", tmp_path / "x")
    assert code == 0 and not (tmp_path / "x").exists()
    assert [line.partition("#")[2] for line in shown.splitlines() if line.startswith("dropped")] == [
        "1: the reply makes no call",
        "2: the reply calls a function that is not offered",
        "3: the arguments do not fit the function's schema",
        "4: the format cannot hold the reply's calls",
        "5: the reply spells a control token",
    ]
    assert '#6\n  | Thought:  [2J\n  | Action: tide\n  | Action Input: {"port": "Mull"}\n' in shown
    assert err.startswith("2 rows in the toolllama format, from 1 trees\n1 rows dropped: the reply makes no call")


def test_only_passed_paths(searched, out):
    runs = [
        searched(OBAN, answer("6"), name="right")[0],
        searched(OBAN, answer("7"), name="wrong")[0],
        searched(give_up(), name="quit")[0],
    ]
    summary = preprocess(tool_data_dir=runs, output_file=out)
    assert (summary.written, summary.dropped_trees) == (3, {"the answer did not pass": 1})
    assert not any(row.id.startswith("wrong/") for row in read_rows(out))
    assert preprocess(tool_data_dir=runs, output_file=out, keep_failed=True).written == 5
    summary = preprocess(tool_data_dir=runs, output_file=out, only_passed=True)
    assert summary.dropped_trees == {"the answer did not pass": 1, "the path gives up": 1}
    assert [row.id for row in read_rows(out)] == [f"right/a_1_{DFS}.json#{step}" for step in (1, 2)]
    with pytest.raises(InputError, match=r"no rows are left of 1 trees \(1 dropped: the answer did not pass"):
        preprocess(tool_data_dir=runs[1], output_file=out, only_passed=True)
    assert len(list(read_rows(out))) == 2


def test_a_good_step_and_its_failed_sibling_share_the_prompt_without_the_hint(searched, out):
    run, requests = searched(OBAN, BREST, give_up(), DEPTH, answer("6"))
    preprocess(tool_data_dir=run, output_file=out, pairs=True)
    (pair,) = read_pairs(out)
    assert pair.prompt == ToolLlama(load_pack(), FormatOptions()).render(requests[1])
    assert pair.chosen == 'Thought: How deep?\nAction: depth\nAction Input: {"metres": 2}'
    assert pair.rejected == 'Thought: Brest.\nAction: tide\nAction Input: {"port": "Brest"}'


def test_a_failed_attempt_is_paired_where_it_leaves_the_good_path(searched, out):
    run, _ = searched(OBAN, give_up(), OBAN, give_up(), OBAN, DEPTH, answer("6"), method="CoT@3")
    wrong, _ = searched(OBAN, DEPTH, answer("7"), name="wrong")
    preprocess(tool_data_dir=[run, wrong], output_file=out, pairs=True)
    gave_up, mistaken = read_pairs(out)
    assert gave_up.prompt.endswith('high at Oban"}\nAssistant: \n')
    assert gave_up.rejected.startswith("Thought: How deep?\nAction: Finish") and "depth" in gave_up.chosen
    assert mistaken.rejected == mistaken.chosen.replace("6", "7") != mistaken.chosen


def test_a_sibling_that_a_ranked_search_never_visited_has_not_failed(searched, out):
    votes = [reply(thought=letter) for letter in "AB"]
    run, _ = searched(OBAN, BREST, *votes, answer("6"), give_up(), *votes, method="DFS_w2")
    preprocess(tool_data_dir=run, output_file=out, pairs=True)
    assert ["give_up" in pair.rejected for pair in read_pairs(out)] == [True]


def test_a_run_in_other_words_is_reworded_only_when_asked(searched, tmp_path, out):
    (tmp_path / "p.yaml").write_text("system: Be brief.\nuser: 'Q: ${query}'\nretry: \"Not\\n${calls}\"\nfinish: End.")
    run, _ = searched(*BACKTRACKING, prompt_pack=tmp_path / "p.yaml")
    with pytest.raises(InputError, match="give the run's --prompt_pack"):
        preprocess(tool_data_dir=run, output_file=out)
    preprocess(tool_data_dir=run, output_file=out, prompt_pack="default")
    requests = searched(*BACKTRACKING, name="plain")[1]
    format = ToolLlama(load_pack(), FormatOptions())
    assert [row.prompt for row in read_rows(out)] == list(map(format.render, requests[2:]))


def test_a_damaged_file_is_counted_and_named(searched, cli, out):
    run, _ = searched(OBAN, answer("6"))
    (run / f"2_{DFS}.json").write_text('{"win": tr')
    (run / f"3_{DFS}.json").write_text("{}")
    (run / f"4_{DFS}0.json").write_text("another method")
    code, shown, err = cli("preprocess", "--tool_data_dir", run, "--output_file", out, "--json")
    assert code == 0 and json.loads(shown)["dropped_trees"] == {"the file cannot be read": 2}
    assert f"2_{DFS}.json: not an answer file" in err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--output_file x", "give --runs"),
        ("--tool_data_dir RUN", "--output is needed"),
        ("--tool_data_dir RUN --output_file RUN", "must name a file"),
        ("--tool_data_dir RUN/none --dry_run", "there is no answer file with DFS_woFilter_w2"),
        ("--tool_data_dir RUN --dry_run --method CoT@1", "there is no answer file with CoT@1"),
        ("--tool_data_dir RUN --dry_run --compat toolbench --pairs", "has no place for --pairs"),
        ("--tool_data_dir RUN --dry_run --format native", "needs --model"),
        ("--tool_data_dir RUN --dry_run --pass_rate_file a b", "one file for each folder"),
        ("--tool_data_dir RUN --dry_run --limit 0", "limit: Input should be greater"),
        ("--task maths --dry_run --pairs", "go together"),
    ],
)
def test_bad_input_is_one_line(searched, cli, flags, cause):
    run, _ = searched(answer("6"))
    code, _, err = cli("preprocess", *flags.replace("RUN", str(run)).split())
    assert code == 2 and cause in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("group", "other", "order"), [("G1", "G2", (59, 10, 11, 57, 69)), ("G2", "G1", (52, 10, 127, 119, 102))]
)
def test_compat_writes_toolbench_s_file_byte_for_byte(shared, cli, tmp_path, group, other, order):
    """ToolBench's trees stand in the order in which its disk listed them; here each is a folder of its own."""
    data, pack, written = shared / "data/toolbench", tmp_path / "p.yaml", tmp_path / "out.json"
    golden = (data / f"train/toolllama_{group}_dfs.json").read_bytes()
    cli("format", "import", data / f"train/toolllama_{other}_dfs.json", "-o", pack)
    flags = "preprocess", "--compat", "toolbench", "--prompt_pack", pack, "--output_file", written, "--method", DFS
    for number in order:
        (tmp_path / str(number)).mkdir()
        shutil.copy(data / f"answer/{group}_answer/{number}_ChatGPT_{DFS}.json", tmp_path / str(number))
    assert cli(*flags, "--tool_data_dir", *(tmp_path / str(number) for number in order))[0] == 0
    assert written.read_bytes() == golden
    assert cli(*flags, "--tool_data_dir", data / f"answer/{group}_answer")[0] == 0
    assert sorted(json.loads(written.read_bytes()), key=str) == sorted(json.loads(golden), key=str)


def test_toolbench_trees_take_our_wording(shared, cli, out):
    folder = shared / "data/stabletoolbench/answer/virtual_chatgpt_dfs/G1_instruction"
    preprocess(tool_data_dir=folder, output_file=out, format="hermes", limit=1)
    queries = shared / "data/stabletoolbench/queries/G1_instruction.json"
    flags = "--input_query_file", queries, "--query_id", 588, "--compat", "toolbench"
    ours = cli("format", "render", "hermes", *flags)[1]
    # The query file lacks the tool's own description, which the recorded run had.
    assert next(read_rows(out)).prompt.partition("These are")[2] == ours.partition("These are")[2] != ""
    assert next(read_rows(out)).prompt.startswith(ours.partition("\n1.")[0] + "\n1.")


def test_a_judge_s_verdicts_choose_the_paths(shared, tmp_path, out):
    data, run = shared / "data/stabletoolbench", "virtual_chatgpt_cot"
    given = {"tool_data_dir": data / f"answer/{run}/G1_instruction", "method": "CoT@1", "output_file": out}
    verdicts = json.loads((data / f"pass_rate/{run}/G1_instruction_{run}.json").read_text())
    verdicts["608"]["is_solved"] |= {"0": "AnswerStatus.Unsolved", "2": "AnswerStatus.Unsolved"}
    (tmp_path / "verdicts.json").write_text(json.dumps(verdicts))
    summary = preprocess(**given, pass_rate_file=tmp_path / "verdicts.json")
    assert summary.dropped_trees == {"the answer did not pass": 1, "the search neither answered nor gave up": 1}
    assert {row.id.partition("_CoT")[0] for row in read_rows(out)} == {"G1_instruction/1073"}
    other = "virtual_chatgpt_dfs"
    with pytest.raises(InputError, match="2 dropped: the answer has no score or verdict"):
        preprocess(**given, pass_rate_file=data / f"pass_rate/{other}/G1_instruction_{other}.json")


def test_real_trees_give_pairs(shared, out):
    folders = sorted((shared / "data/toolbench/answer").iterdir())
    summary = preprocess(tool_data_dir=folders, output_file=out, pairs=True)
    assert {pair.id.partition("_Chat")[0] for pair in read_pairs(out)} == {"G1_answer/57", "G2_answer/52"}
    assert summary.dropped_trees["the path gives up"] == 3


def test_trees_are_not_kept_in_memory(shared, tmp_path, out):
    tree = shared / f"data/toolbench/answer/G2_answer/52_ChatGPT_{DFS}.json"
    for number in range(40):
        (tmp_path / f"{number}_{DFS}.json").symlink_to(tree)
    held = []
    tracemalloc.start()

    def watch(item):
        if len(held) in (11, 119):
            gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])

    preprocess(tool_data_dir=tmp_path, output_file=out, watch=watch)
    tracemalloc.stop()
    assert len(held) == 120 and held[-1] - held[11] < 5 * tree.stat().st_size
