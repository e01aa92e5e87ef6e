"""Stored work is reused only for the same question to the same party, and a run that cannot succeed stops."""

import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet
import pytest

import engine
from engine.api import generate
from engine.core.errors import InputError
from tests.support import scripted
from tests.support.authors import tool_directory
from tests.support.scripted import Script, answer, call, reply
from tests.support.servers import chat_reply, error, in_turn

SAID = chat_reply(content="Done.")


@pytest.fixture
def infer(tmp_path):
    def run(queries, server=None, folder="run", **settings):
        model = {"backbone_model": "chatgpt_function", "base_url": server.url} if server else {}
        defaults = {"backbone_model": scripted.Obedient, "tools": [scripted.tide], "local": True} | model
        return engine.infer(queries, output_answer_file=tmp_path / folder, **defaults | settings)

    return run


def test_another_endpoint_is_another_run_unless_it_has_only_moved(infer, serve):
    first, second = serve(in_turn(SAID)), serve(in_turn(SAID))
    infer(["a", "b"], first, limit=1)
    with pytest.raises(InputError, match=r"endpoint was .*--unchanged endpoint"):
        infer(["a", "b"], second)
    assert infer(["a", "b"], second, unchanged="endpoint").summary["resumed"] == 1
    assert infer(["a", "b"], second, openai_key="another-key").summary["resumed"] == 2


def test_a_generation_asks_another_endpoint_again(serve, tmp_path):
    servers = [serve(in_turn(SAID)) for _ in range(3)]
    settings = {"tool_root_dir": tool_directory(tmp_path / "tools", 1, 1, 2), "groups": "G1", "num_samples": 1}
    settings |= {"backbone_model": "chatgpt_function", "output_dir": tmp_path / "out", "hold_out": 0, "local": True}
    for server, unchanged in zip(servers, ([], [], ["endpoint"]), strict=True):
        generate(base_url=server.url, unchanged=unchanged, **settings)
    assert [len(server.bodies) for server in servers] == [1, 1, 0]


@pytest.mark.parametrize("edited", ["harbour_tools.py", "harbour_tables.py"])
def test_an_edit_of_the_tools_module_or_of_what_it_imports_is_named(tmp_path, edited):
    (tmp_path / "harbour_tables.py").write_text("HIGH = '06:10'\n")
    (tmp_path / "harbour_tools.py").write_text(
        "import harbour_tables\ndef tide() -> str:\n    return harbour_tables.HIGH\n"
    )
    (tmp_path / "queries.json").write_text(json.dumps([{"query": text} for text in "abc"]))
    command = [sys.executable, "-m", "engine", "infer", "--backbone_model", f"{scripted.__file__}:Obedient", "--local"]
    command += ["--tools", "harbour_tools", "--input_query_file", "queries.json", "--output_answer_file", "run"]
    subprocess.run([*command, "--limit", "2"], cwd=tmp_path, check=True)
    (tmp_path / edited).write_text((tmp_path / edited).read_text() + "LOW = '12:20'\n")
    rerun = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert rerun.returncode == 2 and "(code was " in rerun.stderr


def weather(category):
    api = {
        "category_name": category,
        "tool_name": "weather",
        "api_name": "now",
        "required_parameters": [],
        "method": "GET",
    }
    return [{"query": '{"name": "now_for_weather"}', "api_list": [api]}]


def test_an_imported_reply_serves_its_own_api_alone(infer, cli, serve, tmp_path):
    service = serve(lambda body: {"error": "", "response": f"{body['category']} weather"})
    infer(weather("Sports"), service_url=service.url)
    cli("tools", "import", tmp_path / "run", "--output", tmp_path / "recording")
    assert (
        "Sports weather"
        in infer(weather("Sports"), folder="same", replay=tmp_path / "recording").records[0].final_answer
    )
    assert "has no reply" in infer(weather("Finance"), folder="other", replay=tmp_path / "recording").records[0].error


def test_a_reply_in_toolbenchs_own_file_must_fit_the_apis_docs(infer, cli, serve, tmp_path):
    sports, finance = weather("Sports"), weather("Finance")
    sports[0]["api_list"][0]["api_description"] = "The weather at the stadium."
    finance[0]["api_list"][0]["api_description"] = "The mood of the market."
    file = infer(sports, service_url=serve(lambda body: {"error": "", "response": "rain"}).url).answer(0)
    file.pop("toolgrove_tools", None)
    (tmp_path / "theirs.json").write_text(json.dumps(file))
    cli("tools", "import", tmp_path / "theirs.json", "--output", tmp_path / "recording")
    runs = [infer(query, folder=str(n), replay=tmp_path / "recording") for n, query in enumerate((sports, finance))]
    assert [run.ok for run in runs] == [True, False]


