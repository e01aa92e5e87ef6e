"""What an earlier release stored still opens.

The files under `v1` were written by release 0.1.0, and are never written again. A new format or version gets a folder
beside it. Where Toolgrove only writes a format, today's file must keep every field of the stored one.
"""

import csv
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pyarrow.parquet
import pytest

import engine
from engine.api import generate
from engine.core.files import read_yaml
from engine.core.folder import Folder
from engine.data.rows import read_header, read_pairs, read_rows
from engine.evaluation.verdict_files import rescore
from engine.formats.pack import load_pack
from engine.inference.plan import Settings
from engine.models.checkpoint import read_card
from engine.reinforcement.output import RlFolder
from engine.retrieval import likely_queries
from engine.retrieval.index import IndexStore
from engine.retrieval.settings import IndexSettings, plan_retriever
from engine.tasks.scorers import stored_case
from engine.toolbench.answers import answer_file
from engine.tools.recording import Recording
from engine.training.output import TrainingFolder
from engine.tuning.sweep import Sweep
from engine.tuning.trials import SweepFolder, _table
from tests.stored import scene
from tests.support.authors import Author, tool_directory
from tests.support.servers import chat_reply, tool_call

V1 = Path(__file__).with_name("v1")
PACK = V1 / "model/prompt_pack.yaml"
TIDE = 'Thought: \nAction: tide\nAction Input: {"port": "Troms\\u00f8"}'


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(V1, tmp_path / "v1")


def load(path):
    return json.loads(path.read_bytes())


