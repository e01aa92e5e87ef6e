import json
import subprocess
import sys

import pytest

from tests.support.harbour import serving, web_service

SOURCE = '''
from engine import observation

@observation
def tide(port: str, days: int = 1):
    """The time of \\x1b[31m high tide."""
    print("noise")
    return {"Brest": "06:10"}[port]

@observation
def gauge():
    """Read the gauge."""
    raise OSError("no gauge")

def sail(): raise SystemExit("an action was called")
'''


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "t.py").write_text(SOURCE)
    return "--tools", tmp_path / "t.py"


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "apis/Sea/charts").mkdir(parents=True)
    port = {"name": "Port", "type": "STRING", "default": "Oban"}
    apis = [{"name": name, "method": "GET", "required_parameters": [port]} for name in ("Depth", "Wrecks")]
    (tmp_path / "apis/Sea/charts.json").write_text(json.dumps({"tool_name": "Charts", "api_list": apis}))
    (tmp_path / "apis/Sea/charts/api.py").write_text("def depth(port): return len(port)")
    return "--tool_root_dir", tmp_path / "apis", "--api_customization"


def test_list_shows_every_source(cli, tools, directory):
    with serving(web_service()) as url:
        code, out, _ = cli("tools", "list", *tools, *directory, "--openapi", f"{url}/openapi.json", "--task", "flaky")
    assert code == 0 and "\x1b" not in out
    for line in ("tide(port, days?)  [python, read]", "sail()  [python, irreversible]", "[task, write]"):
        assert line in out
    assert "Harbour_tide(port, days?)  [openapi, read]" in out and "depth_for_charts(port)  [toolbench, read]" in out


def test_list_ends_quietly_when_its_reader_has_left(tools):
    command = [sys.executable, "-m", "engine", "tools", "list", *tools]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as listing:
        listing.stdout.close()
        assert (listing.stderr.read(), listing.wait()) == (b"", 0)


def test_list_takes_the_apis_of_real_queries(cli, shared):
    path = shared / "data/stabletoolbench/queries/G3_instruction.json"
    listed = json.loads(cli("tools", "list", "--input_query_file", path, "--json")[1])
    apis = {(api["tool_name"], api["api_name"]) for query in json.loads(path.read_text()) for api in query["api_list"]}
    assert len({entry["name"] for entry in listed}) == len(apis)


def test_call_prints_what_a_model_would_get(cli, tools):
    assert cli("tools", "call", "tide", '{"port": "Brest"}', *tools)[:2] == (0, '{"error": "", "response": "06:10"}\n')
    code, out, _ = cli("tools", "call", "tide", '{"port": "Oban"}', *tools, "--json")
    assert (code, json.loads(out)["code"]) == (1, 11)
    assert cli("tools", "call", "type_letter", '{"letter": "a"}', "--task", "typewriter-1")[0] == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tid"], "no tool is named tid; the sources give tide"),
        (["tide"], "'port' is a required"),
        (["tide", "x"], "JSON"),
    ],
)
def test_a_bad_call_gets_one_line(cli, tools, words, message):
    code, out, err = cli("tools", "call", *words, *tools)
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err


def test_check_calls_nothing_unless_asked_and_then_only_reads(cli, tools, directory):
    def findings(*flags):
        code, out, _ = cli("tools", "check", *flags, "--json")
        return code, [(finding["tool"], finding["level"]) for finding in json.loads(out)["findings"]]

    warnings = [("sail", "warning")] * 2
    assert findings(*tools) == (0, warnings)
    probed = [("gauge", "error"), *warnings, ("depth_for_charts", "ok"), ("wrecks_for_charts", "error")]
    assert findings(*tools, *directory, "--probe") == (1, probed)
