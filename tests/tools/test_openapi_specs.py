"""Specs as people write them, and the requests that they call for."""

import json

import llguidance
import pytest
from jsonschema import Draft202012Validator

from engine.core.errors import InputError
from engine.formats import grammar
from engine.tools.openapi.listing import list_openapi
from tests.support.harbour import serving, web_service
from tests.support.listed import specs, write_json
from tests.support.specs import ref, spec_with

YAML = """\
openapi: 3.0.3
info: {title: Fleet, version: 1.0}
servers: [{url: "http://127.0.0.1:{port}/v1", variables: {port: {default: 9}}}]
paths:
  /ships/{id}:
    parameters:
      - &flag {name: flag, in: query, schema: {type: string, enum: [NO, on, 12:30, 2024-01-31]}}
      - {name: Host, in: header, schema: {type: string}}
    put:
      operationId: ships.update
      parameters:
        - {<<: *flag, name: origin, required: true}
      requestBody: {$ref: "parts/ship.yaml#/Body"}
      responses: {200: {description: Done}}
    get: {operationId: 查询}
"""
PART = """\
Body:
  required: true
  content:
    application/xml: {}
    application/json: {schema: {$ref: "#/Ship"}}
Ship:
  type: object
  required: [serial, draught]
  properties:
    serial: {type: string, readOnly: true}
    draught: {type: number, minimum: 0, exclusiveMinimum: true, nullable: true, required: true, x-unit: m}
    call: {type: string, pattern: '^(?!X)\\w+$', example: GB}
"""


@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_yaml_with_anchors_and_a_second_file(tmp_path, save):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/ship.yaml").write_text(save(PART))
    (tmp_path / "my fleet.yaml").write_text(save(YAML))
    listing = list_openapi([str(tmp_path / "my fleet.yaml")])
    assert list(specs(listing)) == ["get_ships_id", "ships_update"]
    flag = {"type": "string", "enum": ["NO", "on", "12:30", "2024-01-31"]}
    assert specs(listing)["ships_update"].parameters == {
        "type": "object",
        "properties": {
            "id": {"type": "string"},
            "flag": flag,
            "origin": flag,
            "draught": {"type": ["number", "null"], "exclusiveMinimum": 0},
            "call": {"type": "string", "examples": ["GB"]},
        },
        "required": ["id", "origin", "draught"],
    }
    assert listing.build(max_bytes=1).host(("Fleet", "GET", "/ships/{id}")) == "127.0.0.1:9"


def test_shared_and_cyclic_schemas_stay_small_and_have_a_grammar(tmp_path):
    schemas = {
        f"S{i}": {"type": "object", "properties": {"a": ref(f"S{i + 1}"), "b": ref(f"S{i + 1}")}} for i in range(60)
    }
    schemas["S60"] = {"oneOf": [ref("S0"), {"type": "integer"}]}
    tool = specs(list_openapi([write_json(tmp_path / "s.json", spec_with(ref("S0"), schemas))]))["x"]
    assert len(json.dumps(tool.parameters)) < 10_000
    Draft202012Validator.check_schema(tool.parameters)
    assert not Draft202012Validator(tool.parameters).is_valid({"a": {"b": 1}})
    rules = grammar.GrammarRules(None)
    assert llguidance.LLMatcher.validate_grammar(rules.grammar(rules.json_arguments(tool))) == ""


def test_a_remote_reference_is_not_fetched(tmp_path):
    app = web_service()
    with serving(app) as url:
        path = write_json(tmp_path / "s.json", spec_with({"$ref": f"{url}/openapi.json#/components/schemas/Ship"}))
        with pytest.raises(InputError, match=r"POST /x: .*bundle the spec"):
            list_openapi([path])
    assert app.state.requests == []


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "expected an OpenAPI spec"),
        ('{"openapi": ', "line 1, column 13: not valid JSON"),
        ("a: [\nb: }", "line 2: not valid YAML"),
        ("a: " + "[" * 300, "nested more than 200"),
        (BOMB, "aliases expand"),
        ({"swagger": "1.2"}, "not an OpenAPI spec"),
        ("paths: {}\npaths: {}", "line 2: .* the key 'paths' is given twice"),
        ('{"paths": 1, "paths": 2}', "the key 'paths' is given twice"),
        ({"openapi": "3.1.0"}, "it has 0 operations"),
        ({"openapi": "3.1.0", "paths": [1]}, "not valid OpenAPI"),
        (spec_with(ref("Gone")), "POST /x: .*Gone: there is nothing at that place"),
        (spec_with(ref("A"), {"A": ref("B"), "B": ref("A")}), "leads back to itself"),
        (spec_with({"$ref": "../outside.json"}), "only files under the spec's own folder"),
        ({"openapiServers": {"a": {"spec": "s", "header": {}}}}, "a: header: Extra inputs"),
        ({"openapiServers": {"a": {"spec": "s", "headers": {"K": "${UNSET_KEY}"}}}}, "UNSET_KEY is not set"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_spec_gives_one_line(tmp_path, content, message):
    (tmp_path / "specs").mkdir()
    write_json(tmp_path / "outside.json", {"type": "string"})
    path = tmp_path / "specs/spec"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError, match=message) as refusal:
        list_openapi([str(path)])
    assert str(refusal.value).startswith(str(path))
    assert "\n" not in str(refusal.value)


def test_a_tool_keeps_only_the_nearest_schemas(tmp_path):
    def linked(i):
        return {"type": "object", "properties": {"a": ref(f"S{2 * i % 999}"), "b": ref(f"S{(2 * i + 1) % 999}")}}

    spec = spec_with(ref("S1"), {f"S{i}": linked(i) for i in range(999)})
    parameters = specs(list_openapi([write_json(tmp_path / "s.json", spec)]))["x"].parameters
    assert json.dumps(parameters).count('"object"') == 1 + 64
    assert not Draft202012Validator(parameters).is_valid({"b": {"b": {"b": 1}}})


@pytest.mark.parametrize(
    ("pattern", "kept"), [(r"^[A-Z]{2}\d+$", True), (r"^(?:{a}|b)$", False), (r"\p{L}+", False), (r"(a)\1", False)]
)
def test_a_pattern_stays_if_validator_and_grammar_can_read_it(tmp_path, pattern, kept):
    spec = spec_with({"type": "string", "pattern": pattern})
    body = specs(list_openapi([write_json(tmp_path / "s.json", spec)]))["x"].parameters["properties"]["body"]
    assert ("pattern" in body) == kept
