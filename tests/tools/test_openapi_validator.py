"""openapi-core, which shares no code with us, accepts requests built from seeded arguments and reads them back."""

import json
import random
from itertools import product
from urllib.parse import parse_qsl, unquote

import pytest
from jsonschema_path import SchemaPath
from openapi_core import V30RequestUnmarshaller, V31RequestUnmarshaller
from openapi_core.testing import MockRequest

from tests.support.specs import BINARY, FORM, MULTIPART, NUMBER, SERVER, TEXT, array, offer, record, spec_of, spec_with

ROUNDS = 5
FLAT = record("n", "s", n=NUMBER, s=TEXT)
SCHEMAS = {
    "text": TEXT,
    "number": {"type": "number"},
    "flag": {"type": "boolean"},
    "array": array(TEXT),
    "object": FLAT,
}
SCALARS = {name: SCHEMAS[name] for name in ("text", "number", "flag")}
STYLES = [
    *product(["path"], ["simple", "label", "matrix"], [False, True], SCHEMAS),
    *product(["header"], ["simple"], [False, True], SCHEMAS),
    *product(["query", "cookie"], ["form"], [False, True], SCHEMAS),
    *product(["query"], ["spaceDelimited", "pipeDelimited"], [False], ["array", "object"]),
    ("query", "deepObject", True, "object"),
]
AWKWARD = "ab1 \"'&=+%#?:;,|.[]{}~@øß海😀"


def drawn(schema, rng, letters):
    match schema["type"]:
        case "object":
            return {name: drawn(item, rng, letters) for name, item in schema["properties"].items()}
        case "array":
            return [drawn(schema["items"], rng, letters) for _ in range(rng.randint(1, 3))]
        case "string":
            text = "".join(["a", *rng.choices(letters, k=6), "z"])
            return text.encode() if schema is BINARY else text
    return {"integer": rng.randint(-99, 10**12), "number": rng.randint(-99, 99) / 4, "boolean": rng.random() < 0.5}[
        schema["type"]
    ]


def as_arguments(value):
    return json.loads(json.dumps(value, default=bytes.decode))


def reader(spec):
    kind = V31RequestUnmarshaller if spec["openapi"] == "3.1.0" else V30RequestUnmarshaller
    others = {"application/vnd.yard+json": lambda data, **_: json.loads(data)}
    return kind(SchemaPath.from_dict(spec), extra_media_type_deserializers=others).unmarshal


def received(request, style=None, exploded=False):
    """The request as a web framework hands it on.

    openapi-core looks for a label, a matrix or an exploded object under a name of its own, and splits on `%20`.
    """
    query = parse_qsl(request.url.query.decode())
    cookies = [pair for each in request.headers.get("cookie", "").split("; ") for pair in parse_qsl(each)]
    if exploded and style == "form":
        query, cookies = ([("v", "&".join(map("=".join, found)))] for found in (query, cookies))
    if style == "spaceDelimited":
        query = [(name, text.replace(" ", "%20")) for name, text in query]
    last = unquote(request.url.raw_path.decode().rpartition("/")[2])
    return MockRequest(
        SERVER,
        request.method,
        request.url.raw_path.decode().partition("?")[0],
        args=query,
        view_args=dict.fromkeys(("v", ".v", ".v*", ";v", ";v*"), last),
        headers=dict(request.headers),
        cookies=cookies,
        data=request.content,
        content_type=request.headers.get("content-type"),
    )


def check_parameter(folder, parameter, schema, letters):
    place, rng = parameter["in"], random.Random(str(parameter))
    spec = spec_of(
        {"parameters": [{"name": "v", "required": True, **parameter}]}, path="/x" + "/{v}" * (place == "path")
    )
    tool, read = offer(folder, spec), reader(spec)
    letters = [letter for letter in letters if place != "header" or letter.isascii()]
    for value in (drawn(schema, rng, letters) for _ in range(ROUNDS)):
        result = read(
            received(tool.request(v=value), parameter.get("style"), parameter.get("explode") and schema is FLAT)
        )
        assert (result.errors, getattr(result.parameters, place).get("v")) == ([], value)


