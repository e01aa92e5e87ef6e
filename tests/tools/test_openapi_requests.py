"""Requests, byte for byte, where the validator cannot judge. `color` and `formulas` have the standard's own values."""

import json
from urllib.parse import parse_qsl

import pytest

from tests.support.listed import write_json
from tests.support.specs import (
    BINARY,
    FORM,
    MULTIPART,
    NUMBER,
    SERVER,
    TEXT,
    Offered,
    array,
    offer,
    parts_of,
    record,
    ref,
    spec_of,
    spec_with,
)

VALUES = "blue", ["blue", "black", "brown"], {"R": 100, "G": 200, "B": 150}
BYTES = "application/octet-stream"


def with_parameter(folder, place, path="/x", **fields):
    parameter = {"name": "color", "in": place, "schema": {}, **fields}
    return offer(
        folder, spec_of({"parameters": [parameter]}, path="/{color}" if (place, path) == ("path", "/x") else path)
    )


@pytest.mark.parametrize(
    ("place", "style", "explode", "expected"),
    [
        ("path", "matrix", False, ";color=blue ;color=blue,black,brown ;color=R,100,G,200,B,150"),
        ("path", "matrix", True, ";color=blue ;color=blue;color=black;color=brown ;R=100;G=200;B=150"),
        ("path", "label", False, ".blue .blue,black,brown .R,100,G,200,B,150"),
        ("path", "label", True, ".blue .blue.black.brown .R=100.G=200.B=150"),
        ("path", "simple", False, "blue blue,black,brown R,100,G,200,B,150"),
        ("path", "simple", True, "blue blue,black,brown R=100,G=200,B=150"),
        ("query", "form", False, "color=blue color=blue,black,brown color=R,100,G,200,B,150"),
        ("query", "form", True, "color=blue color=blue&color=black&color=brown R=100&G=200&B=150"),
        ("query", "spaceDelimited", False, "color=blue%20black%20brown color=R%20100%20G%20200%20B%20150"),
        ("query", "pipeDelimited", False, "color=blue%7Cblack%7Cbrown color=R%7C100%7CG%7C200%7CB%7C150"),
        ("query", "deepObject", True, "color%5BR%5D=100&color%5BG%5D=200&color%5BB%5D=150"),
    ],
)
def test_the_table_of_styles(tmp_path, place, style, explode, expected):
    tool, start = with_parameter(tmp_path, place, style=style, explode=explode), "/" if place == "path" else "/x?"
    for value, text in zip(reversed(VALUES), reversed(expected.split()), strict=False):
        assert str(tool.request(color=value).url) == SERVER + start + text


@pytest.mark.parametrize(
    ("fields", "value", "expected"),
    [
        ({"allowReserved": True}, "dock/a%20b", "color=dock/a%20b"),
        ({"allowReserved": True}, {"a": "x%2By", "b": "x/y", "c": "x^y"}, "a=x%2By&b=x/y&c=x%5Ey"),
        ({"allowReserved": True}, "5%&key=1#[+]", "color=5%25%26key%3D1%23%5B%2B%5D"),
        ({"allowReserved": True, "explode": False}, ["a,b", "c:d"], "color=a%2Cb,c:d"),
        ({}, {"a": "x+y", "b": "x/y", "c": "x^y"}, "a=x%2By&b=x%2Fy&c=x%5Ey"),
        ({}, {"a": [1, 2], "b": None}, "a=1&a=2"),
        ({"explode": False}, ["a,b", 2.0, True], "color=a%2Cb,2,true"),
        ({"explode": False}, [], ""),
        ({}, "", "color="),
        ({"style": "deepObject"}, {"a": [{"b": 1}]}, "color%5Ba%5D%5B0%5D%5Bb%5D=1"),
        ({"content": {"application/json": {}}}, [], "color=%5B%5D"),
        ({"content": {"text/plain": {}}}, "a b", "color=a%20b"),
    ],
)
def test_queries(tmp_path, fields, value, expected):
    assert with_parameter(tmp_path, "query", **fields).request(color=value).url.query.decode() == expected


def test_a_value_that_would_be_read_as_two_is_refused(tmp_path):
    with pytest.raises(ValueError, match="an item of color cannot hold ' '"):
        with_parameter(tmp_path, "query", style="spaceDelimited").request(color=["sky blue"])
    with pytest.raises(ValueError, match="no `;`"):
        with_parameter(tmp_path, "cookie", content={"text/plain": {}}).request(color="a; session=1")


