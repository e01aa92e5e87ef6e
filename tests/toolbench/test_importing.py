import json

import pytest

from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.core.tools import Code
from engine.toolbench.recorded_replies import ADDED, KNOWN, OTHER, PASSING, UNREADABLE, import_replies
from engine.tools.recording import Key, Recording

ADDRESS = ("Sea_Travel", "tides_for_all", "high")
GOOD = {"error": "", "response": {"high": "06:10"}}


@pytest.fixture
def recording(tmp_path):
    return Recording(Folder(str(tmp_path / "recording")))


def cache_file(root, text):
    path = root / "cache/Sea_Travel/tides_for_all_for_Sea_Travel/high.json"
    path.parent.mkdir(parents=True)
    path.write_text(text)
    return str(root / "cache")


def test_a_cache_folder(tmp_path, recording):
    cache = {
        str({"port": "L'Île", "exact": True}): GOOD,
        str({"exact": True, "port": "L'Île"}): {"error": "", "response": "later"},
        "{}": json.dumps(GOOD),
        "{'port': 'Atlantis'}": {"error": "Message error...", "response": "no such port"},
        "{'port': 'Oban'}": {"error": "Rate limit error...", "response": ""},
        "{'port': 'Mull'}": {"error": "Failed to generate fake response", "response": ""},
        "{'port': open('x')}": GOOD,
    }
    folder = cache_file(tmp_path, "\ufeff" + json.dumps(cache))
    (tmp_path / "cache/notes.json").write_text("[]")
    assert import_replies([folder], recording) == {ADDED: 3, KNOWN: 1, PASSING: 2, UNREADABLE: 1, OTHER: 1}
    assert import_replies([f"{folder}/Sea_Travel/"], recording)[KNOWN] == 4

    def find(**arguments):
        return recording.find(Key("toolbench", ADDRESS, arguments), "high_for_tides_for_all")

    assert json.loads(find(exact=True, port="L'Île").text) == json.loads(find().text) == GOOD
    assert find(port="Atlantis").code == Code.TOOL_ERROR
    assert find(port="Oban") is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"{}": ', "high.json: line 1, column 8: not valid JSON"),
        ('{"{}": 3}', "high.json: the reply to '{}' is not an object"),
        ("[1, 2]", "high.json: expected one object"),
        ('{"answer_generation": {}}', "high.json: not a ToolBench answer file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, recording, text, message):
    with pytest.raises(InputError, match=message):
        import_replies([cache_file(tmp_path, text)], recording)


def test_a_folder_of_something_else(tmp_path, recording):
    with pytest.raises(InputError, match="found no answer file"):
        import_replies([str(tmp_path)], recording)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("run", ["virtual_chatgpt_cot", "virtual_chatgpt_dfs"])
def test_real_answers_serve_their_calls_by_address(shared, recording, run):
    folder = shared / "data/stabletoolbench/answer" / run
    assert import_replies([str(folder)], recording)[ADDED] >= 6
    key = Key("toolbench", ("Data", "keyword_analysis", "querykeywords"), {"q": "birthday party ideas"})
    found = recording.find(key, "querykeywords_for_keyword_analysis")
    assert json.dumps(found.text) in next(folder.rglob("1073_*")).read_text()


def test_real_failures_are_left_out(shared, recording, tmp_path):
    counts = import_replies([str(shared / "data/toolbench/answer")], recording)
    texts = [json.loads(path.read_text())["text"] for path in tmp_path.glob("recording/replies/*/*")]
    assert len(texts) == counts[ADDED] > 20
    assert counts[PASSING] >= 20
    assert any(text.endswith("...") for text in texts)
    assert not any(fault in text for text in texts for fault in ("Timeout error", "No such function", "Function exec"))
