"""The specification's section on tools: against the SDK's server, and against one that follows a script."""

import json
from typing import Annotated

import pydantic
import pytest
from mcp import types
from mcp.server.mcpserver import MCPServer
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from engine.core.calls import check_arguments
from engine.core.errors import InputError, Outage
from engine.core.tools import Code, Unsent
from engine.tools.mcp.results import observe
from engine.tools.mcp.source import list_mcp
from tests.support.harbour import serving
from tests.support.listed import call_once, specs, using, write_json

MODERN, OLD = "2026-07-28", "2025-11-25"
PNG = {"type": "image", "data": "AAAA", "mimeType": "image/png"}


def text(value):
    return {"type": "text", "text": value if isinstance(value, str) else json.dumps(value, indent=1)}


def tool(name="t", schema=None, **more):
    return {"name": name, "inputSchema": schema or {"type": "object"}, **more}


def error(code, message="no", **more):
    return {"error": {"code": code, "message": message, **more}}


class Scripted:
    """Each path is a server. A method's replies come in turn, and its last one is repeated."""

    def __init__(self):
        self.scripts, self.asked = [], []

    def server(self, version=MODERN, *, tools=None, pages=None, calls=(), capabilities=None, **tasks):
        hello = {"capabilities": capabilities or {"tools": {}}, "protocolVersion": OLD, "supportedVersions": [MODERN]}
        hello |= {"serverInfo": {"name": "s", "version": "1"}, "ttlMs": 0, "cacheScope": "private"}
        script = {"server/discover" if version == MODERN else "initialize": [hello], "tools/call": list(calls)}
        script |= {"tools/list": pages or [{"tools": tools or [tool()]}]}
        self.scripts.append(script | {f"tasks/{name}": replies for name, replies in tasks.items()})
        self.asked.clear()
        return f"{self.url}/{len(self.scripts) - 1}"

    def sent(self, method):
        return [(params, headers) for name, params, headers in self.asked if name == method]

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        message = await request.json() if request.method == "POST" else {}
        reply = Response(status_code=202 if message else 405)
        if "id" in message:
            self.asked.append((message["method"], message.get("params", {}), request.headers))
            replies = self.scripts[int(scope["path"][1:])].get(message["method"], [error(-32601)])
            reply = replies.pop(0) if len(replies) > 1 else replies[0]
        if isinstance(reply, dict):
            body = reply if reply.keys() == {"error"} else {"result": {"resultType": "complete", **reply}}
            reply = JSONResponse({"jsonrpc": "2.0", "id": message["id"], **body})
        await reply(scope, receive, send)


@pytest.fixture(scope="module")
def scripted():
    app = Scripted()
    with serving(app) as app.url:
        yield app


LINK = {"type": "resource_link", "name": "log", "uri": "file:///log", "description": "All tides."}
NOTE = {"uri": "file:///n", "mimeType": "text/plain"}


