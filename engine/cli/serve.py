"""`toolgrove serve` and `toolgrove view`, and how every command that serves HTTP announces itself and ends."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from engine.cli.flags import Arguments, add_command, add_options, flag_values, settings_from
from engine.cli.output import setup_line
from engine.core.terminal import note
from engine.inference.plan import Settings
from engine.web.options import BATCH_SETTINGS, Address, ServeOptions, listen, origin


def register(commands: Any) -> None:
    about = "serve the agent, the model and the retriever over HTTP, with a page that shows the search"
    parser = add_command(
        commands, "serve", about, _serve, Settings, Settings.model_fields.keys() - BATCH_SETTINGS, json=False
    )
    add_options(parser, ServeOptions)
    about = "look through the trees of a run in a browser, or of two side by side"
    parser = add_command(commands, "view", about, _view, usage="RUN [OTHER] ", json=False)
    parser.add_argument("first", metavar="RUN", help="a run, a folder of runs or of answer files, or one file")
    parser.add_argument("second", nargs="?", metavar="OTHER", help="a run to show beside it")
    parser.add_argument("--method", help="which answers to take from a folder that holds those of several methods")
    add_address(parser, 5001)


def add_address(parser: Any, port: int) -> None:
    """Each command has a port of its own, so that they can run side by side."""
    add_options(parser, Address, defaults={"port": port})
    parser.set_defaults(port=port)


def address_from(arguments: Arguments) -> Address:
    return Address.load(flag_values(arguments, Address))


def _serve(arguments: Arguments) -> int:
    from engine.web.agent import plan_service

    options, settings = ServeOptions.load(flag_values(arguments, ServeOptions)), settings_from(arguments, Settings)
    planned, corpus = plan_service(settings, options)
    about = setup_line(planned.plan.model.format, planned.plan.pack.protocol)
    if settings.local:
        from engine.web.app import local_app

        return serve_here(options, lambda: local_app(planned, corpus), about=about)
    return serve_on_ray(_agent_on_ray(planned, corpus), about)


@contextmanager
def _agent_on_ray(planned: Any, corpus: Any) -> Iterator[str]:
    """Serve is imported only once Ray's other processes are starting."""
    from engine.cluster.session import SERVING, ray_session

    with ray_session(planned.plan.settings.ray_address, planned.plan.model, SERVING) as embedded:
        from engine.cluster.services import served_agent

        with served_agent(planned, corpus, embedded=embedded) as url:
            yield url


def _view(arguments: Arguments) -> int:
    from engine.web.viewer import Finished, build_viewer

    address = address_from(arguments)
    finished = Finished([run for run in (arguments.first, arguments.second) if run is not None], arguments.method)
    return serve_here(address, lambda: build_viewer(finished, address))


def serve_here(address: Address, build: Callable[[], Any], route: str = "/", about: str = "") -> int:
    """`build` gives the ASGI app. The port is taken first, so that a busy one is known before a model loads."""
    import uvicorn

    with suppress(KeyboardInterrupt), listen(address.host, address.port) as listener:
        server = uvicorn.Server(uvicorn.Config(build(), log_level="warning", timeout_graceful_shutdown=2))
        _announce(origin(address.host, listener.getsockname()[1]) + route, about)
        server.run([listener])
    return 0


def serve_on_ray(service: AbstractContextManager[str], about: str = "") -> int:
    with suppress(KeyboardInterrupt), service as url:
        wait_at(url, about)
    return 0


def wait_at(url: str, about: str = "") -> None:
    """Stay, while Ray serves, until told to stop."""
    _announce(url, about)
    while True:
        time.sleep(3600)


def _announce(url: str, about: str) -> None:
    """From here on, being told to stop is the normal way to end."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    note(f"Serving {url}", *filter(None, [about]))
