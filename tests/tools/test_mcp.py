"""Real MCP servers, made with the SDK."""

import asyncio
import shlex
import sys

import psutil
import pytest
from mcp import types
from mcp.server import Server
from starlette.responses import Response

from engine.core.calls import check_arguments
from engine.core.errors import InputError, Outage
from engine.core.tools import Code, Effect, ToolSpec, Unsent
from engine.tools.foreign_schemas import Converter, References
from engine.tools.mcp import connection
from engine.tools.mcp.source import list_mcp
from tests.support import harbour
from tests.support.harbour import KEY, mcp_server, serving
from tests.support.listed import call_once, specs, using, write_json


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("engine.core.concurrency.backoff", lambda *_: 0)


def configured(folder, **servers):
    return list_mcp([write_json(folder / "mcp.json", {"mcpServers": servers})])


@pytest.fixture(scope="module")
def child(tmp_path_factory):
    server = {"command": sys.executable, "args": [harbour.__file__], "env": {"HARBOUR_KEY": KEY}}
    off = {"off": {"command": "absent", "disabled": True}, "quoted": {"command": "absent", "disabled": "true"}}
    return configured(tmp_path_factory.mktemp("mcp"), port=server, **off)


def test_hints_give_the_effect(child):
    tools = specs(child)
    assert (tools["tide"].effect, tools["dock"].effect) == (Effect.READ, Effect.IRREVERSIBLE)
    assert tools["tide"].schema() == {
        "name": "tide",
        "description": "The time of high tide.",
        "parameters": {"properties": {"port": {"type": "string"}}, "required": ["port"], "type": "object"},
    }


def test_calls_over_stdio_share_one_process_which_then_ends(child):
    async def work(call):
        assert await call("tide", port="Tromsø \ud800") == (0, "high at Tromsø ?")
        code, error = await call("tide", port="Atlantis")
        assert code == Code.TOOL_ERROR
        assert "no such port" in error
        ship = {"name": "Ada", "tonnes": 2.5, "tenders": []}
        assert await call("dock", ship=ship) == (0, ship)
        assert (await call("about", padding=2000))[0] == Code.BAD_REPLY
        return [reply for _, reply in await asyncio.gather(*(call("about") for _ in range(8)))]

    replies = using(child, work, max_bytes=1000)
    [(pid, key)] = {(reply["pid"], reply["key"]) for reply in replies}
    assert key == "[key]"
    assert not psutil.pid_exists(pid)


def test_after_a_death_a_read_is_sent_again_and_a_write_is_not(child, tmp_path):
    async def work(call):
        assert await call("die_once", marker=str(tmp_path / "read")) == (0, "alive")
        with pytest.raises(Outage, match=r"port did not answer die: .*the hull is breached") as outage:
            await call("die", marker=str(tmp_path / "write"))
        assert not isinstance(outage.value, Unsent)

    using(child, work)
    assert (tmp_path / "write").read_text() == "x"


def test_a_slow_call_keeps_its_server_and_a_stuck_server_is_replaced(child, monkeypatch):
    async def work(call):
        pids = [(await call("about"))[1]["pid"]]
        for block in (False, True):
            monkeypatch.setattr(connection, "PROBE_SECONDS", 0.2 if block else 20)
            with pytest.raises(TimeoutError):
                await call("wait", seconds=600, block=block, timeout=0.5)
            await asyncio.sleep(0.5)
            pids.append((await call("about"))[1]["pid"])
        return pids

    first, second, third = using(child, work)
    assert first == second != third
    assert not psutil.pid_exists(first)


@pytest.mark.parametrize("json_response", [False, True])
def test_streamable_http(json_response):
    with serving(mcp_server().streamable_http_app(json_response=json_response)) as url:
        listing = list_mcp([f"{url}/mcp"], taken=["dock"])
        assert "harbour_dock" in specs(listing)

        async def work(call):
            assert await call("about", padding=3 << 20) == (12, "The reply is over the limit of 1000 bytes")
            return await call("tide", port="Oban")

        assert using(listing, work, max_bytes=1000) == (0, "high at Oban")
    with pytest.raises(Unsent, match="harbour is not available: ConnectError"):
        call_once(listing, "harbour_dock", ship={"name": "Ada"})


