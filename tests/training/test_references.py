import pytest

from engine import infer
from engine.data.preprocess import preprocess
from engine.data.rows import read_header, read_pairs, read_rows
from engine.formats.base import FormatOptions
from engine.formats.toolllama import ToolLlama
from engine.tasks.suite import BUILT_IN
from tests.support.scripted import Script, answer


@pytest.fixture
def out(tmp_path):
    return str(tmp_path / "rows.jsonl")


class Memory:
    """Knows a reply to each prompt of a training file, and to no other."""

    def __init__(self, path):
        self.format = ToolLlama(read_header(path).pack, FormatOptions())
        self.rows = list(read_rows(path))

    async def complete(self, request):
        row = self.rows.pop(0)
        assert self.format.render(request) == row.prompt
        return self.format.parse(row.reply)


@pytest.mark.parametrize("task", BUILT_IN)
def test_a_model_that_knows_the_rows_by_heart_solves_their_cases(task, tmp_path, out):
    cases = {"task": task, "task_cases": 4}
    assert not preprocess(**cases, output_file=out, with_examples=True).dropped
    memory, folder = Memory(out), tmp_path / "run"
    run = infer(
        **cases, task_split="train", backbone_model=lambda: memory, output_answer_file=folder, local=True, num_thread=1
    )
    assert run.summary["solved"] == 4 and not memory.rows

    searched = str(tmp_path / "searched.jsonl")
    preprocess(tool_data_dir=folder, output_file=searched, only_passed=True)
    preprocess(**cases, output_file=out)
    # A run shows the system text with its list of tools filled in, which a suite leaves empty.
    headers = [read_header(path).line().replace("${tools}", "") for path in (searched, out)]
    assert headers[0] == headers[1] and not read_header(out).pack.examples
    assert [(r.tree, r.prompt, r.reply) for r in read_rows(searched)] == [
        (r.tree, r.prompt, r.reply) for r in read_rows(out)
    ]


def test_a_reference_step_is_paired_with_a_run_s_wrong_one(tmp_path, out):
    cases, script = {"task": "maths", "task_cases": 2, "task_split": "train"}, Script(answer("no"), answer("no"))
    infer(**cases, backbone_model=lambda: script, output_answer_file=tmp_path / "run", local=True)
    preprocess(**cases, pairs=True, tool_data_dir=tmp_path / "run", output_file=out)
    pairs = list(read_pairs(out))
    assert [pair.id for pair in pairs] == ["train-0-0#1.1", "train-0-1#1.1"]
    assert all("Finish" in pair.rejected and "Finish" not in pair.chosen for pair in pairs)
