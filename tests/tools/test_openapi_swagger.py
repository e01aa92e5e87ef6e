"""Swagger 2.0."""

import pytest

from engine.core.errors import InputError
from engine.tools.openapi.listing import list_openapi
from tests.support.harbour import serving, web_service
from tests.support.listed import call_once, write_json
from tests.support.specs import FORM, MULTIPART, NUMBER, TEXT, array, offer, parts_of, record


def swagger(*parameters, path="/x", operation=None, **shared):
    paths = {path: {"post": {"operationId": "x", "parameters": list(parameters), **(operation or {})}}}
    return {"swagger": "2.0", "host": "127.0.0.1:9", "paths": paths, **shared}


def at(place, name, schema, **fields):
    return {"in": place, "name": name, **schema, **fields}


def test_a_real_service_is_called(tmp_path):
    ship = {"$ref": "#/definitions/Ship"}
    definitions = {
        "Ship": record("name", name=TEXT, tonnes={"type": "number", "x-nullable": True}, tenders=array(ship))
    }
    spec = swagger(
        {"$ref": "#/parameters/port"}, at("body", "ship", {"schema": ship}, required=True), path="/{port}/ships"
    )
    days = at("query", "days", array(NUMBER), collectionFormat="multi")
    spec["paths"]["/{port}/tide"] = {"get": {"operationId": "tide", "parameters": [days]}}
    with serving(web_service()) as url:
        spec |= {
            "host": url.removeprefix("http://"),
            "schemes": ["http"],
            "basePath": "/ports",
            "definitions": definitions,
        }
        listing = list_openapi(
            [write_json(tmp_path / "s.json", spec | {"parameters": {"port": at("path", "port", TEXT)}})]
        )
        ada = {"name": "Ada", "tonnes": None, "tenders": []}
        assert call_once(listing, "x", port="Oban", **ada) == (0, {"port": "Oban", "ship": ada})
        assert call_once(listing, "tide", port="Oban", days=[1, 2])[1]["days"] == [1, 2]
    assert listing.bindings[0].spec.parameters["properties"]["tonnes"] == {"type": ["number", "null"]}


@pytest.mark.parametrize(
    ("given", "text"), [(None, "a,b"), ("csv", "a,b"), ("ssv", "a b"), ("tsv", "a\tb"), ("pipes", "a|b")]
)
def test_collection_formats(tmp_path, given, text):
    places = ("path", "query", "formData", *["header"] * (given != "tsv"))
    tool = offer(tmp_path, swagger(*(at(p, p, array(TEXT), collectionFormat=given) for p in places), path="/{path}"))
    request = tool.request(**{place: ["a", "b"] for place in places})
    form = request.url.copy_with(query=request.content).params
    assert {
        request.url.path[1:],
        request.url.params["query"],
        form["formData"],
        request.headers.get("header", text),
    } == {text}


def test_arrays_inside_an_array_have_a_format_of_their_own(tmp_path):
    tool = offer(tmp_path, swagger(at("query", "v", array(array(NUMBER)), collectionFormat="pipes")))
    assert tool.request(v=[[1, 2], [3]]).url.params["v"] == "1,2|3"


def test_a_form_with_a_file_is_multipart(tmp_path):
    title, tags = at("formData", "title", TEXT, required=True, maxLength=3), at("formData", "tags", array(TEXT))
    tool = offer(tmp_path, swagger(title, tags, at("formData", "scan", {"type": "file"}), consumes=[FORM]))
    assert parts_of(tool.request(title="T", tags=["a", "b"], scan="x")) == [
        ("title", None, None, b"T"),
        ("tags", None, None, b"a,b"),
        ("scan", "scan", "application/octet-stream", b"x"),
    ]
    assert not tool.takes(title="long") and not tool.takes(scan="x")


@pytest.mark.parametrize(
    ("place", "shared", "own", "sent"),
    [
        ("formData", ["application/json", FORM], None, FORM),
        ("formData", [FORM], [MULTIPART], MULTIPART),
        ("body", ["application/xml", "application/vnd.yard+json"], None, "application/vnd.yard+json"),
        ("body", ["application/xml"], [], "application/json"),
    ],
)
def test_consumes(tmp_path, place, shared, own, sent):
    parameter = at(place, "a", TEXT if place == "formData" else {"schema": record(a=TEXT)})
    tool = offer(tmp_path, swagger(parameter, consumes=shared, operation={} if own is None else {"consumes": own}))
    assert tool.request(a="1").headers["content-type"].partition(";")[0] == sent


@pytest.mark.parametrize(
    ("fields", "server"),
    [
        ({}, "https://127.0.0.1:9"),
        ({"schemes": ["http", "https"], "basePath": "/v1/"}, "https://127.0.0.1:9/v1"),
        ({"schemes": ["https"], "operation": {"schemes": ["http"]}}, "http://127.0.0.1:9"),
        ({"host": None, "basePath": "/v1"}, ""),
    ],
)
def test_the_server(tmp_path, fields, server):
    assert offer(tmp_path, swagger(**fields)).target.route.server == server


def test_a_discriminator_offers_the_subtypes(tmp_path):
    pet = {"$ref": "#/definitions/Pet"}
    definitions = {"Pet": record(kind=TEXT) | {"discriminator": "kind"}, "Cat": {"allOf": [pet, record(lives=NUMBER)]}}
    tool = offer(tmp_path, swagger(at("body", "pet", {"schema": pet}), definitions=definitions))
    assert tool.takes(body={"kind": "Cat", "lives": 9}) and tool.takes(body={"kind": "Pet"})
    assert not tool.takes(body={"kind": "Cat", "lives": "nine"})


def test_a_body_beside_a_form_is_refused(tmp_path):
    with pytest.raises(InputError, match="POST /x: it has a body parameter, and also formData"):
        offer(tmp_path, swagger(at("body", "a", {"schema": TEXT}), at("formData", "b", TEXT)))
