"""Write a call's arguments into an HTTP request. They stay values: none can reach another host or path."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

import httpx

from engine.core.literals import dump
from engine.tools.openapi.operations import FORM, MULTIPART, SLOT, Route, Slot, is_json
from engine.tools.servers import check_headers

_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}


def build_request(
    route: Route, arguments: dict[str, Any], *, headers: dict[str, str], query: dict[str, str], slashes: bool
) -> httpx.Request:
    """`headers` and `query` come from the config, and win. Raises ValueError, in words for the model."""
    if unknown := [name for name in arguments if name not in route.slots]:
        raise ValueError(f"unknown parameter {', '.join(unknown)}")
    given = [(route.slots[name], value) for name, value in arguments.items()]

    def at(place: str) -> list[tuple[Slot, Any]]:
        # Only a body has a way to say null.
        return [(s, value) for s, value in given if s.place == place and (value is not None or place == "field")]

    path = _path(route.path, {slot.name: (slot, value) for slot, value in at("path")}, slashes)
    pairs = [pair for slot, value in at("query") for pair in _pairs(slot, value) if unquote(pair[0]) not in query]
    pairs += [(_escape(name), _escape(value)) for name, value in query.items()]
    sent = httpx.Headers(check_headers({slot.name: _simple(slot, value, _text) for slot, value in at("header")}))
    sent.update(headers)
    fixed = [sent["cookie"]] if "cookie" in sent else []
    if cookies := [f"{name}={text}" for slot, value in at("cookie") for name, text in _pairs(slot, value)]:
        sent["cookie"] = "; ".join([*cookies, *fixed])

    body = at("body")[0][1] if at("body") else {slot.name: value for slot, value in at("field")}
    content = _content(route, body) if route.media_type and (at("body") or body or route.needs_body) else {}
    if "content" in content:
        sent["content-type"] = route.media_type
    url = route.server + path + (("&" if "?" in path else "?") + _joined(pairs) if pairs else "")
    try:
        return httpx.Request(route.method, url, headers=sent, **content)
    except httpx.InvalidURL:
        raise ValueError("the arguments are too long for a URL") from None


def climbs(path: str) -> bool:
    """Whether a server or proxy might read a part of this path as `.` or `..`, even after decoding it twice."""
    return any(part.partition(";")[0] in (".", "..") for part in re.split(r"[/\\]", unquote(unquote(path))))


def _path(template: str, values: dict[str, tuple[Slot, Any]], slashes: bool) -> str:
    """Many servers decode %2F before they route, so escaping a slash would not keep it inside its segment."""

    def fill(found: re.Match[str]) -> str:
        if found[1] not in values or not (text := _segment(*values[found[1]])):
            raise ValueError(f"{found[1]} is needed, and cannot be empty")
        if not slashes and re.search(r"[/\\]", unquote(unquote(text))):
            raise ValueError(f"{found[1]} cannot hold a slash")
        return text

    path = SLOT.sub(fill, template)
    if climbs(path):
        raise ValueError("a part of the path cannot be `.` or `..`")
    return path


def _segment(slot: Slot, value: Any) -> str:
    if slot.style == "matrix":
        return "".join(f";{name}={text}" for name, text in _pairs(slot, value))
    if slot.style == "label":
        return "." + _simple(slot, value, _escape, "." if slot.explode else ",")
    return _simple(slot, value, _escape)


def _simple(slot: Slot, value: Any, write: Callable[[Any], str], separator: str = ",") -> str:
    if slot.style == "json":
        return write(dump(value))
    if isinstance(value, dict):
        link = "=" if slot.explode else separator
        return separator.join(f"{write(key)}{link}{write(item)}" for key, item in value.items())
    return separator.join(map(write, value)) if isinstance(value, list) else write(value)


def _pairs(slot: Slot, value: Any) -> list[tuple[str, str]]:
    """Escaped names and values, for a query, a form, a cookie or a matrix."""
    if slot.style == "deepObject":
        return _nested(slot.name, value)
    if slot.style != "json" and slot.explode and isinstance(value, dict):
        return [(_escape(key), _escape(item)) for key, item in value.items()]
    if slot.style != "json" and slot.explode and isinstance(value, list):
        return [(_escape(slot.name), _escape(item)) for item in value]
    return [(_escape(slot.name), _simple(slot, value, _escape, _DELIMITERS.get(slot.style, ",")))]


def _nested(name: str, value: Any) -> list[tuple[str, str]]:
    if not isinstance(value, dict | list):
        return [(_escape(name), _escape(value))]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [pair for key, item in items for pair in _nested(f"{name}[{key}]", item)]


def _content(route: Route, body: Any) -> dict[str, Any]:
    if route.media_type not in (FORM, MULTIPART):
        return {"content": (dump(body) if is_json(route.media_type) else _text(body)).encode()}
    if not isinstance(body, dict):
        raise ValueError("the body must be an object")
    styles = {slot.name: slot for slot in route.fields}
    fields = [(styles.get(name, Slot("field", name)), value) for name, value in body.items() if value is not None]
    if route.media_type == FORM:
        return {"content": _joined([pair for slot, value in fields for pair in _pairs(slot, value)]).encode()}
    # An upload is the argument's own text. No file is ever opened.
    return {
        "files": [
            (slot.name, (slot.name if slot.style == "file" else None, _text(item).encode()))
            for slot, value in fields
            for item in (value if isinstance(value, list) else [value])
        ]
    }


def _joined(pairs: list[tuple[str, str]]) -> str:
    return "&".join(f"{name}={text}" for name, text in pairs)


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else dump(value)


def _escape(value: Any) -> str:
    return quote(_text(value), safe="")
