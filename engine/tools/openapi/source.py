"""Call the operations of OpenAPI services. Arguments stay values: none can reach another host or path."""

import asyncio
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any
from urllib.parse import quote, unquote

import httpx

from engine.core.concurrency import TryAgain, resending
from engine.core.errors import Outage, one_line, redact
from engine.core.literals import dump, encodable
from engine.core.tools import Code, Observation, Unsent
from engine.core.version import __version__
from engine.tools.openapi.operations import FORM, MULTIPART, SLOT, Route, Slot, is_json
from engine.tools.servers import check_headers, keep_out_of_logs, origin

_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}
SOURCE = "openapi"
MAX_REDIRECTS = 5
_PASSING = (429, 502, 503, 504)
_CODES = {
    **dict.fromkeys((400, 422), Code.BAD_INPUT),
    **dict.fromkeys((401, 403), Code.UNAUTHORIZED),
    408: Code.TIMEOUT,
    429: Code.TOO_MANY_REQUESTS,
}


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


@dataclass(frozen=True, slots=True)
class Target:
    """An operation, with what its service's config adds to each request."""

    route: Route
    headers: dict[str, str] = field(repr=False)
    query: dict[str, str] = field(repr=False)
    slashes: bool


class OpenApiTools:
    """The address of a tool is its service, method and path."""

    def __init__(self, targets: Mapping[tuple[str, ...], Target], secrets: tuple[str, ...], *, max_bytes: int) -> None:
        self._targets = targets
        self._secrets = secrets
        self._max_bytes = max_bytes
        keep_out_of_logs(secrets)
        # A cookie that one search was given must not go out with another's calls.
        self._client = httpx.AsyncClient(
            limits=httpx.Limits(max_connections=None), cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[]))
        )

    def host(self, address: tuple[str, ...]) -> str:
        return httpx.URL(self._targets[address].route.server).netloc.decode()

    async def call(
        self, address: tuple[str, ...], arguments: dict[str, Any], timeout: float, *, reads: bool = False
    ) -> Observation:
        target = self._targets[address]
        try:
            request = build_request(
                target.route, arguments, headers=target.headers, query=target.query, slashes=target.slashes
            )
        except ValueError as error:
            return Observation.failure(encodable(f"Invalid arguments: {error}"), Code.BAD_INPUT)
        request.headers.setdefault("user-agent", f"toolgrove/{__version__}")
        request.headers.setdefault("accept", "application/json, */*;q=0.5")
        request.extensions["timeout"] = httpx.Timeout(None, connect=10).as_dict()
        result = await resending(lambda attempt: self._try(request, target, timeout, reads), reads=reads)
        return replace(result, text=redact(result.text, self._secrets))

    async def _try(self, request: httpx.Request, target: Target, timeout: float, reads: bool) -> Observation:
        """A 303 says that a write is done, whatever becomes of the request for its result."""
        replies: list[httpx.Response] = []

        def done() -> Observation | None:
            if reads or not replies or replies[0].status_code != 303:
                return None
            return Observation(dump({"error": "", "response": f"HTTP 303: done; see {_address(replies[0])}"}))

        try:
            async with asyncio.timeout(timeout):
                result = await self._send(request, target, reads, replies)
        except (httpx.HTTPError, TimeoutError) as error:
            if finished := done():
                return finished
            if isinstance(error, TimeoutError):
                raise
            kind = Unsent if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) and not replies else Outage
            cause = redact(one_line(error), self._secrets)
            raise kind(f"the service at {origin(target.route.server)} did not answer: {cause}") from None
        if result.code != Code.OK and (finished := done()):
            return finished
        if replies[-1].status_code in _PASSING:
            raise TryAgain(result, replies[-1].headers)
        return result

    async def _send(
        self, request: httpx.Request, target: Target, reads: bool, replies: list[httpx.Response]
    ) -> Observation:
        """`replies` gets the reply to each request, as it comes."""
        for _ in range(MAX_REDIRECTS + 1):
            replies.append(reply := await self._client.send(request, stream=True))
            try:
                if reply.next_request is None:
                    return await self._observe(reply)
            finally:
                await reply.aclose()
            # After a 303 the call is over, and what follows only fetches its result.
            same = reply.next_request.method == request.method
            harmless = reply.status_code == 303 or (same and (reads or len(replies) > 1))
            if not (harmless and _is_inside(reply.next_request.url, target)):
                break
            # httpx leaves both out of a redirect, and they may hold the key.
            cookie, request = request.headers.get("cookie"), reply.next_request
            request.headers.update({"cookie": cookie} if cookie else {})
            request.url = request.url.copy_merge_params(target.query) if target.query else request.url
        cause = f"HTTP {reply.status_code}: the redirect to {_address(reply)} was not followed"
        return Observation.failure(cause, Code.BAD_REPLY)

    async def _observe(self, reply: httpx.Response) -> Observation:
        content = bytearray()
        async for chunk in reply.aiter_bytes():
            content += chunk
            if len(content) > self._max_bytes:
                cause = f"HTTP {reply.status_code}: the reply is over the limit of {self._max_bytes} bytes"
                return Observation.failure(cause, Code.BAD_REPLY)
        status, response = reply.status_code, _decoded(bytes(content), reply)
        code = (
            Code.OK if reply.is_success else _CODES.get(status, Code.NOT_WORKING if status >= 500 else Code.TOOL_ERROR)
        )
        error = "" if reply.is_success else f"HTTP {status} {httpx.codes.get_reason_phrase(status)}".strip()
        if reply.is_success and not content:
            response = f"HTTP {status}"
        return Observation(encodable(dump({"error": error, "response": response})), code)

    async def aclose(self) -> None:
        await self._client.aclose()


def _is_inside(url: httpx.URL, target: Target) -> bool:
    server = httpx.URL(target.route.server)
    inside = origin(url) == origin(server) and f"{url.path}/".startswith(server.path.rstrip("/") + "/")
    return inside and not climbs(url.path)


def _address(redirect: httpx.Response) -> str:
    """Where a redirect points, without the parts that may hold a key."""
    url = (redirect.next_request or redirect.request).url
    return origin(url) + url.path


def _decoded(content: bytes, reply: httpx.Response) -> Any:
    media_type = reply.headers.get("content-type", "").partition(";")[0]
    try:
        text = content.decode(reply.encoding or "utf-8").removeprefix("\ufeff")
    except (UnicodeError, LookupError):
        return f"({len(content)} bytes of {media_type or 'binary data'})"
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=str) if is_json(media_type) else text
    return text
