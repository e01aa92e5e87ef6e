"""Turn API documents into the function schemas and the tool list that a model is shown."""

from collections.abc import Container, Iterable
from typing import Any

from engine.core.task import Binding
from engine.core.tools import Effect, ToolSpec
from engine.formats.pack import Pack, fill
from engine.toolbench.names import category_folder, function_name, identifier, standardize, unique
from engine.toolbench.queries import ApiEntry, Parameter

SOURCE = "toolbench"
_MAX_DESCRIPTION = 256
_MAX_TOOL_DESCRIPTION = 512


def bind_api(entry: ApiEntry, pack: Pack, taken: Container[str], *, compat: bool) -> Binding:
    """`taken` holds the function names already offered. The address is category, tool and API.

    With `compat`, numbers are integers and an API without required parameters loses its optional ones.
    """
    tool, api = standardize(entry.tool_name), identifier(entry.api_name)
    name = function_name(api, tool, taken)
    description = fill(pack.function, tool=tool)
    if detail := (entry.api_description or "").strip():
        detail = detail.replace(entry.api_name, name) if entry.api_name else detail
        description += fill(pack.function_detail, description=detail[:_MAX_DESCRIPTION])

    required = entry.required_parameters or []
    optional = (entry.optional_parameters or []) if required or not compat else []
    properties: dict[str, Any] = {}
    renamed = []
    for parameter in (*required, *optional):
        known_as = identifier(parameter.name)
        key = unique(known_as or "parameter", properties)
        properties[key] = _property(parameter, compat)
        if key != known_as:
            renamed.append((key, known_as or parameter.name))
    keys = list(properties)
    parameters = {
        "type": "object",
        "properties": properties,
        "required": keys[: len(required)],
        "optional": keys[len(required) :],
    }
    address = (category_folder(entry.category_name), tool, api)
    return Binding(ToolSpec(name, description, parameters, _effect(entry, compat)), SOURCE, address, tuple(renamed))


def _effect(entry: ApiEntry, compat: bool) -> Effect:
    """ToolBench's search backtracks over any call and undoes none, which is what a remote `WRITE` comes to."""
    if (entry.method or "").strip().upper() in ("GET", "HEAD"):
        return Effect.READ
    return Effect.WRITE if compat else Effect.IRREVERSIBLE


def _property(parameter: Parameter, compat: bool) -> dict[str, Any]:
    if compat:
        kind = {"NUMBER": "integer", "BOOLEAN": "boolean"}.get(parameter.type, "string")
    else:
        kind = parameter.type.strip().lower()
        kind = kind if kind in ("number", "integer", "boolean") else "string"
    schema: dict[str, Any] = {"type": kind, "description": parameter.description[:_MAX_DESCRIPTION]}
    if str(parameter.default) and (compat or parameter.default is not None):
        schema["example_value"] = parameter.default
    return schema


def overview(entries: Iterable[ApiEntry], *, compat: bool) -> str:
    """One numbered line for each distinct tool."""
    tools: dict[str, str] = {}
    for entry in entries:
        text = (entry.tool_description or "")[:_MAX_TOOL_DESCRIPTION].replace("\n", "").strip()
        tools.setdefault(standardize(entry.tool_name), text or ("None" if compat else ""))
    lines = (f"{i}.{tool}: {text}" if text else f"{i}.{tool}" for i, (tool, text) in enumerate(tools.items(), 1))
    return "".join(f"{line}\n" for line in lines)
