"""What the commands that serve HTTP share: where they say they are, and how they end."""

import signal
import time
from collections.abc import Callable
from typing import Any

from engine.core.sockets import listen, origin
from engine.core.terminal import note


def serve_here(host: str, port: int, build: Callable[[], Any], route: str = "/", about: str = "") -> None:
    """`build` gives the ASGI app. The port is taken first, so that a busy one is known before a model loads."""
    import uvicorn

    with listen(host, port) as listener:
        server = uvicorn.Server(uvicorn.Config(build(), log_level="warning", timeout_graceful_shutdown=2))
        _announce(origin(host, listener.getsockname()[1]) + route, about)
        server.run([listener])


def wait_at(url: str, about: str = "") -> None:
    """Stay, while Ray serves, until told to stop."""
    _announce(url, about)
    while True:
        time.sleep(3600)


def _announce(url: str, about: str) -> None:
    """From here on, being told to stop is the normal way to end."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    note(f"Serving {url}", *filter(None, [about]))
