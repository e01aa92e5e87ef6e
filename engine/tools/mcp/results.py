"""What the model sees of an MCP result: every fact in it, once."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from mcp import MCPError
from referencing import Registry
from referencing.exceptions import Unresolvable

from engine.core.literals import Json, dump
from engine.core.tools import Code, Observation

_LABELS = ("name", "title", "uri", "mimeType", "description")
_OF_A_RESULT = ("content", "structuredContent", "isError")
_TEXT_TYPE = re.compile(r"text/|application/([\w.-]+\+)?(json|xml|yaml)\b")
_MAX_PROBLEM_LENGTH = 200
# JSON has no NaN, so that becomes text.
_JSON = json.JSONDecoder(parse_constant=str)


def observe(result: Json, output_schema: Json | None = None) -> Observation:
    """Raises ValueError for what is no result."""
    if requests := result.get("inputRequests"):
        asked = "; ".join(map(_question, requests.values() if isinstance(requests, dict) else [requests]))
        return Observation.failure(
            f"The tool stopped to ask for input, which nobody can give: {asked}", Code.TOOL_ERROR
        )
    blocks, data = result.get("content") or [], result.get("structuredContent")
    if result.get("resultType") not in (None, "complete") or result.keys().isdisjoint(_OF_A_RESULT):
        raise ValueError("it holds no content")
    if not (isinstance(blocks, list) and all(isinstance(block, dict) for block in blocks)):
        raise ValueError("its content is not a list of objects")
    parts, rest = _once([part for block in blocks for part in _parts(block)], None if _echoes(data, blocks) else data)
    text, rest = "\n".join(parts), _without_bytes(rest, blocks)
    if result.get("isError"):
        return _observation(text or "The tool failed.", "" if rest is None else _unwrapped(rest), Code.TOOL_ERROR)
    if rest is None:
        response = _as_data(parts)
    else:
        response = {"text": _as_data(parts), "data": _unwrapped(rest)} if text else _unwrapped(rest)
    if output_schema and data is not None and (problem := _misfit(data, output_schema)):
        return _observation(f"The result does not fit the tool's output schema: {problem}", response, Code.BAD_REPLY)
    return _observation("", response, Code.OK)


def error_text(error: MCPError) -> str:
    return error.message + (f" ({dump(error.data)})" if error.data else "") or f"MCP error {error.code}"


def _observation(error: str, response: Any, code: Code) -> Observation:
    return Observation(dump({"error": error, "response": response}), code)


def _question(request: Any) -> str:
    match request:
        case {"params": {"message": str(message)} as params}:
            return f"{message} ({params['url']})" if params.get("url") else message
        case {"method": str(method)}:
            return method
    return dump(request)


def _parts(block: Json) -> Iterator[str]:
    """Whatever is not plain text is named, and followed by any text that it holds."""
    inner = block["resource"] if isinstance(block.get("resource"), dict) else block
    text = inner.get("text")
    if block.get("type") != "text":
        if isinstance(inner.get("blob"), str) and _TEXT_TYPE.match(str(inner.get("mimeType"))):
            with suppress(ValueError):
                text = base64.b64decode(inner["blob"]).decode()
        labels = ", ".join(dict.fromkeys(str(inner[key]) for key in _LABELS if inner.get(key)))
        kind = "binary data" if "blob" in inner and text is None else str(block.get("type")).replace("_", " ")
        yield f"({kind}: {labels})" if labels else f"({kind})"
    if text is not None:
        yield text if isinstance(text, str) else dump(text)


def _echoes(data: Any, blocks: list[Json]) -> bool:
    """Some servers give the blocks again as data, with all the bytes of an image."""
    inner = next(iter(data.values())) if isinstance(data, dict) and len(data) == 1 else data
    return bool(blocks) and _key(_without_nulls(list(_flat(inner)))) == _key(_without_nulls(blocks))


def _without_bytes(data: Any, blocks: list[Json]) -> Any:
    """The data may hold an image of the blocks again, among other facts."""
    text = dump(data)
    for block in blocks:
        match block:
            case {"data": str(encoded)} | {"resource": {"blob": str(encoded)}} if encoded:
                text = text.replace(dump(encoded), '"(binary data)"')
    return _JSON.decode(text)


def _once(parts: list[str], data: Any) -> tuple[list[str], Any]:
    """The texts that say more than the data, and the data, or None if the texts say it all."""
    if data is None or (parts and data in ({}, {"result": None})):
        return parts, None
    readings = [{_key(part), *map(_key, _parsed(part))} for part in parts]
    values = [data, *(data.values() if isinstance(data, dict) else ())]
    known, said = set(map(_key, values)), set().union(*readings)
    # The SDK's servers write each item of a list as a text of its own.
    for items in ({_key(item) for item in _flat(value) if item is not None} for value in values):
        known |= items if items <= said else set()
    kept = []
    for part in (part for part, keys in zip(parts, readings, strict=True) if not keys & known):
        if (value := next(_parsed(part), None)) and _agree(value, data):
            data = data | value
        else:
            kept.append(part)
    return kept, None if any(_quotes(part, data) for part in kept) else data


def _agree(one: Any, other: Any) -> bool:
    shared = one.keys() & other.keys() if isinstance(one, dict) and isinstance(other, dict) else ()
    return bool(shared) and all(_key(one[name]) == _key(other[name]) for name in shared)


def _quotes(text: str, data: Any) -> bool:
    """Whether the data stands in the text as JSON, after other words or in a code fence."""
    with suppress(ValueError, RecursionError):
        if start := re.search(r"[{\[]", text):
            return _key(_JSON.raw_decode(text, start.start())[0]) in (_key(data), _key(_unwrapped(data)))
    return False


def _as_data(parts: list[str]) -> Any:
    """JSON inside text would be escaped twice."""
    values = [value for part in parts if part.lstrip().startswith(("{", "[")) for value in _parsed(part)]
    if not parts or len(values) < len(parts):
        return "\n".join(parts)
    return values if len(values) > 1 else values[0]


def _unwrapped(data: Any) -> Any:
    """The SDK's servers wrap a result that is no object as `{"result": …}`."""
    return data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data


def _parsed(text: str) -> Iterator[Any]:
    with suppress(ValueError, RecursionError):
        yield _JSON.decode(text)


def _key(value: Any) -> str:
    """Equal for equal JSON values: 2 is 2.0, and 1 is not true."""
    return json.dumps(json.loads(dump(value), parse_float=_number, parse_constant=str), sort_keys=True)


def _number(text: str) -> int | float:
    return int(number) if (number := float(text)).is_integer() else number


def _flat(value: Any) -> Iterator[Any]:
    yield from (item for part in value for item in _flat(part)) if isinstance(value, list) else [value]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _misfit(data: Any, schema: Json) -> str:
    """A schema that cannot be read, or that refers to another document, says nothing against the data."""
    with suppress(SchemaError, Unresolvable, re.error, RecursionError, TypeError):
        kind = validator_for(schema, Draft202012Validator)
        kind.check_schema(schema)
        for error in kind(schema, registry=Registry()).iter_errors(data):
            return f"{error.json_path}: {error.message[-_MAX_PROBLEM_LENGTH:]}"
    return ""
