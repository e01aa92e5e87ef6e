"""What the service and the viewer share: the guards, and the pages' files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from engine.core.version import __version__
from engine.web.guards import Guards
from engine.web.options import Address
from engine.web.replies import Refusal

_OWN = Path(__file__).with_name("static")
_REPORT = Path(__file__).parents[1] / "evaluation" / "page" / "static"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in (*_OWN.iterdir(), *(_REPORT / n for n in ("page.css", "tree.css", "tree.js")))}
_PROBLEMS_SHOWN = 5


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
