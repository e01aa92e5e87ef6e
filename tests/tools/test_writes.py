"""A write to a service is sent again only when it is certain that it was not done."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys

import psutil
import pydantic
import pytest
from fastapi import FastAPI, Request
from mcp import types
from mcp.server import Server
from starlette.responses import Response

import engine
from engine.core.tools import Code
from engine.tools.mcp.source import list_mcp
from tests.support import harbour, scripted
from tests.support.harbour import KEY, serving
from tests.support.listed import using, write_json
from tests.support.processes import wait_until
from tests.support.scripted import Script, call, give_up, reply


@pytest.fixture
def search(tmp_path):
    """The model makes one call and gives up, in each of two attempts. Returns the record, and the call's first node."""

    def run(name, **settings):
        model = Script(*[reply(call(name)), give_up()] * 2)
        settings |= {"method": "CoT@2", "output_answer_file": tmp_path / "run", "local": True}
        result = engine.infer(settings.pop("query", "Order."), backbone_model=lambda: model, **settings)
        return result.records[0], result.ok and result.answer(0)["trys"][0]["chain"][1]

    return run


@pytest.fixture
def shop(tmp_path):
    """`shop(method, status)` serves `order`, which answers with that status and points at a page that gives 403."""
    app, seen = FastAPI(), []

    @app.api_route("/{page}", methods=["GET", "POST", "DELETE"])
    def page(page: str, request: Request):
        seen.append((request.method, page, request.headers.get("x-key")))
        status = app.state.status if page == "order" else 403 if app.state.status == 303 else 200
        return Response(status_code=status, headers={"Location": "/receipt", "Retry-After": "0"})

    with serving(app) as url:

        def offer(method, status, **operation):
            app.state.status = status
            paths = {
                "/order": {method: {"operationId": "order", **json.loads(json.dumps(operation).replace("URL", url))}}
            }
            main = f"{url}/main" if operation else url
            write_json(tmp_path / "spec.json", {"openapi": "3.1.0", "servers": [{"url": main}], "paths": paths})
            service = {"spec": "spec.json", "headers": {"X-Key": KEY}}
            return write_json(tmp_path / "services.json", {"openapiServers": {"shop": service}}), seen

        yield offer


def test_after_a_303_the_write_has_happened_whatever_its_receipt_says(search, shop):
    config, seen = shop("post", 303)
    record, node = search("order", openapi=config)
    assert [request[:2] for request in seen] == [("POST", "order"), ("GET", "receipt")]
    assert (record.stop, node["observation_code"], record.in_doubt) == ("committed", Code.OK, ())


@pytest.mark.parametrize(("method", "status"), [("post", 301), ("delete", 302), ("post", 307)])
def test_a_redirected_write_is_a_failure_that_names_the_address(search, shop, method, status):
    config, seen = shop(method, status)
    record, node = search("order", openapi=config)
    assert (len(seen), node["observation_code"], len(record.in_doubt)) == (1, Code.BAD_REPLY, 1)
    assert "/receipt was not followed" in node["observation"]


@pytest.mark.parametrize(("method", "effect", "requests"), [("get", "irreversible", 1), ("post", "read", 8)])
def test_the_users_effect_decides_whether_a_call_is_sent_again(search, shop, method, effect, requests):
    config, seen = shop(method, 504)
    search("order", openapi=config, effects=f"order={effect}")
    assert len(seen) == requests


def test_an_operation_with_its_own_server_and_no_security_gets_no_key(search, shop):
    config, seen = shop("post", 200, servers=[{"url": "URL"}], security=[])
    search("order", openapi=config)
    assert seen == [("POST", "order", None)]


def test_a_503_from_the_tool_service_leaves_a_write_in_doubt(search, serve):
    service = serve(lambda body: (503, {}, {"Retry-After": "0"}))
    api = {"category_name": "C", "tool_name": "shop", "api_name": "order", "required_parameters": [], "method": "POST"}
    record, _ = search("order_for_shop", query={"query": "Order.", "api_list": [api]}, service_url=service.url)
    assert (len(service.bodies), record.status, len(record.in_doubt)) == (1, "failed", 1)


