"""Fed the recorded replies and results, the search must rebuild ToolBench's own answer files."""

import hashlib
import json

import pytest
import yaml

from engine.core.tools import Code
from engine.formats.pack import load_pack
from engine.toolbench.answers import train_messages
from engine.toolbench.wording import import_wording
from tests.support.recorded import rebuild

TREES = [f"G1_answer/{n}" for n in (10, 11, 57, 59, 69)] + [f"G2_answer/{n}" for n in (10, 52, 102, 119, 127)]


@pytest.fixture
def pack_file(shared, tmp_path, cli):
    assert (
        cli("format", "import", shared / "data/toolbench/train/toolllama_G2_dfs.json", "-o", tmp_path / "p.yaml")[0]
        == 0
    )
    return tmp_path / "p.yaml"


def assert_same_file(rebuilt):
    recorded, built, search, _ = rebuilt
    theirs, ours = recorded.pop("answer_generation"), built.pop("answer_generation")
    assert built == recorded
    if theirs.get("finish_type") == "give_up":
        # ToolBench picks one of the paths that gave up at random.
        paths = [train_messages(node) for node in search.root.walk() if node.code == Code.GAVE_UP]
        assert theirs["train_messages"] in paths and ours["train_messages"] in paths
        ours |= {key: theirs[key] for key in ("train_messages", "final_answer")}
    assert ours | {"total_tokens": theirs["total_tokens"]} == theirs


@pytest.mark.parametrize("name", TREES)
def test_dfsdt_rebuilds_the_tree(shared, pack_file, name):
    path = shared / f"data/toolbench/answer/{name}_ChatGPT_DFS_woFilter_w2.json"
    rebuilt = rebuild(path, load_pack(pack_file))
    assert rebuilt.built["tree"] == rebuilt.recorded["tree"]
    # The version that made this file also kept no path that gave up.
    if name != "G1_answer/69":
        assert_same_file(rebuilt)


@pytest.mark.parametrize("query_id", [588, 608, 1073])
@pytest.mark.parametrize(("folder", "method"), [("dfs", "DFS_woFilter_w2"), ("cot", "CoT@1")])
def test_stabletoolbench_answers_are_rebuilt(shared, pack_file, query_id, folder, method):
    path = shared / f"data/stabletoolbench/answer/virtual_chatgpt_{folder}/G1_instruction/{query_id}_{method}.json"
    assert_same_file(rebuild(path, load_pack(pack_file), method))


@pytest.mark.parametrize(("group", "count"), [("G1", 16), ("G2", 17)])
def test_prompts_equal_the_training_rows_byte_for_byte(shared, pack_file, cli, group, count):
    rows = json.loads((shared / f"data/toolbench/train/toolllama_{group}_dfs.json").read_text())
    expected = ["\n".join(f"{t['from'].title()}: {t['value']}" for t in row["conversations"]) for row in rows]
    rendered = []
    for path in (shared / f"data/toolbench/answer/{group}_answer").iterdir():
        for step, history in enumerate(json.loads(path.read_text())["answer_generation"].get("train_messages", []), 1):
            if "function_call" in history[-1]:
                flags = "--prompt_pack", pack_file, "--compat", "toolbench", "--step", step, "--with_reply"
                rendered.append(cli("format", "render", "toolllama", "--answer_file", path, *flags)[1])
    assert len(rendered) == count
    assert sorted(rendered) == sorted(expected)


def test_the_first_inference_prompt(shared, pack_file, cli):
    path = shared / "data/toolbench/answer/G1_answer/10_ChatGPT_DFS_woFilter_w2.json"
    render = "format", "render", "toolllama", "--answer_file", path, "--prompt_pack", pack_file
    prompt = cli(*render, "--compat", "toolbench")[1]
    assert (len(prompt), hashlib.sha256(prompt.encode()).hexdigest()[:16]) == (3219, "15077e7eed7348af")
    assert cli(*render)[1] == prompt.removesuffix("\n") + " \n"


@pytest.mark.parametrize("query_id", [588, 608, 1073])
def test_schemas_built_from_a_query_equal_the_recorded_ones(shared, tmp_path, cli, query_id):
    path = shared / f"data/stabletoolbench/answer/virtual_chatgpt_dfs/G1_instruction/{query_id}_DFS_woFilter_w2.json"
    (tmp_path / "p.yaml").write_text(yaml.safe_dump(import_wording(str(path))))
    queries = shared / "data/stabletoolbench/queries/G1_instruction.json"
    flags = "--query_id", query_id, "--prompt_pack", tmp_path / "p.yaml", "--compat", "toolbench"
    _, prompt, _ = cli("format", "render", "toolllama", "--input_query_file", queries, *flags)
    assert repr(json.loads(path.read_text())["answer_generation"]["function"]) in prompt


def test_importing_another_kind_of_file_is_refused(shared, cli):
    code, _, err = cli("format", "import", shared / "data/toolbench/instruction/G1_query.json")
    assert code == 2 and "G1_query.json: entry 1: not a ToolLLaMA training row" in err
