"""A tool's `{error, response}` reply: its status code, and the filtering of its response."""

import json
from pathlib import Path
from typing import Any

from engine.core.errors import InputError
from engine.core.files import read_records
from engine.core.tools import Code, Observation
from engine.toolbench.names import identifier
from engine.toolbench.tool_files import tool_path

_CODES = {
    "Timeout error...": Code.TIMEOUT,
    "API not working error...": Code.NOT_WORKING,
    "Unauthorized error...": Code.UNAUTHORIZED,
    "Unsubscribed error...": Code.UNSUBSCRIBED,
    "Too many requests error...": Code.TOO_MANY_REQUESTS,
    "Rate limit per minute error...": Code.RATE_LIMITED,
    "Message error...": Code.TOOL_ERROR,
    "request invalid, data error": Code.BAD_REPLY,
}
# ToolBench reports these failures as successes.
_CORRECTED_CODES = {
    "Rate limit error...": Code.TOO_MANY_REQUESTS,
    "Gateway error...": Code.NOT_WORKING,
    "Blocked error...": Code.UNAUTHORIZED,
    "Tool input parse error...": Code.BAD_INPUT,
}
_MARKERS = (
    ("API (not working)", "API not working error..."),
    ("Unauthorized", "Unauthorized error..."),
    ("unauthorized", "Unauthorized error..."),
    ("not subscribed", "Unsubscribed error..."),
    ("Too many requests", "Too many requests error..."),
    ("You have exceeded", "Rate limit error..."),
    ("being rate limited", "Rate limit error..."),
    ("Access restricted", "Rate limit error..."),
    ("error in the gateway", "Gateway error..."),
    ("Blocked User", "Blocked error..."),
)
_MESSAGE_KEYS = ("message", "messages", "info", "error", "errors", "detail")
_MAX_BARE_MESSAGE = 300


def observe(reply: dict[str, Any], *, compat: bool, reads: bool = True) -> Observation:
    """Refusals are guessed from words in an API's reply, so they do not show that a write was not done."""
    error = str(reply.get("error") or "")
    codes = _CODES if compat else _CODES | _CORRECTED_CODES
    code = next((code for start, code in codes.items() if error.startswith(start)), Code.OK)
    guessed = code in (Code.UNAUTHORIZED, Code.UNSUBSCRIBED, Code.TOO_MANY_REQUESTS) and not reads
    return Observation(json.dumps(reply), Code.TOOL_ERROR if guessed else code)


def error_in(result: object, *, compat: bool) -> str:
    """The `error` for a result of a direct call.

    ToolBench searches the whole result, so data that mentions an error fails. Without `compat`, only a
    short text or the message fields of an object are searched.
    """
    if compat:
        text, failed = str(result), "error" in str(result)
    elif isinstance(result, dict):
        text = " ".join(str(result[key]) for key in _MESSAGE_KEYS if result.get(key))
        failed = bool(result.get("error") or result.get("errors"))
    else:
        text, failed = (result if isinstance(result, str) and len(result) <= _MAX_BARE_MESSAGE else ""), False
    return next((error for marker, error in _MARKERS if marker in text), "Message error..." if failed else "")


def response_schema(root: str, address: tuple[str, ...]) -> Any:
    """The schema of an API's response, or None. Some tools have no file, and some an empty one."""
    category, tool, api = address
    path = Path(f"{tool_path(root, category, tool)}.json")
    for record in read_records(path) if path.is_file() else ():
        entries = record.get("api_list") if isinstance(record, dict) else None
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise InputError(f"{path}: expected an object with an `api_list` of names and schemas")
        for entry in entries:
            if identifier(str(entry.get("name"))) == api and entry.get("schema"):
                return entry["schema"]
    return None


def keep_known(value: Any, schema: Any) -> Any:
    """Remove, at every level, the keys that the schema lacks."""
    if isinstance(value, dict) and isinstance(schema, dict):
        return {key: keep_known(item, schema[key]) for key, item in value.items() if key in schema}
    if isinstance(value, list) and isinstance(schema, list) and schema:
        return [keep_known(item, schema[0]) for item in value]
    return value