def rows(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def assert_keeps(new, old):
    """`new` has all that `old` has, with equal values."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_keeps(new[key], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_keeps(*pair)
    else:
        assert new == (pytest.approx(old) if isinstance(old, float) else old)


def assert_same_schema(new, old):
    new, old = pyarrow.parquet.read_schema(new), pyarrow.parquet.read_schema(old)
    assert new.metadata == old.metadata
    assert [new.field(name) for name in old.names] == list(old)


def test_a_run_resumes_from_its_records_and_its_journal(stored):
    run = scene.infer(stored / "run", prompt_pack=PACK)
    assert [(r.final_answer, r.solved) for r in run.records] == [("noon", True), ("berth 7", True)]
    assert run.summary["resumed"] == 1
    assert_keeps(asdict(run.records[0]), load(V1 / "run/records/tide.json"))
    assert run.answer("tide") == load(V1 / "run/tide_CoT@1.json")


def test_a_trajectory_opens_whole_and_gives_its_export():
    folder = V1.with_name("trajectory-1")
    trajectory = engine.Trajectory.decode(load(folder / "trajectory.json"))
    assert [node.end for node in trajectory.nodes if node.end] == ["depth", "depth", "gave_up", "answer"]
    assert_keeps(json.loads(trajectory.encode()), load(folder / "trajectory.json"))
    assert answer_file(trajectory) == load(folder / "export.json")


def test_a_conversation_opens_with_its_turns_and_can_be_scored_again():
    stored = V1.with_name("trajectory-1") / "conversation.json"
    trajectory = engine.Trajectory.decode(load(stored))
    assert [len(turn) for turn in trajectory.turns()] == [1, 2] and trajectory.state == ["figs"]
    assert [each.content for each in trajectory.nodes[1].history()] == [
        "Be brief.",
        "Hi.",
        "Add fruit.",
        "Which?",
        "Figs.",
    ]
    assert (stored_case(trajectory).setup, trajectory.nodes[1].new_tools) == ({"shop": 1}, ("add",))
    assert_keeps(json.loads(trajectory.encode()), load(stored))


def test_a_run_summary_keeps_its_columns(stored):
    scene.infer(stored / "run", prompt_pack=PACK)
    new, old = stored / "run/summary.parquet", V1 / "run/summary.parquet"
    assert_same_schema(new, old)
    assert [(row["query_id"], row["status"]) for row in rows(old)] == [("tide", "answered"), ("berth", "failed")]
    assert_keeps(rows(new)[0], rows(old)[0])


def test_a_recording_replays(stored):
    run = scene.infer(stored / "replayed", replay=stored / "recording")
    assert [record.final_answer for record in run.records] == ["noon", "berth 7"]
    recording = Recording(Folder(str(stored / "recording")))
    assert recording.tools("openapi", ["charts.yaml"]) == [scene.DEPTH]
    reply = recording.find(scene.DEPTH_CALL, "depth")
    assert (json.loads(reply.text)["response"], reply.simulated) == (9, True)
    shutil.rmtree(stored / "recording/queries")
    run = scene.infer(stored / "shared replies", replay=stored / "recording")
    assert [record.final_answer for record in run.records] == ["noon", "berth 7"]


def test_an_index_gives_its_vectors(stored):
    vectors, fresh, _ = IndexStore(str(stored / "index"), "encoder", pytest.fail).embedded(
        ["depth", "tide"], pytest.fail
    )
    assert (vectors.tolist(), fresh) == ([[5, 0.5], [4, 0.5]], 0)


def test_likely_queries_are_read_again():
    known = likely_queries._read(Folder(str(Path(__file__).with_name("likely-queries-1"))), pytest.fail)
    assert known == {"0123456789abcdef": ("When is high tide?", "Can I cross at noon?")}


def test_a_trained_retriever_says_what_it_embeds(stored):
    for name in ("config.json", "model.safetensors"):
        (stored / "retriever" / name).touch()
    assert plan_retriever(IndexSettings(retrieval_model_path=stored / "retriever")).style == "plain"


def test_verdicts_are_reused_and_results_keep_their_fields(stored, serve):
    judge, new, old = serve(lambda body: (500, {}, {})), stored / "evaluation", V1 / "evaluation"
    options = {"judge_model": "judge", "base_url": judge.url, "max_retries": 0, "local": True}
    results = engine.evaluate([stored / "lost", stored / "run"], output=new, **options)
    assert (judge.bodies, results.judging.reused) == ([], 1)
    assert [(q.votes, q.reason) for q in results.queries if q.outcome == "solved"] == [(("Solved",), "Because.")]
    summary = load(old / "results.json")
    summary["judging"] |= {"asked": 0, "reused": 1}
    assert_keeps(load(new / "results.json"), summary)
    for name in ("leaderboard", "queries"):
        assert_same_schema(new / f"{name}.parquet", old / f"{name}.parquet")
        assert_keeps(rows(new / f"{name}.parquet"), rows(old / f"{name}.parquet"))
        assert rows(new / f"{name}.csv")[0].keys() >= rows(old / f"{name}.csv")[0].keys()


@pytest.mark.parametrize("ending", ["json", "csv"])
def test_votes_are_scored_again(ending):
    passes = rescore(str(V1 / f"evaluation/pass_rate/run/all_run.{ending}"))
    assert (passes["solved"], passes["pass_rate"]) == (1, 100)
    wins = rescore(str(V1 / f"evaluation/preference/all_lost_run.{ending}"))
    assert (wins["reference"], wins["wins"], wins["undecided"]) == ("lost", 1, 1)


def test_call_results_keep_their_fields(cli, serve, tmp_path):
    case = {
        "question": "When is high tide in Tromsø?",
        "tool_calls": [{"name": "tide", "arguments": {"port": "Tromsø"}}],
    }
    case["tools"] = [{"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}]
    (tmp_path / "cases.json").write_text(json.dumps(case))
    model = serve(lambda body: chat_reply(tool_calls=[tool_call("tide", '{"port": "Tromsø"}')]))
    flags = "--backbone_model", "chatgpt_function", "--base_url", model.url, "--chatgpt_model", "pilot", "--local"
    assert cli("evaluate", "calls", "--cases", tmp_path / "cases.json", "--output", tmp_path, *flags)[0] == 0
    assert_keeps(load(tmp_path / "calls.json"), load(V1 / "calls/calls.json"))
    assert_same_schema(tmp_path / "calls.parquet", V1 / "calls/calls.parquet")
    for name in ("calls.parquet", "calls.csv"):
        assert_keeps(rows(tmp_path / name), rows(V1 / "calls" / name))


def test_a_generation_is_made_again_from_its_replies(stored, monkeypatch):
    monkeypatch.delattr(Author, "complete")
    tools, folder = tool_directory(stored / "tools", 1, 1, 2), stored / "generation"
    (folder / "train.json").unlink()
    result = generate(
        tool_root_dir=tools, output_dir=folder, backbone_model=Author, prompt_pack=PACK, **scene.GENERATION
    )
    assert (result.resumed, result.queries) == (1, {"train": 2})
    assert load(folder / "train.json") == load(V1 / "generation/train.json")


def test_training_files_give_their_rows_and_pairs():
    for kind in ("rows", "pairs"):
        header = read_header(str(V1 / f"{kind}.jsonl"))
        assert (header.kind, header.format, header.pack) == (kind, "toolllama", load_pack(PACK))
    first, second = read_rows(str(V1 / "rows.jsonl"))
    assert first.prompt.endswith("When is high tide in Tromsø?\nAssistant: \n") and first.reply == TIDE
    assert second.prompt.startswith(first.prompt + first.reply) and second.tree == first.tree
    assert json.loads(second.reply.partition("Action Input: ")[2])["final_answer"] == "noon"
    (pair,) = read_pairs(str(V1 / "pairs.jsonl"))
    assert (pair.prompt, pair.chosen) == (first.prompt, TIDE) and pair.rejected.endswith('{"port": "Oban"}')


def test_a_training_manifest_gives_its_checkpoint_and_result(stored):
    output, manifest = TrainingFolder(str(stored / "model")), load(V1 / "model/training.json")
    assert output.latest() == "step-1"
    for name in manifest["files"]:
        (stored / "model" / name).touch()
    trained = engine.Trained(folder=output.name, **output.finished(manifest["settings"]))
    assert (trained.summary["steps"], trained.summary["supervised_tokens"], len(trained.history)) == (2, 144, 2)


def test_a_finished_reinforcement_learning_gives_its_result(tmp_path):
    folder = shutil.copytree(V1.with_name("rl-1"), tmp_path / "model")
    output, manifest = RlFolder(str(folder)), load(folder / "rl.json")
    assert output.latest() == "step-2"
    for name in manifest["files"]:
        (folder / name).touch()
    summary = engine.Reinforced(folder=output.name, **output.finished(manifest["settings"])).summary
    assert (summary["steps"], summary["best_step"], summary["updates"]) == (2, 2, 2)


def test_a_model_card_and_its_pack_set_up_a_run():
    settings = Settings.load({"model_path": V1 / "model"})
    assert (settings.format, settings.max_sequence_length) == ("toolllama", 4096)
    assert read_card(str(V1 / "model")).rope["rope_parameters"]["factor"] == 2
    assert_keeps(load_pack(settings.prompt_pack).model_dump(mode="json"), read_yaml(PACK))


def test_a_sweep_resumes_with_its_trials(stored):
    store = SweepFolder(str(stored / "sweep"))
    with pytest.raises(engine.InputError, match="space was"):
        store.open(Sweep(infer={}, space={"temperature": [0.1]}, asha={"first": 1}).identity(), overwrite=False)
    store.open(Sweep(infer={}, space={"temperature": [0.9]}, asha={"first": 1}).identity(), overwrite=False)
    defaults, tried = store.trials()
    assert (defaults.status, [measure.pass_rate for measure in defaults.measures]) == ("finished", [100, 50])
    assert (tried.status, tried.point) == ("stopped", {"temperature": 0.9})
    (stored / "trials.csv").write_bytes(_table([defaults, tried], ["temperature"]))
    assert_keeps(rows(stored / "trials.csv"), rows(V1 / "sweep/trials.csv"))
