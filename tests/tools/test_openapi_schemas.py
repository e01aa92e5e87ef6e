"""Composed schemas and references, in a spec and in a schema that stands alone, as an MCP tool's does."""

import json

import llguidance
import pytest
from jsonschema import Draft202012Validator

from engine.core.calls import check_arguments
from engine.core.tools import ToolSpec
from engine.formats import grammar
from engine.tools.foreign_schemas import Converter, References
from engine.tools.openapi.yaml_text import load_yaml
from tests.support.specs import NUMBER, TEXT, array, offer, record, ref, spec_of, spec_with

FIXED = {"readOnly": True}


def alone(schema):
    tool = ToolSpec("t", "", Converter(References(schema)).parameters(schema))
    Draft202012Validator.check_schema(tool.parameters)
    rules = grammar.GrammarRules(None)
    assert llguidance.LLMatcher.validate_grammar(rules.grammar(rules.json_arguments(tool))) == ""
    return tool


def test_the_parts_of_an_all_of_mean_one_schema(tmp_path):
    schemas = {
        "Base": record("id", "made", id=TEXT, name=TEXT | {"maxLength": 9}, made=ref("Stamp")),
        "Stamp": TEXT | FIXED,
    }
    parts = [ref("Base"), {"required": ["name", "pin"]}, record(id=FIXED, name={"maxLength": 20, "minLength": 1})]
    parts.append(record(pin=TEXT | {"writeOnly": True}) | {"additionalProperties": False})
    assert offer(tmp_path, spec_with({"allOf": parts}, schemas)).spec.parameters == {
        "type": "object",
        "properties": {"name": TEXT | {"minLength": 1, "maxLength": 9}, "pin": TEXT},
        "required": ["name", "pin"],
    }


def test_properties_beside_a_reference_add_to_it(tmp_path):
    extended = ref("Ship") | record("flag", flag=TEXT)
    for schema, inner in ((extended, lambda x: x), (record(ship=extended), lambda x: x["properties"]["ship"])):
        shown = inner(offer(tmp_path, spec_with(schema, {"Ship": record("name", name=TEXT)})).spec.parameters)
        assert shown == record("name", "flag", name=TEXT, flag=TEXT)


def test_a_reference_under_an_id_may_still_mean_the_spec(tmp_path):
    spec = spec_with(record(v={"$id": "List", "items": ref("A")}), {"A": NUMBER})
    assert offer(tmp_path, spec).properties["v"] == {"items": NUMBER}


def test_read_only_holds_across_a_union(tmp_path):
    for schema in (
        record(id=TEXT | FIXED) | {"oneOf": [record("id", a=TEXT)]},
        {"required": ["id"], "oneOf": [record(id=FIXED)]},
    ):
        assert offer(tmp_path, spec_with(schema)).takes(body={"a": "x"})


def test_a_parameter_is_offered_though_its_schema_is_read_only(tmp_path):
    listed = [{"name": "id", "in": "path", "schema": ref("Id")}, {"name": "q", "in": "query", "schema": TEXT | FIXED}]
    tool = offer(tmp_path, spec_of({"parameters": listed}, {"Id": NUMBER | FIXED}, "/x/{id}"))
    assert tool.request(id=7, q="a").url.raw_path == b"/x/7?q=a"
    assert alone(record("id", id=TEXT | FIXED)).parameters == record("id", id=TEXT)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"maximum": "10", "minimum": "0.5", "exclusiveMinimum": "true"}, {"maximum": 10, "exclusiveMinimum": 0.5}),
        ({"maxLength": "5", "minItems": 1.0, "multipleOf": "2"}, {"maxLength": 5, "minItems": 1, "multipleOf": 2}),
        ({"maximum": "ten", "type": "int"}, {"description": '(type: "int") (maximum: "ten")'}),
        ({"minimum": -(2**63)}, {"description": "(minimum: -9223372036854775808)"}),
        ({"type": "integer", "enum": ["1", 2]}, {"type": "integer", "enum": [1, 2]}),
        ({"type": "string", "enum": [1, True]}, {"type": "string", "enum": ["1", "true"]}),
        ({"allOf": [{"type": "number", "enum": [1, 2, 3]}, {"type": "integer", "const": 2}]}, NUMBER | {"enum": [2]}),
        ({"allOf": [TEXT], "nullable": True}, {"type": ["string", "null"]}),
        ({"allOf": [{"enum": ["a"]}, {"nullable": True}]}, {"anyOf": [{"enum": ["a"]}, {"type": "null"}]}),
        ({"items": [TEXT], "additionalItems": False}, {"prefixItems": [TEXT], "maxItems": 1}),
        ({"default": {"$ref": "a.json"}}, {"default": {"$ref": "a.json"}}),
    ],
)
def test_keywords_as_people_write_them(tmp_path, written, meant):
    assert offer(tmp_path, spec_with(record(v=written))).properties["v"] == meant