@pytest.mark.parametrize(("place", "style", "explode", "kind"), STYLES)
def test_every_style(tmp_path, place, style, explode, kind):
    # It splits after it has unescaped, so no item may hold a delimiter of its style.
    own = {"label": ".", "matrix": ";", "form": "&", "spaceDelimited": " %", "pipeDelimited": "|"}.get(style, "")
    letters = [letter for letter in AWKWARD if kind in SCALARS or letter not in own + ",="]
    check_parameter(
        tmp_path, {"in": place, "style": style, "explode": explode, "schema": SCHEMAS[kind]}, SCHEMAS[kind], letters
    )


@pytest.mark.parametrize("place", ["path", "query", "header", "cookie"])
@pytest.mark.parametrize(("media_type", "schema"), [("application/json", record(a=array(FLAT))), ("text/plain", TEXT)])
def test_parameters_with_content(tmp_path, place, media_type, schema):
    # JSON escapes a quote with a backslash, which a path does not take.
    letters = "ab1=:/" if (place, schema) == ("cookie", TEXT) else AWKWARD.replace('"' * (place == "path"), "")
    check_parameter(tmp_path, {"in": place, "content": {media_type: {"schema": schema}}}, schema, letters)


@pytest.mark.parametrize("schema", [TEXT, array(TEXT)])
def test_reserved_characters(tmp_path, schema):
    check_parameter(
        tmp_path, {"in": "query", "allowReserved": True, "schema": schema}, schema, AWKWARD.replace("%", "/")
    )


FIELDS = record(**SCALARS, list=array(TEXT), inner=FLAT)
UPLOADS = record(text=TEXT, list=array(TEXT), inner=FLAT, rows=array(FLAT), scan=BINARY, scans=array(BINARY))
STYLED = {"list": {"style": "pipeDelimited"}, "inner": {"style": "deepObject", "explode": True}}


@pytest.mark.parametrize(
    ("media_type", "schema", "encoding"),
    [
        ("application/json", FIELDS, {}),
        ("application/json", array(FLAT), {}),
        ("application/vnd.yard+json; version=2", FIELDS, {}),
        ("text/plain", TEXT, {}),
        ("text/plain; charset=utf-16", TEXT, {}),
        ("application/octet-stream", BINARY, {}),
        ("*/*", BINARY, {}),
        ("image/*", BINARY, {}),
        (FORM, FIELDS, {"inner": {"headers": {}}}),
        (FORM, FIELDS, {"inner": {"contentType": "application/json"}, "list": {"contentType": "application/json"}}),
        (FORM, FIELDS, {"inner": {"explode": False}, "list": {"explode": False}}),
        (FORM, FIELDS, STYLED),
        (MULTIPART, UPLOADS, {}),
        (MULTIPART, UPLOADS, {"scan": {"contentType": "image/png"}, "text": {"contentType": "application/json"}}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_every_media_type(tmp_path, media_type, schema, encoding):
    # It reads bytes only under 3.0.
    version = "3.0.3" if "binary" in str(schema) else "3.1.0"
    spec, rng = spec_with(schema, None, media_type, version, encoding=encoding), random.Random(media_type)
    tool, read = offer(tmp_path, spec), reader(spec)
    letters = AWKWARD.replace(",", "").replace("|", "") if media_type == FORM else AWKWARD + "/\\"
    for value in (drawn(schema, rng, letters) for _ in range(ROUNDS)):
        result = read(received(tool.request(**as_arguments(value if "properties" in schema else {"body": value}))))
        assert (result.errors, result.body) == ([], value)


def test_the_validator_refuses_another_style(tmp_path):
    def spec(**style):
        return spec_of({"parameters": [{"name": "v", "in": "query", "schema": array(NUMBER), **style}]})

    assert reader(spec())(received(offer(tmp_path, spec(explode=False)).request(v=[1, 2]))).errors