def test_imported_simulated_replies_are_replayed_as_simulated(infer, cli, tmp_path):
    model = Script(reply(call("now_for_weather")), reply(call("respond", response={"sky": "clear"})), answer())
    infer(weather("Sports"), backbone_model=lambda: model, simulate=True)
    cli("tools", "import", tmp_path / "run", "--output", tmp_path / "recording")
    run = infer(weather("Sports"), folder="again", replay=tmp_path / "recording")
    assert "clear" in run.records[0].final_answer and run.summary["simulated_replies"] == 1


def test_a_recording_does_not_mix_two_servers(infer, serve, tmp_path):
    first, second = (serve(lambda body: {"error": "", "response": "rain"}).url for _ in range(2))
    infer(weather("Sports"), service_url=first, record=tmp_path / "recording")
    with pytest.raises(InputError, match="came from another address"):
        infer(weather("Sports"), folder="next", service_url=second, record=tmp_path / "recording")
    assert infer(
        weather("Sports"), folder="next", service_url=second, record=tmp_path / "recording", unchanged="tool_servers"
    ).ok


def test_a_recorded_reply_that_a_power_cut_emptied_is_recorded_again(infer, tmp_path):
    query = ['{"name": "tide", "port": "Oban"}']
    infer(query, record=tmp_path / "recording")
    (file,) = tmp_path.glob("recording/replies/*/*.json")
    file.write_bytes(b"")
    infer(query, folder="again", record=tmp_path / "recording")
    assert "high at Oban" in file.read_text()


def test_a_rerun_with_a_lower_limit_keeps_the_whole_summary(infer, tmp_path):
    queries = [f"Query {n}" for n in range(20)]
    infer(queries)
    assert len(infer(queries, limit=2).records) == 2
    assert pyarrow.parquet.read_table(tmp_path / "run/summary.parquet")["final_answer"].to_pylist() == queries
    assert len(json.loads((tmp_path / "run/queries.json").read_text())["query_ids"]) == 20


@pytest.mark.parametrize("status", [503, 404])
def test_a_run_that_cannot_succeed_stops_early_and_resumes(infer, serve, tmp_path, status):
    replies = [error(status, "no", {"Retry-After": "0"})]
    server = serve(lambda body: replies[0])
    queries = [{"query": f"Query {n}", "expected": "Done"} for n in range(1000)]
    run = infer(queries, server, max_retries=0)
    assert not run.ok and len(server.bodies) < 100 and run.summary["missing"] > 900
    scores = engine.evaluate([tmp_path / "run"], output=tmp_path / "scores", local=True).rows[0].overall
    assert (scores.pass_rate, scores.tally.failed) == (None, 1000)
    replies[0] = SAID
    assert infer(queries, server, limit=100).summary["answered"] == 100


def test_queries_that_always_fail_do_not_block_the_rest(infer, serve):
    server = serve(lambda body: error(403, "flagged") if "bad" in body["messages"][0]["content"] else SAID)
    queries = [*(f"bad {n}" for n in range(40)), "good"]
    assert [infer(queries, server, num_thread=1).summary["answered"] for _ in range(2)] == [0, 1]


def test_a_timeout_bounds_the_whole_request(infer):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def trickle():
            with listener.accept()[0] as client, suppress(OSError):
                client.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n")
                for _ in range(100):
                    client.sendall(b" ")
                    time.sleep(0.05)
                client.sendall(json.dumps(SAID).encode())

        threading.Thread(target=trickle, daemon=True).start()
        server = SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        assert "timed out" in infer(["a"], server, request_timeout=0.5, max_retries=0).records[0].error


def test_a_key_that_was_refused_once_is_tried_again(infer, serve):
    run = infer(["a", "b"], serve(in_turn(error(401, "blip"), SAID)), num_thread=1)
    assert [record.status for record in run.records] == ["failed", "answered"]


def test_a_query_cannot_get_more_tools_than_the_limit(infer, tmp_path):
    (tmp_path / "many.py").write_text("".join(f"def tool_{n}() -> None: ...\n" for n in range(2100)))
    with pytest.raises(InputError, match="2,100 tools, over the limit of 2,048"):
        infer(["a"], tools=str(tmp_path / "many.py"))


def test_no_more_cases_are_drawn_than_the_limit_takes(infer):
    drawn = count()
    suite = engine.Suite(
        draw=lambda dice, split: (engine.Case(f"Case {n}") for n in drawn), environment=lambda case: scripted.tide
    )
    assert infer(None, task=suite, tools=[], task_cases=1_000_000, limit=2).ok and next(drawn) == 2


def test_numpy_values_and_nan_arrive_as_json(infer):
    def measure() -> dict:
        return {
            "count": np.int64(3),
            "dry": np.False_,
            "depths": np.array([1, 2]),
            "mean": float("nan"),
            "all": np.array([np.inf]),
        }

    text = infer(['{"name": "measure"}'], tools=[measure]).records[0].final_answer
    values = {"count": 3, "dry": False, "depths": [1, 2], "mean": "NaN", "all": ["Infinity"]}
    assert json.loads(text, parse_constant=pytest.fail)["response"] == values
