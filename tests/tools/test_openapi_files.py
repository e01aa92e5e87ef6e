"""Specs in several files, on disk and at a URL, and where their servers are."""

import json

import pytest
from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse

from engine.core.errors import InputError
from engine.tools.openapi.listing import list_openapi
from tests.support.harbour import KEY, serving
from tests.support.listed import call_once, write_json
from tests.support.specs import NUMBER, SERVER, TEXT, Offered, offer, record, ref, spec_of, spec_with

BODY = {
    "required": True,
    "content": {"application/json": {"schema": {"$ref": "../spec.json#/components/schemas/Ship"}}},
}
FILES = {
    "spec.json": {
        "openapi": "3.1.0",
        "servers": [{"url": "."}],
        "paths": {"/ships": {"post": {"$ref": "operations/dock.json"}}},
        "components": {"schemas": {"$ref": "models/all.json"}},
    },
    "operations/dock.json": {"operationId": "dock", "parameters": {"$ref": "paging.json"}, "requestBody": BODY},
    "operations/paging.json": [{"name": "page", "in": "query", "schema": {"$ref": "../models/a%20count.json#count"}}],
    "models/all.json": {"Ship": {"$ref": "ship.json"}},
    "models/ship.json": record("name", name=TEXT, crew={"$ref": "a%20count.json"})
    | {"$id": "https://yard.example/ship"},
    "models/a count.json": NUMBER | {"$anchor": "count"},
}


@pytest.fixture(scope="module")
def hosts():
    """Two origins that serve `FILES` and `files` under /v2/. `seen` gets each request's port, path and key."""
    app, files, seen = FastAPI(), {}, []

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    def serve(path: str, request: Request):
        seen.append((request.url.port, path, request.headers.get("x-key") or request.headers.get("authorization")))
        if request.method == "POST":
            page, links = request.query_params.get("page", ""), '<a.css>; rel=preload, <?page=4>; rel="next"'
            return Response(page, 201, {"Location": "/v2/ships/7"} | ({"Link": links} if page else {}))
        if not path.startswith("v2/"):
            return RedirectResponse("/v2/" + path.removeprefix("old/"))
        return (FILES | files).get(path[3:]) or Response(status_code=404)

    with serving(app) as first, serving(app) as second:
        yield first, second, files, seen


@pytest.fixture
def site(hosts):
    hosts[2].clear()
    hosts[3].clear()
    return hosts


def on_disk(folder):
    for name, content in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_json(folder / name, content)
    return folder / "spec.json"


def has_every_parameter(tool):
    return tool.takes(name="Ada", page=1, crew=2) and not any(
        tool.takes(name="Ada", **{n: "a"}) for n in ("page", "crew")
    )


def with_key(folder, spec):
    return write_json(folder / "c.json", {"openapiServers": {"yard": {"spec": spec, "headers": {"X-Key": KEY}}}})


def test_references_are_followed_within_the_folder(tmp_path):
    tool = Offered(on_disk(tmp_path))
    assert tool.spec.name == "dock" and has_every_parameter(tool)


def test_parameters_beside_a_reference_add_to_it(tmp_path):
    own, base = ({"parameters": [{"name": name, "in": "query"}]} for name in "ba")
    assert list(offer(tmp_path, spec_of({"$ref": "#/x-base", **own}) | {"x-base": base}).properties) == ["a", "b"]


def test_an_operation_in_an_empty_file_is_refused(tmp_path):
    spec = on_disk(tmp_path)
    (tmp_path / "operations/dock.json").write_text("")
    with pytest.raises(InputError, match=r"operations/dock\.json: there is nothing at that place"):
        Offered(spec)


def test_a_link_cannot_lead_out_of_the_folder(tmp_path):
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/link.json").symlink_to(write_json(tmp_path / "outside.json", TEXT))
    for reference in ("link.json", "%2e%2e/outside.json", (tmp_path / "outside.json").as_uri()):
        with pytest.raises(InputError, match="only files under the spec's own folder"):
            offer(tmp_path / "specs", spec_with({"$ref": reference}))


def test_a_redirected_spec_is_read_and_called_from_its_new_place(tmp_path, site):
    url, _, _, seen = site
    config = with_key(tmp_path, f"{url}/spec.json")
    assert has_every_parameter(Offered(config))
    assert len(seen) == 1 + len(FILES) and {key for *_, key in seen} == {KEY}
    assert call_once(list_openapi([config]), "dock", name="Ada") == (0, "HTTP 201; Location: /v2/ships/7")
    assert seen[-1][1] == "v2/ships"