def test_headers_are_not_escaped(tmp_path):
    assert with_parameter(tmp_path, "header").request(color=['W/"a b"', 1]).headers["color"] == 'W/"a b",1'
    tool = with_parameter(tmp_path, "header", content={"application/json": {}})
    assert json.loads(tool.request(color={"port": "Tromsø"}).headers["color"]) == {"port": "Tromsø"}


def test_an_exploded_object_cannot_replace_a_configured_value(tmp_path):
    listed = [
        {"name": name, "in": place, "schema": {}}
        for name, place in (("q", "query"), ("c", "cookie"), ("sid", "cookie"))
    ]
    write_json(tmp_path / "s.json", spec_of({"parameters": listed}))
    service = {"spec": "s.json", "query": {"key": "ours"}, "headers": {"Cookie": "sid=ours"}}
    tool = Offered(write_json(tmp_path / "c.json", {"openapiServers": {"yard": service}}))
    request = tool.request(q={"key": "theirs", "a": 1}, c={"sid": "theirs", "b": 2})
    assert (request.url.query, request.headers["cookie"]) == (b"a=1&key=ours", "b=2; sid=ours")
    assert list(tool.properties) == ["q", "c"]


@pytest.mark.parametrize("path", ["/a/:color", "/a/{+color}", "/a/{color:[a-z]+}"])
def test_a_path_in_a_routers_spelling(tmp_path, path):
    assert with_parameter(tmp_path, "path", path).request(color="red").url.path == "/a/red"


def test_a_path_parameter_without_a_place_is_named(tmp_path, capsys):
    assert with_parameter(tmp_path, "path", "/a").properties == {}
    assert "cannot be sent: color of POST /a" in capsys.readouterr().err


def test_a_required_header_that_a_model_cannot_set_is_named(tmp_path, capsys):
    required = {"Authorization": True, "Content-Type": True, "Accept": False, "": False, "X-Berth": True}
    listed = [{"name": name, "in": "header", "required": flag} for name, flag in required.items()]
    assert list(offer(tmp_path, spec_of({"parameters": listed})).properties) == ["X-Berth"]
    assert capsys.readouterr().err.endswith("can set: Authorization of POST /x\n")


@pytest.mark.parametrize(
    ("declared", "schema", "value", "sent", "content"),
    [
        ("*/*", BINARY, 'a "b"\n', BYTES, b'a "b"\n'),
        ("*/*", TEXT, "ø", "text/plain", "ø".encode()),
        ("*/*", array(NUMBER), [1], "application/json", b"[1]"),
        ("application/*", {"contentMediaType": "application/pdf"}, "%PDF", "application/pdf", b"%PDF"),
        ("application/*+json", TEXT, "a", "application/json", b'"a"'),
        ("text/*; charset=latin-1", NUMBER, 7, "text/plain; charset=latin-1", b"7"),
        ("application/vnd.yard+json; version=2", array(TEXT), ["a"], None, b'["a"]'),
        ("application/json", BINARY, '{"a":1}', None, b'{"a":1}'),
        ("application/json", {"type": ["string", "null"]}, None, None, b"null"),
        ("text/csv; charset=latin-1", {}, "ø", None, b"\xf8"),
        ("application/x-ndjson", array(record(a=NUMBER)), [{"a": 1}, {"a": 2}], None, b'{"a": 1}\n{"a": 2}\n'),
        ("application/yaml", array(NUMBER), [1], None, b"[1]"),
        ("application/xml", record(a=NUMBER), "<x><a>1</a></x>", None, b"<x><a>1</a></x>"),
        (FORM, TEXT, "a=1", None, b"a=1"),
        (FORM + "; charset=latin-1", {"type": "object"}, {"a": "ø ø"}, None, b"a=%F8%20%F8"),
    ],
)
def test_whole_bodies(tmp_path, declared, schema, value, sent, content):
    request = offer(tmp_path, spec_with(schema, None, declared)).request(body=value)
    assert (request.headers["content-type"], request.content) == (sent or declared, content)


