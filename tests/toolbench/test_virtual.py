"""The tool service, called over HTTP as StableToolBench's client and our own call it."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing

import httpx
import pytest

from engine.core.folder import Folder
from engine.core.tools import Observation
from engine.inference.plan import Settings
from engine.toolbench.service import ToolService
from engine.tools.recording import Key, Recording
from engine.web.guards import Guarded
from engine.web.tool_service import plan_virtual
from tests.support.harbour import KEY, serving
from tests.support.listed import write_json
from tests.support.scripted import Script, call, reply
from tests.support.servers import in_turn

API = {
    "category_name": "Sea Travel",
    "tool_name": "Tides",
    "api_name": "High",
    "required_parameters": [{"name": "port"}],
}
ADDRESS = ("Sea_Travel", "tides", "high")
RECORDED = {"error": "", "response": "recorded"}


class Inventor(Script):
    async def complete(self, request):
        self.requests.append(request)
        await asyncio.sleep(0.1)
        return reply(call("respond", response={"number": len(self.requests)}))


@pytest.fixture
def recording(tmp_path):
    recording = Recording(Folder(str(tmp_path / "recording")))
    recording.open(create=True)
    recording.add(Key("toolbench", ADDRESS, {"port": "Oban", "days": 1}), Observation(json.dumps(RECORDED)))
    return recording


@pytest.fixture
def start(tmp_path, recording):
    queries = write_json(tmp_path / "queries.json", [{"query": "Tides?", "api_list": [API]}])
    with ExitStack() as stack:

        def start(model=None, upstream=None, saves=True):
            settings = Settings.load({"backbone_model": Script, "toolbench_key": KEY, "simulate": bool(model)})
            service = plan_virtual(settings, recording.name, [queries], upstream, saves).build(model)
            return stack.enter_context(serving(Guarded("/virtual", service.handle, None))) + "/virtual"

        yield start


def post(url, tool_input, **fields):
    body = {"category": "Sea Travel", "tool_name": "tides", "api_name": "high", "strip": "", "toolbench_key": ""}
    return httpx.post(url, json=body | {"tool_input": tool_input} | fields)


def test_a_recording_alone(start, recording):
    url = start()
    assert post(url, '{\n"days": 1, "port": "Oban"}').json() == RECORDED
    assert post(url, {"port": "Oban", "days": 1}, tool_name="tides_for_Sea_Travel").json() == RECORDED
    miss = post(url, "")
    assert (miss.status_code, miss.json()["response"]) == (404, "")
    assert "no reply to high_for_tides {}" in miss.json()["error"]
    cut = Observation('{"error": "", "response": "{\'high\': \'06...')
    recording.add(Key("toolbench", (), {}).by_name("high_for_tides"), cut)
    assert post(url, "").json() == {"error": "", "response": "{'high': '06"}


def test_bad_requests(start):
    url = start()
    assert post(url, "{port").json()["error"].startswith("Tool input parse error...")
    assert post(url, "", api_name=None).status_code == 422
    assert httpx.post(url, content=b"[" * 10_000).status_code == 400
    assert post(url, "x" * (1 << 20)).status_code == 413
    assert httpx.post(url, json={}, headers={"Origin": "null"}).status_code == 403


def test_equal_requests_share_one_simulated_reply_which_is_kept(start):
    model = Inventor()
    url = start(model)
    with ThreadPoolExecutor(4) as pool:
        replies = [*pool.map(lambda _: post(url, {"port": "Mull"}), range(4)), post(start(), {"port": "Mull"})]
    assert [r.json() for r in replies] == [{"error": "", "response": {"number": 1}}] * 5
    assert all(r.headers["X-Toolgrove-Simulated"] for r in replies)
    assert "X-Toolgrove-Simulated" not in post(url, {"port": "Oban", "days": 1}).headers
    assert "no docs to simulate it from" in post(url, "", api_name="low").json()["error"]
    assert len(model.requests) == 1


def test_the_real_service_comes_second_and_its_failures_are_not_kept(start, serve):
    limited = {"error": "Rate limit error...", "response": ""}
    real = serve(in_turn(limited, {"error": "", "response": f"real, for {KEY}"}, limited))
    url = start(upstream=real.url)
    assert post(url, {"port": "Oban", "days": 1}).json() == RECORDED
    assert [post(url, "").json()["response"] for _ in range(3)] == ["", "real, for [key]", "real, for [key]"]
    assert [body["toolbench_key"] for body in real.bodies] == [KEY, KEY]

    url = start(Inventor(), real.url, saves=False)
    assert [post(url, {"port": "Mull"}).json()["response"] for _ in range(2)] == [{"number": 1}, {"number": 2}]


def test_our_client_sees_the_mark(start):
    async def work(url):
        async with aclosing(ToolService(url, "", strip="truncate", compat=False, max_bytes=1000)) as client:
            return [await client.call(ADDRESS, {"port": port, "days": 1}, 20) for port in ("Oban", "Mull")]

    simulated = Observation('{"error": "", "response": {"number": 1}}', simulated=True)
    assert asyncio.run(work(start(Inventor()))) == [Observation(json.dumps(RECORDED)), simulated]


def test_the_command_refuses_in_one_line(cli, recording, tmp_path):
    def refusal(*flags):
        code, _, error = cli("tools", "serve", *flags, "--local")
        assert (code, error.count("\n")) == (2, 1)
        return error

    assert "not a recording" in refusal(tmp_path / "none")
    assert "needs the APIs' docs" in refusal(recording.name, "--simulate")
    assert "--upstream must be an http" in refusal(recording.name, "--upstream", "harbour")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in refusal(recording.name, "--port", taken.getsockname()[1])
