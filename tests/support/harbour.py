"""A FastAPI service and an MCP server, both real, and a way to serve either on loopback.

`python harbour.py` runs the MCP server on stdio.
"""

import asyncio
import os
import socket
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import uvicorn
from pydantic import BaseModel

KEY = "harbour-key-0123456789"


class Ship(BaseModel):
    name: str
    tonnes: float | None = None
    tenders: list["Ship"] = []


def web_service():
    """`app.state.requests` keeps the method and target of each request."""
    from fastapi import Cookie, FastAPI, Form, Header, HTTPException, Query, Response, UploadFile
    from fastapi.responses import RedirectResponse, StreamingResponse

    app = FastAPI(title="Harbour", generate_unique_id_function=lambda route: route.name)
    app.state.requests = []

    @app.middleware("http")
    async def note(request, forward):
        app.state.requests.append(f"{request.method} {request.scope['raw_path'].decode()}")
        return await forward(request)

    @app.get("/ports/{port}/tide")
    def tide(port: str, days: Annotated[list[int] | None, Query()] = None):
        """The time of high tide."""
        if port == "Atlantis":
            raise HTTPException(404, "no such port")
        return {"port": port, "days": days, "high": "06:10"}

    @app.post("/ports/{name}/ships")
    def dock(name: str, ship: Ship):
        """Dock a ship."""
        return {"port": name, "ship": ship}

    @app.get("/whoami")
    def whoami(
        response: Response,
        x_key: Annotated[str, Header()] = "",
        x_pilot: Annotated[str, Header()] = "",
        visit: Annotated[str, Cookie()] = "",
        token: str = "",
    ):
        if x_key != KEY:
            raise HTTPException(401)
        response.set_cookie("visit", "earlier")
        return {"key": x_key, "pilot": x_pilot, "visit": visit, "token": token}

    @app.post("/sign")
    def sign(name: Annotated[str, Form()], crew: Annotated[list[str], Form()]):
        return {"name": name, "crew": crew}

    @app.post("/papers")
    async def papers(title: Annotated[str, Form()], scan: UploadFile):
        return {"title": title, "scan": (await scan.read()).decode()}

    @app.get("/detour")
    def detour(to: str):
        return RedirectResponse(to)

    @app.post("/detour")
    def post_detour(to: str, status: int):
        return RedirectResponse(to, status)

    @app.get("/busy")
    def busy():
        return Response(status_code=503, headers={"Retry-After": "0"})

    @app.post("/busy")
    def post_busy():
        return busy()

    @app.get("/endless")
    def endless():
        return StreamingResponse(iter(lambda: b"x" * 4096, None))

    @app.get("/slow")
    async def slow():
        await asyncio.sleep(1)

    return app


def mcp_server():
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import ToolAnnotations

    server = MCPServer("harbour", log_level="CRITICAL")
    reads = server.tool(annotations=ToolAnnotations(read_only_hint=True))

    @reads
    def tide(port: str) -> str:
        """The time of high tide."""
        if port == "Atlantis":
            raise ToolError("no such port")
        return f"high at {port}"

    @server.tool()
    def dock(ship: Ship) -> Ship:
        """Dock a ship."""
        return ship

    @reads
    def about(padding: int = 0) -> dict:
        return {"pid": os.getpid(), "key": os.environ.get("HARBOUR_KEY"), "padding": "x" * padding}

    @reads
    async def wait(seconds: float, block: bool = False, marker: str = "") -> str:
        if marker:
            Path(marker).touch()
        time.sleep(seconds) if block else await asyncio.sleep(seconds)  # noqa: ASYNC251
        return "waited"

    @reads
    def die_once(marker: str) -> str:
        return "alive" if Path(marker).exists() else die(marker)

    @server.tool()
    def die(marker: str) -> str:
        with Path(marker).open("a") as file:
            file.write("x")
        print("the hull is breached", file=sys.stderr, flush=True)
        os._exit(1)

    return server


@contextmanager
def serving(app):
    """Yields the URL of an ASGI app."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=2))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while thread.is_alive() and not server.started:
                time.sleep(0.01)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(10)


if __name__ == "__main__":
    mcp_server().run()
