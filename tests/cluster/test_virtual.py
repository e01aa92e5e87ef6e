"""`tools import`, `tools serve` and `infer --local` together, as a user runs them."""

import json
import subprocess
import sys

import psutil
import pytest

from tests.support.listed import write_json
from tests.support.processes import ROOT

MODELS = """
from tests.support.scripted import answer, call, reply

class Both:
    async def complete(self, request):
        if request.tools[0].name == "respond":
            return reply(call("respond", response={"high": "invented"}))
        if len(request.messages) == 2:
            return reply(call("high_for_tides", port=request.messages[1].content))
        return answer(request.messages[-1].content)
"""
API = {"category_name": "Sea", "tool_name": "Tides", "api_name": "High", "required_parameters": [{"name": "port"}]}


@pytest.mark.parametrize("where", [["--local"], ["--ray_address", "local"]], ids=["here", "on Ray"])
def test_a_run_gets_imported_and_simulated_replies(tmp_path, cli, where):
    (cache := tmp_path / "cache/Sea/tides_for_Sea").mkdir(parents=True)
    write_json(cache / "high.json", {"{'port': 'Oban'}": {"error": "", "response": "cached"}})
    code, counts, _ = cli("tools", "import", tmp_path / "cache", "--output", tmp_path / "recording", "--json")
    assert (code, json.loads(counts)) == (0, {"replies added": 1})

    (tmp_path / "models.py").write_text(MODELS)
    queries = write_json(tmp_path / "queries.json", [{"query": port, "api_list": [API]} for port in ("Oban", "Mull")])
    model = ["--backbone_model", f"{tmp_path}/models.py:Both"]
    flags = [tmp_path / "recording", "--port", "0", "--simulate", "--queries", queries, *model, *where]
    command = [sys.executable, "-m", "engine", "tools", "serve", *flags]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as server:
        try:
            first = server.stderr.readline()
            assert first.startswith("Serving http://127.0.0.1:"), first
            run = ["--input_query_file", queries, "--output_answer_file", tmp_path / "run", *model, "--local"]
            assert cli("infer", *run, "--service_url", first.split()[1])[0] == 0
            family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
            listening = {c.laddr.ip for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
        finally:
            server.terminate()
        assert server.wait(60) == 0
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    nodes = [json.loads((tmp_path / f"run/{n}_CoT@1.json").read_text())["trys"][0]["chain"][1] for n in (0, 1)]
    seen = [(json.loads(node["observation"])["response"], node.get("simulated", False)) for node in nodes]
    assert seen == [("cached", False), ({"high": "invented"}, True)]
    assert len(list(tmp_path.glob("recording/simulated/*/*.json"))) == 1
