"""`toolgrove serve`: the agent, the model and the retriever over HTTP, with a page."""

import argparse
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin

from engine.cli.flags import add_settings, given_settings
from engine.runs.settings import Settings, load_settings
from engine.web.options import BATCH_SETTINGS, Address, ServeOptions

if TYPE_CHECKING:
    from fastapi import FastAPI


def register(commands: Any) -> None:
    about = "serve the agent, the model and the retriever over HTTP, with a page that shows the search"
    parser = commands.add_parser("serve", help=about, description=f"S{about[1:]}.", usage="%(prog)s [FLAG ...]")
    add_options(parser.add_argument_group("service"), ServeOptions)
    add_settings(parser, [name for name in Settings.model_fields if name not in BATCH_SETTINGS])
    parser.set_defaults(run=run)


def add_options(parser: Any, options: type[Address]) -> None:
    for name, field in options.model_fields.items():
        about = f"{field.description}" + ("" if field.default is None else f" (default: {field.default})")
        parser.add_argument(f"--{name}", help=about, metavar="N" if "int" in str(field.annotation) else "TEXT")
        if "_" in name:
            parser.add_argument(f"--{name.replace('_', '-')}", dest=name, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    options = ServeOptions.load(vars(arguments))
    settings = load_settings(given_settings(arguments), arguments.config)
    from engine.web.plan import plan_service

    planned, corpus = plan_service(settings, options)
    with suppress(KeyboardInterrupt):
        if settings.local:
            from engine.web.app import local_app

            serve_here(options, lambda: local_app(planned, corpus))
        else:
            from engine.distributed.application import served

            with served(planned, corpus) as url:
                _announce(url)
                while True:
                    time.sleep(3600)
    return 0


def serve_here(address: Address, build: "Callable[[], FastAPI]") -> None:
    """The port is taken first, so that a busy one is known before a model loads."""
    import uvicorn

    from engine.runs.virtual import listen

    listener, url = listen(address.host, address.port)
    with listener:
        server = uvicorn.Server(uvicorn.Config(build(), log_level="warning", timeout_graceful_shutdown=2))
        _announce(urljoin(url, "/"))
        server.run([listener])


def _announce(url: str) -> None:
    """From here on, being told to stop is the normal way to end."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"Serving {url}", file=sys.stderr, flush=True)
