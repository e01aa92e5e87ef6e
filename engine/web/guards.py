"""What every request passes before a route sees it, and the application that has those guards and the pages' files."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.core.literals import literal_end
from engine.core.version import __version__
from engine.web.options import TOKEN_VARIABLE, Address, is_loopback
from engine.web.replies import Refusal

MAX_BODY_BYTES = 1 << 20
BODY_SECONDS = 30
#: They hold no data and start no work. A browser has to load the page before it can ask for the token.
_PUBLIC = ("/", "/docs", "/openapi.json", "/healthz", "/readyz")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),
]
_OWN = Path(__file__).with_name("static")
_REPORT = Path(__file__).parents[1] / "evaluation" / "page" / "static"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in (*_OWN.iterdir(), *_REPORT.iterdir())}
_PROBLEMS_SHOWN = 5


class Guards:
    """ASGI middleware. It also cancels the work of a client that leaves, and turns any error into a refusal.

    A server without `pages` has nothing public, and takes a body of any declared type, as `curl -d` sends it.
    """

    def __init__(
        self, app: ASGIApp, token: str | None, refuse: Callable[[Exception], Refusal], *, pages: bool = True
    ) -> None:
        self._pages = pages
        self._app = app
        self._token = token
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = route_path(scope) if self._pages else scope["path"]
        started = False

        async def marked(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started, message = True, {**message, "headers": [*message.get("headers", ()), *_HEADERS]}
            await send(message)

        try:
            if not (self._pages and (path in _PUBLIC or path.startswith("/static/"))):
                self._check_caller(scope)
            body = await _read_body(Request(scope, receive), typed=self._pages)
            await self._while_connected(scope, body, receive, marked)
        except ClientDisconnect:
            return None
        except Exception as error:
            if started:
                raise
            await self._refuse(error).response(path)(scope, receive, marked)
        return None

    def _check_caller(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if _from_another_site(headers):
            raise Refusal(403, "requests from another site's page are refused")
        if self._token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            # ToolBench's clients can send no other header.
            offered = [given if scheme.lower() == "bearer" else "", headers.get("toolbench_key", "")]
            if not any(hmac.compare_digest(each.strip().encode(), self._token.encode()) for each in offered):
                message = "this service needs its token, as `Authorization: Bearer TOKEN`"
                raise Refusal(401, message, {"WWW-Authenticate": "Bearer"}, "invalid_api_key")
        # The peer is checked too, since `serve deploy` chooses the address; the name, against DNS rebinding.
        elif not (is_loopback((scope.get("client") or [""])[0]) and is_loopback(_host_name(headers))):
            raise Refusal(403, f"without ${TOKEN_VARIABLE} this service answers only at a loopback address")

    async def _while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})

        async def left() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        work = asyncio.ensure_future(self._app(scope, unread.get, send))
        watch = asyncio.ensure_future(left())
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            watch.cancel()


class Guarded(Response):
    """A server of one POST route, behind the guards. It is an ASGI application, and a reply that Serve can send."""

    def __init__(self, route: str, handle: Callable[[Request], Awaitable[Response]], token: str | None) -> None:
        async def routed(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                if scope["path"].rstrip("/") != route:
                    raise Refusal(404, f"the route is {route}")
                if scope["method"] != "POST":
                    raise Refusal(405, "send a POST", {"Allow": "POST"})
                await (await handle(Request(scope, receive)))(scope, receive, send)

        super().__init__()
        self._app = Guards(routed, token, lambda error: Refusal.of(error, ()), pages=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


def route_path(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")) or "/"


def _from_another_site(headers: Headers) -> bool:
    """A browser sends one of these two with every request that a page makes. Other clients send neither."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


def _host_name(headers: Headers) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{headers.get('host', '')}").hostname or ""
    return ""


async def _read_body(request: Request, *, typed: bool) -> bytes:
    """Empty, or one JSON object within the limits."""
    too_large = Refusal(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and (len(declared) > 18 or int(declared) > MAX_BODY_BYTES):
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive within {BODY_SECONDS} s") from None
    if not body:
        return b""
    # No form can send this type, and no other site's script without a preflight, which is never granted.
    if typed and request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "send the body with `Content-Type: application/json`")
    try:
        text = body.decode("utf-8-sig").strip()
        literal_end(text, 0)
        from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(400, f"the body: {error}") from None
    return text.encode()


def new_site(address: Address, refuse: Callable[[Exception], Refusal], **options: Any) -> FastAPI:
    """FastAPI's own docs pages are off: they load their scripts from a CDN."""
    app = FastAPI(title="Toolgrove", version=__version__, docs_url=None, redoc_url=None, **options)
    app.add_middleware(Guards, token=address.secret, refuse=refuse)

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        raise Refusal(error.status_code, error.detail.lower(), error.headers)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        places = ((".".join(map(str, e["loc"][1:])) or "the body", e["msg"]) for e in error.errors()[:_PROBLEMS_SHOWN])
        raise Refusal(400, "; ".join(f"{place[:200]}: {cause}" for place, cause in places))

    @app.get("/static/{name}", include_in_schema=False)
    async def static(name: str) -> Response:
        if name not in _FILES:
            raise Refusal(404, "not found")
        return _file(name)

    return app


def add_page(app: FastAPI, path: str, name: str) -> None:
    @app.get(path, include_in_schema=False)
    async def page() -> Response:
        return _file(name)


def _file(name: str) -> Response:
    return Response(_FILES[name].read_bytes(), media_type=_TYPES[_FILES[name].suffix])
