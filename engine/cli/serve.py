"""`toolgrove serve`: the agent, the model and the retriever over HTTP, with a page."""

import argparse
from contextlib import suppress
from typing import Any

from engine.cli.flags import add_command, add_field, add_settings, given_settings
from engine.cli.listening import serve_here, wait_at
from engine.cli.output import setup_line
from engine.runs.settings import Settings, load_settings
from engine.web.options import BATCH_SETTINGS, Address, ServeOptions


def register(commands: Any) -> None:
    about = "serve the agent, the model and the retriever over HTTP, with a page that shows the search"
    parser = add_command(commands, "serve", about, run)
    add_options(parser.add_argument_group("service"), ServeOptions)
    add_settings(parser, [name for name in Settings.model_fields if name not in BATCH_SETTINGS])


def add_options(parser: Any, options: type[Address]) -> None:
    for name, field in options.model_fields.items():
        add_field(parser, name, field)


def run(arguments: argparse.Namespace) -> int:
    options = ServeOptions.load(vars(arguments))
    settings = load_settings(given_settings(arguments), arguments.config)
    from engine.web.plan import plan_service

    planned, corpus = plan_service(settings, options)
    about = setup_line(planned.plan.format, planned.plan.pack.protocol)
    with suppress(KeyboardInterrupt):
        if settings.local:
            from engine.web.app import local_app

            serve_here(options.host, options.port, lambda: local_app(planned, corpus), about=about)
        else:
            from engine.distributed.application import served

            with served(planned, corpus) as url:
                wait_at(url, about)
    return 0
