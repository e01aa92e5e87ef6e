"""Build the request of a call. Arguments stay values: none can reach another host or path."""

import re
import secrets
from email.message import Message
from typing import Any
from urllib.parse import quote, unquote

import httpx

from engine.core.literals import dump
from engine.tools.openapi.routes import JSON, MULTIPART, SLOT, Body, Route, Slot
from engine.tools.openapi.styles import escape, is_given, joined, json_of, pairs, segment, text_of
from engine.tools.servers import check_headers

_Given = list[tuple[Slot, Any]]


def build_request(
    route: Route, arguments: dict[str, Any], *, headers: dict[str, str], query: dict[str, str], slashes: bool
) -> httpx.Request:
    """`headers` and `query` come from the config, and win. Raises ValueError, in words for the model."""
    if unknown := [name for name in arguments if name not in route.slots]:
        raise ValueError(f"unknown parameter {', '.join(unknown)}")
    given = [(route.slots[name], value) for name, value in arguments.items()]

    def at(place: str) -> _Given:
        # Only a body has a way to say null.
        found = [(slot, value) for slot, value in given if slot.place == place]
        return found if place in ("field", "body") else [each for each in found if is_given(*each)]

    path = _path(route.path, {slot.name: (slot, value) for slot, value in at("path")}, slashes)
    asked = [
        pair for slot, value in at("query") for pair in pairs(slot, value, escape) if unquote(pair[0]) not in query
    ]
    asked += [(escape(name), escape(value)) for name, value in query.items()]
    sent = httpx.Headers(_headers(at("header")))
    sent.update(headers)
    if cookies := _cookies(at("cookie"), sent.get("cookie", "")):
        sent["cookie"] = cookies

    content = None
    value = at("body")[0][1] if at("body") else {slot.name: value for slot, value in at("field")}
    if (body := route.body) and (at("body") or value or body.required) and (value is not None or body.style == "json"):
        sent["content-type"], content = _content(body, value, at("part"))
    url = route.server + path + (("&" if "?" in path else "?") + _query(asked) if asked else "")
    try:
        return httpx.Request(route.method, url, headers=sent, content=content)
    except httpx.InvalidURL:
        raise ValueError("the arguments are too long for a URL") from None


def climbs(path: str) -> bool:
    """Whether a server or proxy might read a part of this path as `.` or `..`, even after decoding it twice."""
    return any(part.partition(";")[0] in (".", "..") for part in re.split(r"[/\\]", unquote(unquote(path))))


def cookies_in(header: str) -> dict[str, str]:
    return {each.partition("=")[0].strip(): each.strip() for each in header.split(";") if each.strip()}


def _path(template: str, values: dict[str, tuple[Slot, Any]], slashes: bool) -> str:
    """Many servers decode %2F before they route, so escaping a slash would not keep it inside its segment."""

    def fill(found: re.Match[str]) -> str:
        if found[1] not in values or not (text := segment(*values[found[1]])):
            raise ValueError(f"{found[1]} is needed, and cannot be empty")
        if not slashes and re.search(r"[/\\]", unquote(unquote(text))):
            raise ValueError(f"{found[1]} cannot hold a slash")
        return text

    path = SLOT.sub(fill, template)
    if climbs(path):
        raise ValueError("a part of the path cannot be `.` or `..`")
    return path


def _headers(given: _Given) -> dict[str, str]:
    return check_headers({slot.name: joined(slot, value, str) for slot, value in given})


def _cookies(given: _Given, configured: str) -> str:
    """Plain text, and the style `cookie`, go unescaped."""
    fixed, found = cookies_in(configured), []
    for slot, value in given:
        for name, text in pairs(slot, value, str if slot.style in ("text", "cookie") else escape):
            if not (re.fullmatch(r"[!-:<>-~]+", name) and re.fullmatch(r"[ -:<-~]*", text)):
                raise ValueError(f"the cookie {slot.name} can hold only printable ASCII characters, and no `;`")
            found += [] if unquote(name) in fixed else [f"{name}={text}".strip()]
    return "; ".join([*found, *fixed.values()])


def _content(body: Body, value: Any, part_headers: _Given) -> tuple[str, bytes]:
    """The body's Content-Type, and its bytes."""
    if body.style not in ("form", "multipart"):
        lines = value if body.style == "lines" and isinstance(value, list) else [value]
        text = text_of(value) if body.style == "text" else "\n".join(map(dump, lines)) + "\n" * (body.style == "lines")
        return body.media_type, _encoded(text, body.media_type)
    if not isinstance(value, dict):
        raise ValueError("the body must be an object")
    styles = {slot.name: slot for slot in body.fields}
    fields = [(styles.get(name, Slot("field", name, "content")), item) for name, item in value.items()]
    if body.style == "multipart":
        return _multipart(body, fields, part_headers)
    text = _query([pair for slot, item in fields for pair in _form_pairs(slot, item)])
    if "charset" in body.media_type.lower():
        # The escapes so far are of UTF-8.
        text = re.sub("(%[89A-F][0-9A-F])+", lambda found: quote(_encoded(unquote(found[0]), body.media_type)), text)
    return body.media_type, text.encode()


def _form_pairs(slot: Slot, value: Any) -> list[tuple[str, str]]:
    if slot.style not in ("content", "file"):
        return pairs(slot, value, escape)
    return [(escape(slot.name), escape(text_of(item))) for item in _items(value)]


def _multipart(body: Body, fields: _Given, part_headers: _Given) -> tuple[str, bytes]:
    """An upload is the argument's own text. No file is ever opened."""
    parts: list[tuple[str, Any]] = []
    for slot, value in fields:
        headers = check_headers(dict(slot.headers)) | _headers([e for e in part_headers if e[0].owner == slot.name])
        if slot.style in ("content", "file", "json"):
            found = [(slot.name, item) for item in _items(value)]
        else:
            found = pairs(slot, value, str)
        for name, item in found:
            own = ({"Content-Type": JSON} if isinstance(item, dict | list) else {}) | headers
            text = json_of(item) if slot.style == "json" else text_of(item)
            content = _encoded(text, own.get("Content-Type", body.media_type))
            parts.append((name, (name if slot.style == "file" else None, content, None, own)))
    mark = f"; boundary={(boundary := secrets.token_hex(16))}"
    written = httpx.Request("POST", "/", headers={"content-type": MULTIPART + mark}, files=parts).read()
    return re.sub(r"(?i);\s*boundary=[^;]*", "", body.media_type) + mark, written or f"--{boundary}--\r\n".encode()


def _items(value: Any) -> list[Any]:
    """An array is its field's name, repeated."""
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]


def _encoded(text: str, media_type: str) -> bytes:
    header = Message()
    header["content-type"] = media_type
    charset = header.get_content_charset("utf-8")
    try:
        return text.encode(charset)
    except (UnicodeError, LookupError):
        raise ValueError(f"the body cannot be written in {charset}") from None


def _query(found: list[tuple[str, str]]) -> str:
    return "&".join(f"{name}={text}" for name, text in found)