def test_headers_carry_the_key(tmp_path, monkeypatch):
    app = mcp_server().streamable_http_app()

    async def guarded(scope, receive, send):
        allowed = scope["type"] != "http" or (b"authorization", f"Bearer {KEY}".encode()) in scope["headers"]
        await (app if allowed else Response(status_code=401))(scope, receive, send)

    monkeypatch.setenv("HARBOUR", KEY)
    with serving(guarded) as url:
        with pytest.raises(InputError, match="HTTP 401"):
            list_mcp([f"{url}/mcp"])
        server = {"url": f"{url}/mcp", "headers": {"Authorization": "Bearer ${HARBOUR}"}}
        listing = configured(tmp_path, port=server | {"tools": ["tide", "do*"], "read_only": ["dock"]})
        assert call_once(listing, "tide", port=KEY) == (0, "high at [key]")
    assert {name: spec.effect for name, spec in specs(listing).items()} == {"tide": "read", "dock": "read"}


def paged(following):
    async def list_tools(context, params):
        page = int(params.cursor if params and params.cursor else 0)
        tool = types.Tool(name=["Finish", "a.b", "a/b", "x" * 99][page], input_schema={"type": "object"})
        return types.ListToolsResult(tools=[tool], next_cursor=following[page])

    return serving(Server("pages", on_list_tools=list_tools).streamable_http_app())


def test_every_page_is_listed_under_valid_names():
    with paged(["1", "2", "3", None]) as url:
        listing = list_mcp([f"{url}/mcp"])
    assert list(specs(listing)) == ["pages_Finish", "a_b", "pages_a_b", "x" * 64]
    assert listing.bindings[2].address == ("pages", "a/b")
    with paged(["1", "1"]) as url, pytest.raises(InputError, match="its pages do not end"):
        list_mcp([f"{url}/mcp"])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import sys; print('hello'); sys.exit('bad key ' + sys.argv[2])", r"it wrote: bad key \[key\]$"),
        ("import sys; sys.stdin.read()", "no reply in 1 s"),
    ],
)
def test_a_server_that_does_not_start(code, message, monkeypatch):
    monkeypatch.setattr(connection, "START_SECONDS", 1 if "read" in code else 20)
    with pytest.raises(InputError, match=message):
        list_mcp([shlex.join([sys.executable, "-c", code, "--token", KEY])])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "expected `mcpServers`"),
        ({"mcpServers": {}}, "enables no server"),
        ({"mcpServers": {"a": {}}}, "a: expected either a `command` or a `url`"),
        ({"mcpServers": {"a": {"url": "harbour"}}}, "a: url: expected an http"),
        ({"mcpServers": {"a": {"command": "x", "args": "y"}}}, "a: args: Input should be a valid list"),
        ({"servers": {"a": {"command": "./no-such-program"}}}, "a did not list its tools: .*No such file"),
    ],
)
def test_a_bad_config(tmp_path, config, message):
    with pytest.raises(InputError, match=message):
        list_mcp([write_json(tmp_path / "mcp.json", config)])


def test_a_schema_in_an_older_draft_with_parameters_in_its_branches():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "allOf": [{"properties": {"pair": {"$ref": "#/definitions/Pair"}}, "required": ["pair"]}],
        "definitions": {"Pair": {"type": "array", "items": [{"type": "string"}, {"type": "number"}]}},
    }
    tool = ToolSpec("t", "", Converter(References(schema)).parameters(schema))
    assert check_arguments(tool, {"pair": ["a", 1]})[1] == ""
    assert "is not of type 'array'" in check_arguments(tool, {"pair": 1})[1]