@pytest.mark.parametrize(
    ("content", "data", "shown"),
    [
        ([text("Booked.")], {"id": 7}, {"text": "Booked.", "data": {"id": 7}}),
        ([text({"b": 2.0, "a": 1})], {"a": 1, "b": 2}, {"a": 1, "b": 2}),
        ([text("Stale!"), text({"a": 1})], {"a": 1}, {"text": "Stale!", "data": {"a": 1}}),
        ([text({"a": 1, "b": 2})], {"a": 1, "c": 3}, {"a": 1, "b": 2, "c": 3}),
        ([text({"a": 1})], {"a": True}, {"text": {"a": 1}, "data": {"a": True}}),
        ([text('Found: {"a": 1}')], {"a": 1}, 'Found: {"a": 1}'),
        ([text("a poem")], {"content": "a poem"}, {"content": "a poem"}),
        ([text("3")], {"result": 3}, 3),
        ([text("Oban"), text({"a": 1})], {"result": ["Oban", {"a": 1}]}, ["Oban", {"a": 1}]),
        ([text("Oban")], ["Oban", "Mull"], {"text": "Oban", "data": ["Oban", "Mull"]}),
        ([text("None left.")], [], {"text": "None left.", "data": []}),
        ([text("Done.")], {}, "Done."),
        ([], False, False),
        ([], {"depth": float("nan")}, {"depth": "NaN"}),
        ([text({"a": 1}), text({"a": 2})], None, [{"a": 1}, {"a": 2}]),
        ([PNG], {"n": 3, "png": "AAAA"}, {"text": "(image: image/png)", "data": {"n": 3, "png": "(binary data)"}}),
        ([PNG], {"content": [PNG | {"annotations": None}]}, "(image: image/png)"),
        ([{"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}], None, "(audio: audio/wav)"),
        ([LINK], {"a": 1}, {"text": "(resource link: log, file:///log, All tides.)", "data": {"a": 1}}),
        ([{"type": "resource", "resource": NOTE | {"text": "hi"}}], None, "(resource: file:///n, text/plain)\nhi"),
        ([{"type": "resource", "resource": NOTE | {"blob": "aGk="}}], None, "(resource: file:///n, text/plain)\nhi"),
        ([{"type": "resource", "resource": {"uri": "file:///b", "blob": "aGk="}}], None, "(binary data: file:///b)"),
    ],
)
def test_the_model_sees_every_fact_once(content, data, shown):
    result = observe({"content": content, "structuredContent": data})
    assert (result.code, json.loads(result.text)) == (Code.OK, {"error": "", "response": shown})


def test_an_error_keeps_its_data():
    result = observe({"content": [text("Full.")], "structuredContent": {"next": "Monday"}, "isError": True})
    assert (result.code, json.loads(result.text)) == (11, {"error": "Full.", "response": {"next": "Monday"}})


def test_the_sdks_own_results_and_headers():
    server, headers = MCPServer("sdk", log_level="CRITICAL"), []

    @server.tool()
    def rows(region: Annotated[str, pydantic.Field(json_schema_extra={"x-mcp-header": "Region"})]) -> list[dict]:
        return [{"region": region}, {"region": None}]

    @server.tool()
    def chart() -> list[types.TextContent | types.ImageContent]:
        return [types.TextContent(text="A chart."), types.ImageContent.model_validate(PNG)]

    app = server.streamable_http_app()

    async def watched(scope, receive, send):
        if (given := dict(scope.get("headers", ()))).get(b"mcp-name") == b"rows":
            headers.append(given.get(b"mcp-param-region"))
        await app(scope, receive, send)

    async def work(call):
        assert await call("rows", region="west") == (0, [{"region": "west"}, {"region": None}])
        assert (await call("rows", region="Tromsø\n"))[0] == Code.OK
        assert await call("chart") == (0, "A chart.\n(image: image/png)")

    with serving(watched) as url:
        using(list_mcp([f"{url}/mcp"]), work)
    assert headers == [b"west", b"=?base64?VHJvbXPDuAo=?="]


def mirrored(kind, name):
    return {"type": kind, "x-mcp-header": name}


def test_headers_of_a_later_page_and_of_a_tool_that_changed(scripted):
    inner = {"properties": {"on": mirrored("boolean", "On")}}
    first, changed = ({"properties": {"n": mirrored("integer", name), "o": inner}} for name in "NM")
    pages = [{"tools": [tool("a")], "nextCursor": "1"}, {"tools": [tool("t", first)]}] * 2
    calls = [{"content": []}, error(-32020), {"content": []}]
    listing = list_mcp([scripted.server(pages=[*pages, {"tools": [tool("t", changed)]}], calls=calls)])

    async def work(call):
        return [
            (await call("t", **given))[0]
            for given in ({"n": 42.0, "o": {"on": False}}, {"n": 2**53}, {"n": 1, "o": None})
        ]

    assert using(listing, work) == [Code.OK, Code.BAD_INPUT, Code.OK]
    sent = scripted.sent("tools/call")
    mirrors = [{name[10:]: value for name, value in got.items() if name.startswith("mcp-param-")} for _, got in sent]
    assert mirrors == [{"n": "42", "on": "false"}, {"n": "1"}, {"m": "1"}]
    assert sent[-1][0]["arguments"] == {"n": 1, "o": None}


@pytest.mark.parametrize("version", [MODERN, OLD])
def test_a_malformed_tool_is_named_and_keeps_no_other_out(scripted, capsys, version):
    bad = [
        {"name": "bare"},
        tool("scalar", {"type": "string"}),
        tool("flat", {"port": {"type": "string"}}),
        tool("remote", {"properties": {"a": {"$ref": "other.json"}}}),
        tool("untyped", {"properties": {"twin": {}}}),
    ]
    header = tool("header", {"type": "object", "properties": {"a": mirrored("string", "a b")}})
    good = [tool("untyped", {"properties": {"a": {}}}, description=" ", annotations={"title": "A title"}), header]
    tools = specs(list_mcp([scripted.server(version, tools=good + bad)]))
    assert list(tools) == ["untyped", *["header"] * (version == OLD)]
    assert (tools["untyped"].description, list(tools["untyped"].parameters["properties"])) == ("A title", ["a"])
    told = capsys.readouterr().err
    assert all(f"{each['name']} is left out: " in told for each in [*bad, *[header] * (version == MODERN)])


def test_no_parameter_is_lost(scripted):
    port = {"port": {"type": "string"}}
    schemas = [
        {"type": "object", "properties": {}, "additionalProperties": {}},
        {"type": "object"},
        {"type": "object", "properties": {}, "patternProperties": {"^p": {"type": "string"}}},
        {"type": "object", "properties": {"port": {"type": "string", "readOnly": True}}},
        {"type": "object", "properties": {}, "required": ["port"]},
        {"$ref": "#/$defs/Base", "properties": {"day": {}}, "$defs": {"Base": {"properties": port}}},
        {"type": "object", "oneOf": [{"properties": port, "required": ["port"]}, {"required": ["buoy"]}]},
        {"type": "object", "properties": {"day": {}}, "if": {"required": ["day"]}, "else": {"properties": port}},
        {"properties": {"port": {"$ref": "#name"}}, "$defs": {"Name": {"$anchor": "name", "type": "string"}}},
    ]
    closed = tool("closed", {"type": "object", "additionalProperties": False})
    tools = specs(list_mcp([scripted.server(tools=[closed, *(tool(f"t{n}", s) for n, s in enumerate(schemas))])]))
    problems = {name: check_arguments(spec, {"port": "Oban"})[1] for name, spec in tools.items()}
    assert "unknown parameter port" in problems.pop("closed")
    assert problems == {f"t{n}": "" for n in range(len(schemas))}


def test_a_server_with_only_resources_keeps_no_other_out(scripted, tmp_path, capsys):
    files = scripted.server(capabilities={"resources": {}}, pages=[error(-32601)])
    servers = {"files": {"url": files}, "empty": {"url": scripted.server(OLD, pages=[{"tools": []}])}}
    config = write_json(tmp_path / "mcp.json", {"mcpServers": servers | {"sea": {"url": scripted.server()}}})
    assert list(specs(list_mcp([config]))) == ["t"]
    assert "the MCP server files: it has no tools" in capsys.readouterr().err
    with pytest.raises(InputError, match="it has no tools"):
        list_mcp([files])


def page(name, cursor=None):
    return {"tools": [tool(name)] if name else [], "nextCursor": cursor}


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ([page("a", ""), page("", "x"), page("b")], "ab"),
        ([page("a", "")], "a"),
        ([page("a", "x"), page("b", ""), page("a", "x")], "ab"),
        ([page("a", ""), error(-32602)], "a"),
    ],
)
def test_an_empty_cursor_is_followed(scripted, pages, names):
    assert list(specs(list_mcp([scripted.server(pages=pages)]))) == list(names)
    assert "" in [params.get("cursor") for params, _ in scripted.sent("tools/list")]


def test_empty_pages_without_end_are_refused(scripted, monkeypatch):
    monkeypatch.setattr("engine.tools.mcp.wire.MAX_IDLE_PAGES", 3)
    with pytest.raises(InputError, match="its pages do not end"):
        list_mcp([scripted.server(pages=[page("", str(number)) for number in range(9)])])
    assert len(scripted.sent("tools/list")) == 4


DONE = {"content": [text("done")]}
ASKS = {"inputRequests": {"who": {"method": "elicitation/create", "params": {"message": "Your name?"}}}}
LATER = {"resultType": "input_required", "requestState": "s1"}
TASK = {"resultType": "task", "taskId": "j1", "status": "working", "pollIntervalMs": 1}


@pytest.mark.parametrize(
    ("script", "code", "shown"),
    [
        ({"calls": [{"structuredContent": {"depth": 3}}]}, 0, "{'depth': 3}"),
        ({"calls": [{"content": [{"type": "video", "uri": "v"}, text("A seal.")]}]}, 0, "(video: v)\nA seal."),
        ({"calls": [{"resultType": "other"}]}, 12, "not usable"),
        ({"calls": [{"structuredContent": {"depth": "deep"}}]}, 12, "output schema: $.depth: 'deep' is not of type"),
        ({"calls": [error(-32603, "Broken", data={"retry": 5})]}, 6, 'Broken ({"retry": 5})'),
        ({"calls": [error(-32042, data={"elicitations": [{"message": "Log in"}]})]}, 11, "Log in"),
        ({"calls": [{"resultType": "input_required", **ASKS}]}, 11, "which nobody can give: Your name?"),
        ({"calls": [TASK], "get": [TASK, {"status": "completed", "result": DONE}]}, 0, "done"),
        ({"calls": [TASK], "get": [{"status": "failed", **error(-32602, "Sunk")}]}, 6, "Sunk"),
        ({"calls": [TASK], "get": [{"status": "cancelled"}]}, 6, "The task is cancelled."),
        ({"calls": [TASK], "get": [{"status": "input_required", **ASKS}]}, 11, "Your name?"),
    ],
)
def test_how_a_call_ends(scripted, script, code, shown):
    sounder = tool(outputSchema={"type": "object", "properties": {"depth": {"type": "number"}}})
    result = call_once(list_mcp([scripted.server(tools=[sounder], **script)]), "t")
    assert result[0] == code and shown in str(result[1])
    assert len(scripted.sent("tools/call")) == 1


def test_a_call_that_has_begun_goes_on_with_its_state_and_is_never_started_again(scripted):
    listing = list_mcp([scripted.server(calls=[LATER, DONE, LATER, Response(status_code=429)])])
    assert call_once(listing, "t") == (0, "done")
    with pytest.raises(Outage) as outage:
        call_once(listing, "t")
    assert not isinstance(outage.value, Unsent)
    assert [params.get("requestState") for params, _ in scripted.sent("tools/call")] == [None, "s1", None, "s1"]


def test_a_task_that_takes_too_long_is_cancelled(scripted):
    with pytest.raises(TimeoutError):
        call_once(list_mcp([scripted.server(calls=[TASK], get=[TASK])]), "t", timeout=0.3)
    [(call, _)], [(params, headers)] = scripted.sent("tools/call"), scripted.sent("tasks/cancel")
    assert "io.modelcontextprotocol/tasks" in call["_meta"][types.CLIENT_CAPABILITIES_META_KEY]["extensions"]
    assert params["taskId"] == headers["mcp-name"] == "j1"


def test_a_tool_of_the_older_protocol_that_runs_only_as_a_task(scripted):
    capabilities = {"tools": {}, "tasks": {"requests": {"tools": {"call": {}}}}}
    script = {"calls": [{"task": {"taskId": "j1", "status": "working"}}], "result": [DONE]}
    url = scripted.server(OLD, tools=[tool(execution={"taskSupport": "required"})], capabilities=capabilities, **script)
    assert call_once(list_mcp([url]), "t") == (0, "done")
    assert scripted.sent("tools/call")[0][0]["task"] == {}
    assert scripted.sent("tasks/result")[0][0]["taskId"] == "j1"
