"""The `template_response` of an API: its reply, with the name of a type in place of each value."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pydantic_core

from engine.core.files import read_records
from engine.toolbench.names import category_folder, identifier, standardize

_VALUES = {"int": 0, "float": 0.0, "bool": False}
_LIST = re.compile(r"list of (\w+) with length \d+")
# Where the API was failing when it was sampled, its template is that of the error.
_ERROR_KEYS = {"message", "messages", "info", "error", "errors", "detail", "status", "code", "success"}
_MAX_DEPTH = 16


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
