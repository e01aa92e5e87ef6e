"""Call the operations of OpenAPI services: send a request, follow what redirects are safe, and read the reply."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpx

from engine.core.concurrency import TryAgain, resending
from engine.core.errors import InputError, Outage, one_line, redact
from engine.core.literals import dump, encodable
from engine.core.tools import Code, Observation, Unsent
from engine.core.version import __version__
from engine.tools.openapi.request import build_request, climbs
from engine.tools.openapi.routes import Route, is_json
from engine.tools.servers import keep_out_of_logs, origin

SOURCE = "openapi"
MAX_REDIRECTS = 5
NO_SERVER = "the spec does not say where the service runs; give its `server` in a config file of openapiServers"
#: The headers of a reply that say where its result is.
_POINTERS = ("Location", "Content-Location", "Operation-Location")
_PASSING = (429, 502, 503, 504)
_CODES = {
    **dict.fromkeys((400, 422), Code.BAD_INPUT),
    **dict.fromkeys((401, 403), Code.UNAUTHORIZED),
    408: Code.TIMEOUT,
    429: Code.TOO_MANY_REQUESTS,
}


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
        if not target.route.server:
            raise InputError(f"{address[0]}: {NO_SERVER}")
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
        pointers = {name: reply.headers[name] for name in _POINTERS if name in reply.headers}
        pointers |= {"Link": f"<{page['url']}>; rel=next"} if (page := reply.links.get("next")) else {}
        if reply.is_success and not content:
            response = "; ".join([f"HTTP {status}", *map(": ".join, pointers.items())])
        elif pointers:
            # Most models are shown only the response, and only the start of a long one.
            response = {"headers": pointers, "body": response}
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