def test_a_body_that_the_model_writes_as_text_shows_its_schema(tmp_path):
    ship = record(id=NUMBER | {"xml": {"attribute": True}})
    shown = offer(tmp_path, spec_with(ref("Ship"), {"Ship": ship}, "application/xml")).properties["body"]
    assert shown["contentSchema"] == ship | {"xml": {"name": "Ship"}}
    assert offer(tmp_path, spec_with(ship)).properties == {"id": NUMBER}


@pytest.mark.parametrize(
    ("content", "chosen"),
    [
        ({"*/*": record(a=TEXT), FORM: record(a=TEXT), "text/plain": TEXT}, FORM),
        ({"application/json": None, FORM: record(a=TEXT)}, FORM),
        ({FORM: record(a=BINARY), MULTIPART: record(a=BINARY)}, MULTIPART),
        ({"application/*+json": record(a=TEXT), MULTIPART: record(a=TEXT), "text/json": record(a=TEXT)}, "text/json"),
    ],
)
def test_the_choice_of_a_media_type(tmp_path, content, chosen):
    spec = spec_of({"requestBody": {"content": {kind: {"schema": schema} for kind, schema in content.items()}}})
    assert offer(tmp_path, spec).request(a="1").headers["content-type"].partition(";")[0] == chosen


def test_an_object_in_a_form_is_json_under_its_own_name(tmp_path):
    schema = record(id=TEXT, address={"type": "object"}, stops=array({"type": "object"}))
    request = offer(tmp_path, spec_with(schema, None, FORM)).request(
        id="1", address={"zip": "9+1"}, stops=[{"a": 1}, {}]
    )
    expected = [("id", "1"), ("address", '{"zip":"9+1"}'), ("stops", '{"a":1}'), ("stops", "{}")]
    assert parse_qsl(request.content.decode()) == expected


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ({"allOf": [ref("File")], "description": "A scan."}, "a"),
        (array(ref("File")), ["a"]),
        ({"anyOf": [array({"allOf": [ref("File")]}), {"type": "null"}]}, ["a"]),
        ({"type": "string", "contentMediaType": BYTES}, "a"),
        (array({}), ["a"]),
    ],
)
@pytest.mark.parametrize("composed", ["allOf", "oneOf"])
def test_a_binary_field_is_a_file_wherever_it_is_declared(tmp_path, field, value, composed):
    tool = offer(
        tmp_path, spec_with({composed: [ref("Form")]}, {"File": BINARY, "Form": record(scan=field)}, MULTIPART)
    )
    request = tool.request(scan=value) if composed == "allOf" else tool.request(body={"scan": value})
    assert parts_of(request) == [("scan", "scan", BYTES, b"a")]


@pytest.mark.parametrize("media_type", [MULTIPART, "multipart/mixed"])
def test_the_types_and_headers_of_parts(tmp_path, media_type):
    schema = record(id=NUMBER, meta=record(a=NUMBER), addresses=array(record(city=TEXT)), image={}, tags=array(TEXT))
    headers = {"X-Rate": {"schema": NUMBER, "required": True}, "X-Kind": {"schema": {"const": "photo"}}}
    encoding = {
        "addresses": {"contentType": "application/xml"},
        "image": {"contentType": "image/png, image/jpeg", "headers": headers},
        "tags": {"explode": False},
    }
    tool = offer(tmp_path, spec_with(schema, None, media_type, encoding=encoding))
    request = tool.request(id=1, meta={"a": 1}, addresses=["<a/>"], image="x", tags=["a b", "c"], **{"image_X-Rate": 5})
    assert parts_of(request) == [
        ("id", None, None, b"1"),
        ("meta", None, "application/json", b'{"a":1}'),
        ("addresses", None, "application/xml", b"<a/>"),
        ("image", "image", "image/png", b"x"),
        ("tags", None, None, b"a b,c"),
    ]
    assert request.headers["content-type"].startswith(f"{media_type}; boundary=")
    assert b"X-Kind: photo\r\nX-Rate: 5\r\n" in request.content


def test_an_optional_body_is_left_out_and_a_required_one_is_not(tmp_path):
    spec = spec_with(record(a=TEXT), None, MULTIPART)
    assert offer(tmp_path, spec).request().content.endswith(b"--\r\n")
    spec["paths"]["/x"]["post"]["requestBody"]["required"] = False
    assert "content-type" not in offer(tmp_path, spec).request().headers