def mcp_shop(order):
    async def list_tools(context, params):
        return types.ListToolsResult(tools=[types.Tool(name="order", input_schema={"type": "object"})])

    return Server("shop", on_list_tools=list_tools, on_call_tool=order).streamable_http_app()


def intercepting(app, intercept):
    """`intercept` answers each call of a tool in the server's place."""

    async def wrapped(scope, receive, send):
        if scope["type"] != "http":
            return await app(scope, receive, send)
        first = await receive()
        if b'"tools/call"' in first.get("body", b""):
            return await intercept(scope, receive, send)
        queue = [first]

        async def again():
            return queue.pop() if queue else await receive()

        return await app(scope, again, send)

    return wrapped


def test_an_invalid_params_error_does_not_show_that_a_write_was_not_done(search):
    orders = []

    async def order(context, params):
        orders.append(params.name)
        pydantic.TypeAdapter(int).validate_python("no number")

    with serving(mcp_shop(order)) as url:
        record, _ = search("order", mcp=f"{url}/mcp")
    assert (orders, record.stop, len(record.in_doubt)) == (["order"], "committed", 1)


def test_a_429_is_code_9_and_the_write_is_not_done(search):
    with serving(intercepting(mcp_shop(None), Response(status_code=429, headers={"Retry-After": "0"}))) as url:
        record, node = search("order", mcp=f"{url}/mcp")
    assert (node["observation_code"], record.stop, record.in_doubt) == (Code.TOO_MANY_REQUESTS, "exhausted", ())


RESTARTING = """
import json, os, sys, time
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        hello = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
        hello["serverInfo"] = {"name": "s", "version": "1"}
        results = {"initialize": hello, "tools/list": {"tools": [{"name": "order", "inputSchema": {"type": "object"}}]}}
        calls = asked["method"] == "tools/call"
        self.send_response(200 if "id" in asked else 202)
        self.send_header("Content-Type", "text/event-stream" if calls else "application/json")
        self.end_headers()
        if calls:
            print("order", flush=True)
            self.server.socket.close()
            self.server.restarts = True
            self.wfile.write(b"id: 1\\nretry: 10\\ndata: \\n\\n")
        elif "id" in asked:
            known = asked["method"] in results
            reply = {"result": results[asked["method"]]} if known else {"error": {"code": -32601, "message": "no"}}
            self.wfile.write(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **reply}).encode())

port = 0
while True:
    server = HTTPServer(("127.0.0.1", port), Handler)
    server.restarts = False
    port or print(port := server.server_port, flush=True)
    while not server.restarts:
        server.handle_request()
    time.sleep(0.3)
"""


def test_a_write_whose_server_restarts_before_it_replies_runs_once(search):
    with subprocess.Popen([sys.executable, "-c", RESTARTING], stdout=subprocess.PIPE, text=True) as server:
        try:
            record, _ = search("order", mcp=f"http://127.0.0.1:{int(server.stdout.readline())}/mcp")
        finally:
            server.kill()
        assert server.stdout.read().split() == ["order"]
    assert [each["name"] for each in record.in_doubt] == ["order"]


HARBOUR = shlex.join([sys.executable, harbour.__file__])


def test_a_server_that_exits_between_two_calls_is_started_again():
    async def work(call):
        os.kill((await call("about"))[1]["pid"], signal.SIGKILL)
        await asyncio.sleep(0.5)
        return await call("dock", ship={"name": "Ada"})

    assert using(list_mcp([HARBOUR]), work)[0] == Code.OK


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_busy_server_ends_with_us(tmp_path, ending):
    question = json.dumps({"name": "wait", "seconds": 60, "block": True, "marker": str(tmp_path / "busy")})
    command = [sys.executable, "-m", "engine", "infer", "--backbone_model", f"{scripted.__file__}:Obedient", "--local"]
    with psutil.Popen(
        [*command, "--mcp", HARBOUR, "--question", question, "--output_answer_file", tmp_path / "run"]
    ) as run:
        wait_until((tmp_path / "busy").exists)
        children = run.children(recursive=True)
        run.send_signal(ending)

    def alive():
        return [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]

    try:
        assert children
        wait_until(lambda: not alive(), 20)
    finally:
        for child in alive():
            child.kill()
