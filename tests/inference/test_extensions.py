"""Classes from outside the engine search, write prompts, give tools and score."""

import json
import shutil

import pytest
from fastapi.testclient import TestClient

import engine
from engine.data.rows import read_header, read_rows
from engine.web.options import Address
from engine.web.viewer import Finished, build_viewer
from tests.support.processes import ROOT
from tests.support.scripted import Script, answer, call, reply

EXAMPLE = ROOT / "examples/extensions.py"
OWN = {"method": "BreadthFirst", "format": "Lines", "sources": "Distances", "scorer": "Grounded"}


def completing(body):
    """It looks Oban up and then answers. It guesses the way to Brest."""
    last = body["prompt"].split("\n")[-2]
    text = "CALL miles_to_oban {}" if "Oban?" in last else f"It is {last[6:] if last.startswith('tool:') else 7} miles."
    return {"choices": [{"text": text, "finish_reason": "stop"}], "usage": {"prompt_tokens": 9, "completion_tokens": 3}}


def test_the_example_runs_on_ray_and_is_viewed_evaluated_and_preprocessed(cli, serve, tmp_path):
    model = {"backbone_model": "davinci", "base_url": serve(completing).url, "chatgpt_model": "m"}
    own, folder = {name: f"{EXAMPLE}:{kind}" for name, kind in OWN.items()}, tmp_path / "run"
    run = engine.infer(
        ["How far is Oban?", "And Brest?"], output_answer_file=folder, ray_address="local", **model, **own
    )
    assert [(each.final_answer, each.solved) for each in run.records] == [
        ("It is 92 miles.", True),
        ("It is 7 miles.", False),
    ]
    assert [node.address() for node in run.trajectory(0).nodes] == [(), (0,), (1,), (0, 0)]
    assert [node.end for node in run.trajectory(0).nodes] == [None, None, "left", "answer"]
    assert json.loads((folder / "0_BreadthFirst.json").read_text())["tree"]["size"] == 7

    for exported in folder.glob("*_BreadthFirst.json"):
        exported.unlink()
    viewer = build_viewer(Finished([str(folder)]), Address())
    (shown,) = TestClient(viewer, "http://127.0.0.1", client=("127.0.0.1", 1)).get("/queries/0").json()["attempts"]
    assert [(step["name"], step["chosen"], step["prompt_tokens"]) for step in shown["steps"]] == [
        ("miles_to_oban", True, 9),
        ("miles_to_oban", False, 9),
        ("Finish", True, 9),
    ]
    results = engine.evaluate(folder, output=tmp_path / "scores", local=True)
    assert (results.rows[0].overall.pass_rate.value, results.queries[1].reason) == (50, "No tool gave this answer.")

    flags = "preprocess", "--tool_data_dir", folder, "--output_file", tmp_path / "rows.jsonl"
    code, _, err = cli(*flags)
    assert code == 2 and "never run unasked; name it with --format" in err
    assert cli(*flags, "--format", own["format"])[0] == 0
    rows = list(read_rows(str(tmp_path / "rows.jsonl")))
    assert [row.reply for row in rows] == ["CALL miles_to_oban {}", "It is 92 miles."]
    assert rows[1].prompt.endswith("assistant: CALL miles_to_oban {}\ntool: 92\nassistant: ")
    assert read_header(str(tmp_path / "rows.jsonl")).format == "extensions.py:Lines"


def test_an_installed_package_names_its_classes_by_entry_points(serve, tmp_path, monkeypatch):
    shutil.copy(EXAMPLE, tmp_path / "harbour_plugins.py")
    (info := tmp_path / "harbour_plugins-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: harbour-plugins\nVersion: 1\n")
    groups = zip(("strategies", "formats", "sources", "scorers"), OWN.values(), strict=True)
    (info / "entry_points.txt").write_text("".join(f"[toolgrove.{g}]\nmine = harbour_plugins:{c}\n" for g, c in groups))
    monkeypatch.syspath_prepend(tmp_path)
    model = {"backbone_model": "davinci", "base_url": serve(completing).url, "chatgpt_model": "m", "local": True}
    run = engine.infer("How far is Oban?", output_answer_file=tmp_path / "run", **model, **dict.fromkeys(OWN, "mine"))
    assert (run.summary["format"], run.records[0].score.value) == ("mine", 1) and (
        tmp_path / "run/0_mine.json"
    ).exists()


def test_an_edited_strategy_is_another_run_and_a_moved_one_is_not(tmp_path):
    def infer(name, text):
        (tmp_path / name).write_text(text)
        settings = {"method": f"{tmp_path / name}:BreadthFirst", "output_answer_file": tmp_path / "run", "local": True}
        return engine.infer("q", backbone_model=lambda: Script(answer()), sources=f"{EXAMPLE}:Distances", **settings)

    assert [infer(name, EXAMPLE.read_text()).summary["resumed"] for name in ("a.py", "b.py")] == [0, 1]
    with pytest.raises(engine.InputError, match="code was"):
        infer("c.py", EXAMPLE.read_text().replace("range(2)", "range(3)"))


def test_no_strategy_can_go_back_past_an_irreversible_call(tmp_path):
    paid = []

    def pay() -> None:
        paid.append(1)

    source = "class Twice:\n  async def explore(self, search):\n    for _ in 'ab': await search.expand(search.root)"
    (tmp_path / "twice.py").write_text(source)
    model, settings = (
        Script(reply(call("pay")), reply(call("pay"))),
        {"output_answer_file": tmp_path / "run", "local": True},
    )
    run = engine.infer("q", tools=[pay], backbone_model=lambda: model, method=f"{tmp_path}/twice.py:Twice", **settings)
    assert paid == [1] and "not open" in run.records[0].error


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"method": f"{EXAMPLE}:Grounded"}, "an object with the method `explore`"),
        ({"scorer": f"{EXAMPLE}:Absent"}, "there is no Absent"),
        ({"sources": "absent"}, "'absent' is none of the sources"),
        ({"sources": f"{EXAMPLE}:Grounded"}, "an object with the method `call`"),
    ],
)
def test_a_class_that_does_not_fit_is_named_before_anything_is_written(tmp_path, given, message):
    settings = {"sources": f"{EXAMPLE}:Distances", "output_answer_file": tmp_path / "run", "local": True} | given
    with pytest.raises(engine.InputError, match=message):
        engine.infer("q", backbone_model=Script, **settings)
    assert not (tmp_path / "run").exists()
