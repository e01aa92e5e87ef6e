import asyncio
import json

import pyarrow.parquet
import pytest

import engine
from engine.core.errors import Outage
from engine.core.folder import Folder, StorageError
from engine.inference.plan import Settings
from engine.tasks.scoring import matches
from tests.support import scripted
from tests.support.scripted import Script, answer


@pytest.fixture
def infer(tmp_path):
    """Run three queries, one at a time, with a model that gives these replies."""

    def run(*replies, queries=("a", "b", "c"), **settings):
        model = Script(*replies)
        defaults = {"tools": [scripted.tide], "local": True, "num_thread": 1, "output_answer_file": tmp_path / "run"}
        result = engine.infer(queries, backbone_model=lambda: model, **defaults | settings)
        assert not model.replies
        return result

    return run


def test_a_failed_query_stops_no_other_and_is_retried(infer, tmp_path):
    first = infer(answer("1"), Outage("the endpoint is down"), answer("3"))
    assert not first.ok and first.summary["errors"] == {"the endpoint is down": 1}
    assert sorted(path.name for path in (tmp_path / "run").glob("*@*")) == ["0_CoT@1.json", "2_CoT@1.json"]
    table = pyarrow.parquet.read_table(tmp_path / "run/summary.parquet")
    assert table["error"].to_pylist() == [None, "the endpoint is down", None]

    second = infer(answer("2"))
    assert second.ok and (second.summary["resumed"], second.summary["model_calls"]) == (2, 3)
    assert pyarrow.parquet.read_table(tmp_path / "run/summary.parquet")["final_answer"].to_pylist() == ["1", "2", "3"]


def test_a_damaged_or_deleted_answer_is_made_again_and_a_reformatted_one_is_kept(infer, tmp_path):
    infer(*[answer()] * 3)
    files = sorted((tmp_path / "run").glob("*@*"))
    files[0].write_text(files[0].read_text()[:50])
    files[1].unlink()
    files[2].write_text(json.dumps(json.loads(files[2].read_text())))
    assert [record.final_answer for record in infer(*[answer("new")] * 2).records] == ["new", "new", "done"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"temperature": 0.2}, "temperature was None, now 0.2"),
        ({"method": "CoT@2"}, "method was CoT@1, now CoT@2"),
        ({"queries": ["a", "b", "d"]}, "queries_and_api_docs was"),
        ({"tools": [scripted.depth]}, "python_tools was"),
    ],
)
def test_other_settings_on_the_same_folder_are_refused(infer, tmp_path, change, named):
    infer(*[answer()] * 3)
    with pytest.raises(engine.InputError, match=named):
        infer(**change)
    (tmp_path / "run/notes.json").write_text("{}")
    assert infer(*[answer()] * 3, **change, overwrite=True).summary["resumed"] == 0
    assert len(list((tmp_path / "run").glob("*@*"))) == 3 and (tmp_path / "run/notes.json").exists()


def test_settings_of_speed_and_size_may_change(infer):
    assert infer(answer(), limit=1).summary["queries"] == 1
    assert infer(answer(), answer(), num_thread=2, tool_timeout=9).summary["resumed"] == 1


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("0_CoT@1.json", "{}", "no manifest"),
        ("manifest.json", '{"toolgrove_run": 2}', "later release"),
        ("manifest.json", '{"name": "an app"}', "did not write it"),
    ],
)
def test_a_folder_that_is_not_ours_is_left_alone(infer, tmp_path, name, text, cause):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text(text)
    with pytest.raises(engine.InputError, match=cause):
        infer()
    assert [(path.name, path.read_text()) for path in (tmp_path / "run").iterdir()] == [(name, text)]


def test_a_failed_write_leaves_no_half_file(tmp_path):
    folder = Folder(f"file://{tmp_path}")
    folder.create("taken/inner")
    with pytest.raises(StorageError, match="taken"):
        folder.write("taken", b"data")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_api_works_inside_a_running_event_loop(infer):
    async def cell():
        return infer(answer("06:10"), queries=[{"query": "When?", "query_id": "t", "expected": "06:10"}])

    run = asyncio.run(cell())
    assert run.summary["solved"] == 1 and run.answer("t")["win"]
    with pytest.raises(KeyError):
        run.answer("../t")


def test_flags_override_the_file_and_the_file_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("TOOLBENCH_KEY", "from-environment\n")
    (tmp_path / "s.yaml").write_text(
        "\ufeffmethod: CoT@2\r\nmax-query-count: '9'\r\nservice_url: http://127.0.0.1:2\r\n"
    )
    settings = Settings.load({"method": "CoT@3", "toolbench_key": ""}, tmp_path / "s.yaml")
    assert (settings.method, settings.max_query_count, settings.service_url) == ("CoT@3", 9, "http://127.0.0.1:2")
    assert settings.secrets() == []
    settings = Settings.load({})
    assert settings.secrets() == ["from-environment"] and "from-environment" not in repr(settings)


def test_exact_checks():
    assert matches(" Lantern. ", "lantern") and matches("87.0", "87")
    assert not any(matches(text, "87") for text in (None, "", "870", "87 or 14", "sNaN"))