@pytest.mark.parametrize(
    ("kept", "named"),
    [
        (TEXT | {"minLength": 112, "maxLength": 1024}, {"pattern": "([0-9a-f]{16})+"}),
        (TEXT | {"format": "date"}, {"pattern": "YYYY-MM"}),
        (TEXT | {"enum": ["now"]}, {"format": "date-time"}),
        (TEXT | {"enum": ["port", "starboard"]}, {"maxLength": 1}),
        (NUMBER, {"minimum": 5, "maximum": 1}),
        (array(TEXT), {"minItems": 2, "maxItems": 1}),
    ],
)
def test_limits_that_no_grammar_holds_together_are_named(kept, named):
    description = " ".join(f"({key}: {json.dumps(value)})" for key, value in named.items())
    tool = alone(record("v", v={"allOf": [kept, named]}))
    assert tool.parameters["properties"]["v"] == kept | {"description": description}


def pets(pet):
    cat, dog = ({"allOf": [ref("Pet"), record(name, **{name: NUMBER})]} for name in ("lives", "tricks"))
    return {"Pet": record("kind", kind=TEXT) | pet, "Cat": cat, "Dog": dog}


@pytest.mark.parametrize("union", [{}, {"oneOf": [ref("Cat"), ref("Dog")]}])
@pytest.mark.parametrize("mapping", [{}, {"cat": "#/components/schemas/Cat", "dog": "Dog"}])
def test_a_discriminator_offers_each_subtype_under_its_tag(tmp_path, union, mapping):
    schemas = pets({"discriminator": {"propertyName": "kind", "mapping": mapping}} | union)
    tool, (cat, dog) = offer(tmp_path, spec_with(ref("Pet"), schemas)), mapping or ("Cat", "Dog")
    assert tool.takes(body={"kind": cat, "lives": 9}) and tool.takes(body={"kind": dog, "tricks": 1})
    assert not tool.takes(body={"kind": dog, "lives": 9}) and not tool.takes(body={"kind": "fish", "lives": 9})
    assert list(offer(tmp_path, spec_with(ref("Cat"), schemas)).properties) == ["kind", "lives"]


def test_a_branch_keeps_the_tag_that_it_lists_itself(tmp_path):
    schema = {"oneOf": [ref("Cat")], "discriminator": {"propertyName": "kind"}}
    tool = offer(tmp_path, spec_with(schema, {"Cat": record(kind={"enum": ["feline"]})}))
    assert tool.takes(body={"kind": "feline"}) and not tool.takes(body={"kind": "Cat"})


NODE = {"allOf": [record(n=NUMBER), record(v={"allOf": [{"$ref": "#/$defs/A"}, record("n")]})]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record(v={"$ref": "#depth"}) | {"$defs": {"A": NUMBER | {"$anchor": "depth"}}}, 1, "a"),
        (record(v={"$ref": "#depth"}) | {"definitions": {"A": NUMBER | {"$id": "#depth"}}}, 1, "a"),
        (record(v={"$ref": "b"}) | {"$id": "https://yard.example/a", "$defs": {"A": NUMBER | {"$id": "b"}}}, 1, "a"),
        (record(v={"$id": "urn:v", "$ref": "#/$defs/A", "$defs": {"A": NUMBER}}) | {"$defs": {"A": TEXT}}, 1, "a"),
        (record(v={"$id": "v", "$ref": "#/$defs/A"}) | {"$defs": {"A": NUMBER}}, 1, "a"),
        (record(v={"$ref": "#/$defs/a~1b%20c"}) | {"$defs": {"a/b c": NUMBER}}, 1, "a"),
        (record(v={"$ref": "#/properties/default"}, default={"$ref": "#/$defs/A"}) | {"$defs": {"A": NUMBER}}, 1, "a"),
        (record(v=array({"$dynamicRef": "#node"})) | {"$dynamicAnchor": "node"}, [{"v": []}], [{"v": 1}]),
        (record(v=record("n") | {"additionalProperties": False}), {"n": 1}, {"n": 1, "m": 1}),
        (record(v={"$ref": "#"}), {"v": {}}, {"v": 1}),
        ({"$ref": "#/$defs/A", "$defs": {"A": NODE}}, {"n": 1, "v": {"n": 2}}, {"n": 1, "v": {}}),
        ({"oneOf": [record("v", v=NUMBER), record("w", w=TEXT)]}, 1, "a"),
        ({"if": record("w"), "then": record(w=TEXT), "else": record(v=NUMBER)}, 1, "a"),
        (record(v={"anyOf": [NUMBER, TEXT], "oneOf": [NUMBER, array(TEXT)]}), 1, "a"),
        (
            record(v={"$ref": "#/$defs/A"})
            | {"$defs": {"A": NUMBER | {"anyOf": [{"allOf": [{"$ref": "#/$defs/A"}]}]}}},
            1,
            "a",
        ),
        ({"type": "object", "additionalProperties": NUMBER}, 1, "a"),
    ],
)
def test_a_schema_that_stands_alone_keeps_its_meaning(schema, good, bad):
    tool = alone(schema)
    assert check_arguments(tool, {"v": good})[1] == ""
    assert check_arguments(tool, {"v": bad})[1] != ""
    assert "v" in tool.parameters["properties"] or schema.get("additionalProperties")


