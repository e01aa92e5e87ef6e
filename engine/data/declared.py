"""The tools that a data set's row declares: as JSON Schema, in xLAM's style, or within its system text."""

import ast
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from engine.core.chat import read_schemas
from engine.core.literals import Json, dump, literal_end, read_literal
from engine.core.tools import FINISH, ToolSpec
from engine.tools.foreign_schemas import Converter
from engine.tools.references import References, is_reference

_MAX_TYPE_LENGTH = 500
_SCHEMA_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_PYTHON_TYPES = {
    **{name: name for name in _SCHEMA_TYPES},
    **dict.fromkeys(("list", "tuple", "set", "sequence", "iterable"), "array"),
    **dict.fromkeys(("dict", "mapping"), "object"),
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "none": "null",
    "callable": "string",
}
_REMARK = re.compile(r",\s*+(?:optional\b|default\b\s*+=?(?P<default>.*))", re.IGNORECASE)
_KEPT_NULLS = ("default", "const", "example", "examples")
_GAP = re.compile(r"(?:[\s,]|\\n)*+")
_SENTENCE_END = re.compile(r"(?<=\n)|(?<=[.!?])(?=[\sA-Z])")
_SPELT_BREAK = re.compile(r"\\n(?=</?tool)|(?<=</tools>)\\n")
_ABOUT_CALLS = re.compile(
    r"</?tool(?:s|_call|_response)>|function.calling AI|call one or more functions|values to plug|\A# Tools\s*\Z"
    r"|\"required\": \[\"name\", \"arguments\"\]|(?:pydantic|json) .{0,40}schema for each"
    r"|\(params_name|return the function call|(?:no|not include any) other text",
    re.IGNORECASE,
)
_GLAIVE = re.compile(r"(.*?) with access to the following functions\. Use them if required -\s*+(?=\{)", re.DOTALL)
_ASKS_FOR_BRACKETS = re.compile(
    r"(?=.*?\[func\w*\(params_name)(.*?)Here is a list of functions in JSON format that you can invoke.\s*+(?=\[)",
    re.DOTALL,
)


def listed(value: Any) -> list[Any]:
    """The items of a list, of one object, or of JSON text that has any number of either. Raises ValueError."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [] if value is None else [value]
    items, start = [], 0
    while (gap := _GAP.match(value, start)) and value.startswith(("[", "{"), start := gap.end()):
        end = literal_end(value, start)
        items += listed(read_literal(value[start:end]))
        start = end
    if value[start:] not in ("", "null"):
        raise ValueError("expected a JSON list")
    return items


def asks_for_brackets(system: str) -> bool:
    """Whether a system text is ToolACE's, which lists the tools and asks for calls such as `[tide(port="Oban")]`."""
    return bool(_ASKS_FOR_BRACKETS.match(system))


def split_system(text: str) -> tuple[str, str]:
    """A system text without its tools and what it says about writing calls, and the text of those tools.

    The model's own format lists the tools again, and may ask for calls in another form. Raises ValueError.
    """
    if found := _GLAIVE.match(text):
        tools, end = text[found.end() :], text.rindex("}") + 1 - found.end()
        return f"{found[1]}.{tools[end:].rstrip()}", tools[:end]
    if found := _ASKS_FOR_BRACKETS.match(text):
        end = literal_end(text, found.end())
        block = found[1], text[found.end() : end], text[end:].removeprefix(".")
    elif tagged := _block(_SPELT_BREAK.sub("\n", text), "tools"):
        block = tagged
    else:
        return text, ""
    before, tools, after = block
    parts = [before, example[0], example[2]] if (example := _block(after, "tool_call")) else [before, after]
    kept = []
    for number, part in enumerate(parts, 1):
        sentences = _SENTENCE_END.split(part.rstrip())
        if number < len(parts) and sentences[-1].endswith(":"):
            sentences.pop()
        kept.append("".join(each for each in sentences if not _ABOUT_CALLS.search(each)).strip())
    return "\n".join(filter(None, kept)), tools


def _block(text: str, tag: str) -> tuple[str, str, str] | None:
    """What is before, in and after the first pair of these tags that holds JSON."""
    if not (found := re.search(rf"<{tag}>{_GAP.pattern}(?=[\[{{])", text)):
        return None
    body, closed, after = text[found.end() :].partition(f"</{tag}>")
    return (text[: found.start()], body, after) if closed else None


def is_padded(value: Any) -> bool:
    """Whether schemas have been through Arrow, which gives each the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return any(item is None or is_padded(item) for key, item in value.items() if key not in _KEPT_NULLS)
    return isinstance(value, list) and any(map(is_padded, value))


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def unpadded(value: Any, schema: Any) -> Any:
    """Undo by the schema what Arrow does to a value: it adds and loses nulls, and makes floats of whole numbers."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [unpadded(item, schema.get("items")) for item in value]
    if isinstance(value, dict) and isinstance(known := schema.get("properties"), dict):
        kept = {key: unpadded(item, known.get(key)) for key, item in value.items() if item is not None or key in known}
        return kept | {
            key: None for key in schema.get("required", ()) if key not in kept and "null" in _types(known.get(key))
        }
    whole = isinstance(value, float) and value.is_integer() and _types(schema) - {"null"} == {"integer"}
    return int(value) if whole else value


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    kind = schema.get("type", [])
    return set([kind] if isinstance(kind, str) else kind).union(*map(_types, schema.get("anyOf", ())))


