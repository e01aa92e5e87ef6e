"""A tool's parameters in a form that OpenAI's API accepts. Calls are still checked against the tool's own schema."""

from typing import Any

Json = dict[str, Any]

_UNIONS = ("anyOf", "oneOf")
_NOT_AT_ROOT = (*_UNIONS, "allOf", "enum", "not", "$ref")
_HOLD_SCHEMAS = (*_UNIONS, "allOf", "items", "prefixItems", "additionalProperties", "not")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def acceptable(schema: Json) -> Json:
    """The root is one object with properties, and every array has items."""
    properties, required = _members(schema, schema, ())
    root = {key: value for key, value in schema.items() if key not in _NOT_AT_ROOT}
    root |= {"type": "object", "properties": properties} | ({"required": required} if required else {})
    return _with_items(root)


def _members(schema: Any, root: Json, followed: tuple[str, ...]) -> tuple[Json, list[str]]:
    """Every property that any part has, and those that are required whichever part applies."""
    if not isinstance(schema, dict):
        return {}, []
    properties, required = dict(schema.get("properties") or {}), list(schema.get("required") or ())
    parts = [_members(part, root, followed) for part in schema.get("allOf") or ()]
    if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
        target = (root.get("$defs") or root.get("definitions") or {}).get(reference.rpartition("/")[2])
        parts.append(_members(target, root, (*followed, reference)))
    for key in _UNIONS:
        if options := [_members(option, root, followed) for option in schema.get(key) or ()]:
            forms: dict[str, list[Any]] = {}
            for name, form in (pair for offered, _ in options for pair in offered.items()):
                known = forms.setdefault(name, [])
                known += [] if form in known else [form]
            merged = {name: found[0] if len(found) == 1 else {"anyOf": found} for name, found in forms.items()}
            parts.append((merged, [name for name in options[0][1] if all(name in needed for _, needed in options)]))
    for offered, needed in parts:
        properties |= {name: form for name, form in offered.items() if name not in properties}
        required += [name for name in needed if name not in required]
    return properties, required


def _with_items(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_with_items, schema))
    if not isinstance(schema, dict):
        return schema
    result = schema | {key: _with_items(schema[key]) for key in _HOLD_SCHEMAS if key in schema}
    for key in _NAME_SCHEMAS:
        if isinstance(schema.get(key), dict):
            result[key] = {name: _with_items(item) for name, item in schema[key].items()}
    kind = schema.get("type")
    return (
        result | {"items": {}}
        if "array" in (kind if isinstance(kind, list) else [kind]) and "items" not in schema
        else result
    )