@pytest.mark.parametrize("others", [{"additionalProperties": {}}, {"unevaluatedProperties": {}}, {"required": ["z"]}])
def test_a_schema_may_take_names_that_it_does_not_list(tmp_path, others):
    assert check_arguments(alone(record(a=TEXT) | others), {"z": [1]}) == ({"z": [1]}, "")
    tool = offer(tmp_path, spec_with(record(a=TEXT) | others))
    assert tool.request(**{"body": {"z": 1}} if "body" in tool.properties else {"z": 1}).content == b'{"z": 1}'


def test_many_parameters_all_keep_their_schemas(tmp_path):
    schemas = {f"S{i}": record(depth=ref(f"N{i}")) for i in range(100)} | {f"N{i}": {"const": i} for i in range(100)}
    tool = offer(tmp_path, spec_with(record(**{f"p{i}": ref(f"S{i}") for i in range(100)}), schemas))
    assert tool.properties["p99"] == record(depth={"const": 99})


def test_compositions_that_double_at_each_level_stay_small(tmp_path):
    schemas = {f"S{i}": {"allOf": [ref(f"S{i + 1}"), ref(f"S{i + 1}"), record(a=ref(f"S{i + 1}"))]} for i in range(25)}
    assert len(json.dumps(offer(tmp_path, spec_with(ref("S0"), schemas | {"S25": record()})).spec.parameters)) < 10_000


def test_keywords_keep_the_order_that_stored_runs_have(tmp_path):
    field = {"type": "integer", "description": "Crew.", "minimum": 1, "format": "int32", "enum": [2], "default": 2}
    parameters = offer(tmp_path, spec_with(record(a=dict(reversed(field.items()))))).spec.parameters
    assert repr(parameters) == repr({"required": [], "properties": {"a": field}, "type": "object"})


def test_a_discriminator_may_be_a_number(tmp_path):
    rule = {"propertyName": "kind", "mapping": {"1": "Tug"}}
    tool = offer(tmp_path, spec_with({"oneOf": [ref("Tug")], "discriminator": rule}, {"Tug": record(kind=NUMBER)}))
    assert tool.takes(body={"kind": 1}) and not tool.takes(body={"kind": 2})


@pytest.mark.parametrize("last", [{"z": TEXT}, {"z": {"properties": ref("P0")}}])
def test_properties_that_are_kept_apart_are_shared_and_may_hold_themselves(tmp_path, last):
    schemas = {f"P{i}": {name: {"properties": ref(f"P{i + 1}")} for name in "ab"} for i in range(25)} | {"P25": last}
    assert len(json.dumps(offer(tmp_path, spec_with({"properties": ref("P0")}, schemas)).spec.parameters)) < 9000


@pytest.mark.parametrize(("others", "branch"), [(TEXT, record(n=NUMBER)), (False, {"additionalProperties": NUMBER})])
def test_a_rule_for_other_names_leaves_those_of_a_branch_alone(others, branch):
    tool = alone(record(v={"unevaluatedProperties": others, "oneOf": [branch]}))
    assert check_arguments(tool, {"v": {"n": 1}})[1] == ""


def test_only_the_variables_of_a_server_are_text():
    assert load_yaml("{url: x, variables: {v: {default: 1.10}}}")["variables"] == {"v": {"default": "1.10"}}
    assert load_yaml("variables: {default: {first: 10}}") == {"variables": {"default": {"first": 10}}}
