"""`toolgrove view`: finished runs in the service's tree view."""

import argparse
from contextlib import suppress
from typing import Any

from pydantic import Field

from engine.cli.flags import add_command
from engine.cli.listening import serve_here
from engine.cli.serve import add_options
from engine.web.options import Address


class _ViewAddress(Address):
    """Another port than the service's, so that both can run."""

    port: int = Field(5001, description="0 takes any free port", ge=0, le=65_535)


def register(commands: Any) -> None:
    about = "look through the trees of a finished run in a browser, or of two side by side"
    parser = add_command(commands, "view", about, run, usage=None)
    parser.add_argument("first", metavar="RUN", help="a run, a folder of answer files or of such folders, or one file")
    parser.add_argument("second", nargs="?", metavar="OTHER", help="a run to show beside it")
    parser.add_argument("--method", help="which answers to take from a folder that holds those of several methods")
    add_options(parser, _ViewAddress)


def run(arguments: argparse.Namespace) -> int:
    address = _ViewAddress.load(vars(arguments))
    from engine.web.finished import Finished
    from engine.web.viewer import build_viewer

    finished = Finished([run for run in (arguments.first, arguments.second) if run is not None], arguments.method)
    with suppress(KeyboardInterrupt):
        serve_here(address.host, address.port, lambda: build_viewer(finished, address))
    return 0
