"""The parameters of a tool that brings a JSON Schema of its own, as those of MCP and LangChain do."""

from engine.tools.foreign_schemas import Converter, References, Schema

_OF_ANY_NAME = ("additionalProperties", "unevaluatedProperties", "propertyNames")


def parameters_of(schema: Schema) -> Schema:
    """Raises ValueError. A schema that lists no `properties` takes any argument."""
    kinds = schema.get("type", "object")
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise ValueError("its schema is not that of an object")
    if not isinstance(schema.get("properties") or {}, dict):
        raise ValueError("the `properties` of its schema are not an object")
    parameters = Converter(References(schema)).parameters(schema)
    if "properties" in schema or parameters["properties"]:
        return parameters
    for name, value in schema.items():
        if isinstance(value, dict) and isinstance(value.get("type"), str) and name not in _OF_ANY_NAME:
            raise ValueError(f"its schema has {name[:80]} outside `properties`")
    return {"additionalProperties": True} | parameters
