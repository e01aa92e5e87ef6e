import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from engine.web.guards import MAX_BODY_BYTES, Guards
from engine.web.options import Address
from engine.web.replies import Refusal
from tests.support.serving import metric, service

JSON = {"Content-Type": "application/json"}
TOKEN = "a-token-of-enough-length"


@pytest.fixture(scope="module")
def client():
    with service() as client:
        yield client


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"text": " "}, "text"),
        ({"text": "x" * 32_001}, "text"),
        ({"top_k": 51}, "top_k"),
        ({"top_k": 0}, "top_k"),
        ({"method": "DFS_woFilter_w9"}, "method"),
        ({"method": "CoT@17"}, "method"),
        ({"method": ""}, "method"),
        ({"method": "tools.py:run"}, "method"),
        ({"max_depth": 13}, "max_depth"),
        ({"tools": "tools.py"}, "tools"),
        ({"model_path": "/models/other"}, "model_path"),
        ({"service_url": "http://127.0.0.1:9"}, "service_url"),
    ],
)
def test_a_request_past_a_limit_or_with_a_setting_is_refused_by_name(client, fields, named):
    reply = client.post("/stream", json={"text": "hi"} | fields)
    assert (reply.status_code, reply.json()["method_name"]) == (400, "error")
    assert reply.json()["error"].startswith(f"{named}: ")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"text": ' + b"[" * 400_000 + b"]" * 400_000 + b"}", "nested more than 64"),
        (b'{"text": "hi"', "not closed"),
        (b'{"text": "\\ud800"}', "the body"),
        (b'{"text": "hi", "top_k": NaN}', "the body"),
        (b'{"text": "hi", "top_k": ' + b"9" * 5000 + b"}", "the body"),
        (b'{"text": "\xff"}', "utf-8"),
        (b"[]", "the body"),
        (b"", "the body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "body",
)
def test_a_broken_body_gives_one_line(client, body, cause):
    reply = client.post("/search", content=body, headers=JSON)
    assert reply.status_code == 400 and cause in reply.json()["error"] and len(reply.text) < 300


def test_a_body_as_windows_saves_it_is_read(client):
    body = "\ufeff" + json.dumps({"text": "Tromsø", "top_k": "3"}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert client.post("/search", content=body.encode(), headers=JSON).json()["answer"] == "Tromsø"


def test_an_oversized_body_is_refused_before_it_is_sent(client):
    with socket.create_connection((client.base_url.host, client.base_url.port), 30) as connection:
        connection.sendall(b"POST /stream HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000000\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    pieces = (b" " * (MAX_BODY_BYTES // 4) for _ in range(5))
    assert client.post("/stream", content=pieces, headers=JSON).status_code == 413


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "rebound.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ],
)
def test_another_sites_page_starts_no_search(client, headers, status):
    before = metric(client, "prompt_tokens_total")
    for verb in ("POST", "GET"):
        reply = client.request(verb, "/stream", content='{"text": "hi"}', headers=JSON | headers)
        assert (reply.status_code, "access-control-allow-origin" in reply.headers) == (status, False)
    assert client.get("/stream?text=hi").status_code == 400
    assert metric(client, "prompt_tokens_total") == before


def test_without_a_token_only_a_loopback_peer_is_answered():
    app = Guards(Response("in"), None, lambda error: Refusal.of(error, ()))
    statuses = [
        TestClient(app, "http://localhost", client=(peer, 1)).get("/info").status_code
        for peer in ("192.0.2.1", "127.0.0.1", "::1", "::ffff:127.0.0.1")
    ]
    assert statuses == [403, 200, 200, 200]


def test_a_token_guards_all_but_the_page_and_the_probes():
    with service(token=TOKEN) as client:
        spec = client.get("/openapi.json").json()
        guarded = [(verb, path) for path, verbs in spec["paths"].items() for verb in verbs if "security" in verbs[verb]]
        assert set(spec["paths"]) - {path for _, path in guarded} == {"/healthz", "/readyz"}
        for verb, path in guarded:
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer ø".encode()}):
                assert client.request(verb, path, headers=headers).status_code == 401
        assert {client.get(path).status_code for path in ("/", "/docs", "/static/chat.js", "/readyz")} == {200}
        headers = {"Authorization": f"Bearer {TOKEN}", "Host": "lab.example"}
        assert client.post("/search", json={"text": "hi"}, headers=headers).json()["answer"] == "hi"


def test_only_the_pages_own_files_are_served(client):
    assert [client.get(f"/static/{name}").status_code for name in ("tree.js", "..%2Fapp.py", "x")] == [200, 404, 404]
    assert client.post("/retrieve", json={"query": "tides"}).json()["error"].startswith("this service was started")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["serve", "--host", "0.0.0.0"], "needs $TOOLGROVE_TOKEN or --token"),
        (["view", "run", "--host", "::"], "needs $TOOLGROVE_TOKEN or --token"),
        (["serve", "--token", "short"], "at least 16"),
        (["serve", "--port", "70000"], "port"),
        (["serve"], "--model is needed"),
        (["view", "no-such-run"], "no such file or folder"),
    ],
)
def test_a_bad_command_gives_one_line_and_listens_nowhere(cli, monkeypatch, words, cause):
    monkeypatch.delenv("TOOLGROVE_TOKEN", raising=False)
    code, _, error = cli(*words)
    assert code == 2 and cause in error and error.count("\n") == 1


def test_an_empty_host_is_loopback_and_not_every_address():
    assert Address.load({"host": ""}).host == "127.0.0.1"


def test_schemathesis_finds_no_server_error(client, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    before = metric(client, 'searches_total{stop="answer"}')
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{client.base_url}/openapi.json"]
    flags = f"--checks {checks} --phases examples,fuzzing --max-examples 25 --seed 1 --generation-database none"
    result = subprocess.run([*command, *flags.split()], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-6000:]
    assert metric(client, 'searches_total{stop="answer"}') > before + 10