def test_a_location_and_the_next_page_are_shown_before_a_body(site):
    _, shown = call_once(list_openapi([f"{site[0]}/v2/spec.json"]), "dock", name="Ada", page=3)
    assert json.dumps(shown) == '{"headers": {"Location": "/v2/ships/7", "Link": "<?page=4>; rel=next"}, "body": "3"}'


def test_an_operation_whose_file_is_gone_is_named_and_can_be_left_out(tmp_path):
    spec = spec_of({})
    spec["paths"]["/y"] = {"get": {"$ref": "gone.json"}}
    with pytest.raises(InputError, match=r"GET /y: \$ref gone.json"):
        offer(tmp_path, spec)
    config = {"openapiServers": {"yard": {"spec": "spec.json", "tools": ["x"]}}}
    assert Offered(write_json(tmp_path / "c.json", config)).spec.name == "x"


def test_a_file_that_has_moved_is_read_from_its_new_place(site):
    url, _, files, seen = site
    files["s.json"] = spec_with({"$ref": "/old/models/ship.json#/properties/crew"})
    assert Offered(url.replace("//", "//ann:secret@") + "/v2/s.json").properties == {"body": NUMBER}
    assert all(key.startswith("Basic ") for *_, key in seen)


def test_a_fetched_spec_reads_no_other_origin_and_no_local_file(tmp_path, site):
    url, other, files, seen = site
    for reference in (f"{other}/v2/models/ship.json", on_disk(tmp_path).as_uri()):
        files["s.json"] = spec_with({"$ref": reference}) | {"servers": []}
        with pytest.raises(InputError, match="only files at the spec's own origin"):
            list_openapi([with_key(tmp_path, f"{url}/v2/s.json")])
    assert {path for _, path, _ in seen} == {"v2/s.json"}


def test_a_fetched_swagger_spec_is_called_where_it_is(site):
    url, _, files, _ = site
    for host in ({}, {"host": url.removeprefix("http://"), "schemes": ["https", "http"]}):
        files["s.json"] = {"swagger": "2.0", "basePath": "/api", "paths": {"/x": {"get": {}}}} | host
        assert Offered(f"{url}/v2/s.json").target.route.server == f"{url}/api"


def test_all_the_files_of_a_spec_share_one_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.tools.openapi.document.MAX_FILES", 3)
    with pytest.raises(InputError, match="over the limit of 64 MiB or 3 files"):
        Offered(on_disk(tmp_path))


def test_a_spec_without_servers_is_listed_and_not_called(tmp_path, cli):
    path = write_json(tmp_path / "s.json", spec_with(ref("A"), {"A": record(a=TEXT)}) | {"servers": None})
    assert cli("tools", "list", "--openapi", path)[:2] == (0, "x(a?)  [openapi, irreversible]\n    POST /x\n")
    code, _, error = cli("tools", "call", "x", "--openapi", path)
    assert code == 2 and "does not say where the service runs" in error


def test_the_nearest_servers_count(tmp_path):
    own = {"url": SERVER + "/{a}/{b}", "variables": {"a": {"default": "v1", "enum": ["v0", "v1"]}, "b": {"enum": [2]}}}
    assert offer(tmp_path, spec_of({"servers": [own]})).target.route.server == f"{SERVER}/v1/2"
    assert offer(tmp_path, spec_of({"servers": []})).target.route.server == SERVER


def test_an_id_in_full_width_letters_names_its_tool(tmp_path):
    assert offer(tmp_path, spec_of({"operationId": "\uff47\uff4f"})).spec.name == "go"


def test_names_in_yaml_stay_as_they_are_written(tmp_path):
    (tmp_path / "s.yaml").write_text("""\
openapi: 3.1.0
servers: [{url: "http://127.0.0.1:9/{v}", variables: {v: {default: 2.10}}}]
paths:
  /x:
    post:
      parameters: [{name: null, in: query, required: true, schema: {type: string, enum: [1.10, True]}}]
      requestBody:
        required: true
        content:
          application/json:
            schema: {properties: {true: {}, null: {}, 1.10: {}, 1.1: {}, 1: {}}, required: [true, null, 1.10]}
""")
    tool = Offered(tmp_path / "s.yaml")
    request = tool.request(**{"null": "1.10", "true": 1, "body_null": 2, "1.10": 3, "1.1": 4, "1": 5})
    assert request.url.raw_path == b"/2.10/x?null=1.10"
    assert json.loads(request.content) == {"true": 1, "null": 2, "1.10": 3, "1.1": 4, "1": 5}
    assert tool.spec.parameters["required"] == ["null", "true", "body_null", "1.10"]
