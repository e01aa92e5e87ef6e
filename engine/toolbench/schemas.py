"""Turn API documents into function schemas, the list of tools, and samples of their replies."""

import re
from collections.abc import Container, Iterable
from contextlib import suppress
from typing import Any

import pydantic_core

from engine.core.files import read_records
from engine.core.tools import Binding, Effect, ToolSpec
from engine.formats.pack import Pack, fill
from engine.toolbench import queries
from engine.toolbench.queries import ApiEntry, Parameter, category_folder, identifier, standardize, unique

SOURCE = "toolbench"
_MAX_DESCRIPTION = 256
_MAX_TOOL_DESCRIPTION = 512
_VALUES = {"int": 0, "float": 0.0, "bool": False}
_LIST = re.compile(r"list of (\w+) with length \d+")
# Where the API was failing when it was sampled, its template is that of the error.
_ERROR_KEYS = {"message", "messages", "info", "error", "errors", "detail", "status", "code", "success"}
_MAX_DEPTH = 16


def bind_api(entry: ApiEntry, pack: Pack, taken: Container[str], *, compat: bool) -> Binding:
    """`taken` holds the function names already offered. The address is category, tool and API.

    With `compat`, numbers are integers and an API without required parameters loses its optional ones.
    """
    tool, api = standardize(entry.tool_name), identifier(entry.api_name)
    name = queries.function_name(api, tool, taken)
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


def address_of(category: str, tool: str, api: str) -> tuple[str, str, str]:
    return category_folder(category), standardize(tool), identifier(api)


def read_samples(query_files: Iterable[str]) -> dict[tuple[str, ...], Any]:
    """By address, a value with the shape of each API's reply. The files have been checked as query files."""
    samples: dict[tuple[str, ...], Any] = {}
    for path in query_files:
        for entry in (entry for query in read_records(path) for entry in query.get("api_list") or ()):
            address = address_of(*(str(entry[key]) for key in ("category_name", "tool_name", "api_name")))
            if address not in samples and (sample := sample_of(entry.get("template_response"))):
                samples[address] = sample
    return samples


def sample_of(template: Any) -> Any:
    """None if the template says nothing. A long one is stored as JSON text that is cut short."""
    if isinstance(template, str):
        with suppress(ValueError):
            template = pydantic_core.from_json(template, allow_partial=True)
    useful = isinstance(template, list) or (isinstance(template, dict) and template.keys() - _ERROR_KEYS)
    return _sample(template, _MAX_DEPTH) if useful else None


def _sample(template: Any, depth: int) -> Any:
    if isinstance(template, dict) and depth:
        return {key: _sample(item, depth - 1) for key, item in template.items() if key != "_list_length"}
    if isinstance(template, list) and depth:
        return [_sample(item, depth - 1) for item in template[:1]]
    name = template if isinstance(template, str) else ""
    listed = _LIST.fullmatch(name)
    return [] if name == "empty list" else _VALUES.get(listed[1] if listed else name, "")