def read_tool(record: Any) -> ToolSpec:
    """Raises ValueError."""
    return _read_tool(dump(record))


@lru_cache(16_384)
def _read_tool(text: str) -> ToolSpec:
    """Rows share few distinct tools, and checking a schema takes longer than all the rest of a row."""
    record = read_literal(text) if text.startswith("{") else {}
    record = without_nulls(record) if is_padded(record) else record
    function = record["function"] if isinstance(record.get("function"), dict) else record
    parameters: Any = next(
        filter(None, map(function.get, ("parameters", "input_schema", "inputSchema", "arguments"))), {}
    )
    parameters = read_literal(parameters) if isinstance(parameters, str) else parameters
    if isinstance(parameters, dict) and parameters and not isinstance(parameters.get("type"), str):
        parameters = _object(parameters, function.get("required"))
    if function.get("name") == FINISH and "return_type" in parameters.get("properties", ()):
        return ToolSpec(FINISH, str(function.get("description") or ""), parameters)
    try:
        return read_schemas([function | {"parameters": parameters}])[0]
    except ValueError:
        if not isinstance(parameters, dict):
            raise
        return read_schemas([function | {"parameters": _retyped(parameters)}])[0]


def _object(parameters: Json, required: Any) -> Json:
    """The schema for parameters that have no `type`: a schema that lacks it, or xLAM's bare properties."""
    if is_reference(parameters) or any(isinstance(parameters.get(key), list) for key in ("allOf", "anyOf", "oneOf")):
        return Converter(References(parameters)).parameters(parameters)
    inner = parameters.get("properties")
    if isinstance(inner, dict) and all(isinstance(each, dict) for each in inner.values()):
        return {"type": "object", **parameters}
    properties = {name: {"type": each} if isinstance(each, str) else each for name, each in parameters.items()}
    if not isinstance(required, list):
        required = [name for name, each in properties.items() if isinstance(each, dict) and _is_required(each)]
    return _retyped({"type": "object", "properties": properties, "required": required})


def _is_required(parameter: Json) -> bool:
    """xLAM often marks an optional parameter by its default alone."""
    if isinstance(parameter.get("required"), bool):
        return bool(parameter["required"])
    kind = str(parameter.get("type"))
    return not ("default" in parameter or _REMARK.search(kind) or kind.startswith("Optional"))


def _retyped(schema: Any) -> Any:
    """A schema with Python's types, such as `List[int], optional`, and with `required: true`, as JSON Schema."""
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if not (key == "required" and isinstance(value, bool))}
    if isinstance(properties := kept.get("properties"), dict):
        kept["properties"] = {name: _retyped(each) for name, each in properties.items()}
        marked = [name for name, each in properties.items() if isinstance(each, dict) and each.get("required") is True]
        if marked:
            kept["required"] = list(dict.fromkeys([*kept.get("required", ()), *marked]))
    kept |= {key: _retyped(kept[key]) for key in ("items", "additionalProperties") if key in kept}
    if not isinstance(kind := kept.get("type"), str) or kind in _SCHEMA_TYPES:
        return kept
    del kept["type"]
    return _named_type(kind[:_MAX_TYPE_LENGTH]) | kept


def _named_type(text: str) -> Json:
    """The text is parsed, and never run. A type that JSON has no name for allows any value."""
    schema: Json = {}
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        schema = _annotated(ast.parse(_REMARK.split(text)[0].strip(), mode="eval").body)
        for default in filter(None, (found["default"] for found in _REMARK.finditer(text))):
            (schema["default"],) = read_literal(f"[{default}]")
    return schema


def _annotated(node: ast.expr) -> Json:
    options = list(map(_single, _options(node)))
    if not all(options):
        return {}
    options = [each for each in options if each != {"type": "null"}] or options
    if {each["type"] for each in options} == {"integer", "number"}:
        return {"type": "number"}
    return options[0] if len(options) == 1 else {"anyOf": options}


def _options(node: ast.expr) -> Iterator[ast.expr]:
    if isinstance(node, ast.BinOp):
        parts = [node.left, node.right]
    else:
        name, parts = _generic(node)
        parts = parts if name in ("union", "optional") else []
    if not parts:
        yield node
    for part in parts:
        yield from _options(part)


def _single(node: ast.expr) -> Json:
    name, parts = _generic(node)
    schema: Json = {"type": _PYTHON_TYPES[name]} if name in _PYTHON_TYPES else {}
    if schema.get("type") == "array":
        items = [_annotated(part) for part in parts if ast.unparse(part) != "..."]
        if items and items[0] and all(each == items[0] for each in items):
            schema["items"] = items[0]
    return schema


def _generic(node: ast.expr) -> tuple[str, list[ast.expr]]:
    """The name of a type in lower case, and what stands in its brackets."""
    if not isinstance(node, ast.Subscript):
        return ast.unparse(node).rpartition(".")[2].lower(), []
    return _generic(node.value)[0], node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
