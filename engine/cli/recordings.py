"""`toolgrove tools import` and `toolgrove tools serve`."""

import argparse
import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from engine.cli.flags import add_command, add_flag, add_settings, given_settings
from engine.cli.listening import serve_here, wait_at
from engine.core.folder import Folder
from engine.core.terminal import note
from engine.runs.options import LOCAL, REMOTE
from engine.runs.settings import Settings, load_settings
from engine.toolbench.importing import ADDED, import_replies
from engine.tools.recording.store import Recording
from engine.web.options import TOKEN_VARIABLE, Address

if TYPE_CHECKING:
    from engine.runs.virtual import VirtualPlan

_SERVE_SETTINGS = {
    *("tool_root_dir", "toolbench_key", "tool_timeout", "max_reply_bytes"),
    *("backbone_model", "format", "prompt_pack", "seed", "local", "ray_address", "num_replicas"),
    *(name for name in Settings.model_fields if Settings.note(name, "group") in (LOCAL, REMOTE)),
}
_RECORDING = "the recording's folder: a path, or a URI such as s3://…"


def add_commands(commands: Any) -> None:
    about = "fill a recording from StableToolBench's cache folder, or from answer files"
    parser = add_command(commands, "import", about, _import, usage=None)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a cache folder, an answer file or a folder of them")
    parser.add_argument("--output", required=True, metavar="RECORDING", help=_RECORDING)
    parser.add_argument("--json", action="store_true", help="print the counts as JSON on stdout")

    about = "serve a recording as StableToolBench's POST /virtual"
    parser = add_command(commands, "serve", about, _serve, "RECORDING [FLAG ...]")
    parser.add_argument("recording", metavar="RECORDING", help=_RECORDING)
    parser.add_argument("--host", default="127.0.0.1", help="any address but loopback needs a token (%(default)s)")
    parser.add_argument(
        "--token", help=f"what requests need, as bearer or `toolbench_key` (default: ${TOKEN_VARIABLE})"
    )
    parser.add_argument("--port", type=int, default=8080, help="(default: %(default)s)")
    parser.add_argument("--upstream", metavar="URL", help="a real tool service, asked for what is not recorded")
    parser.add_argument(
        "--simulate", dest="simulates", action="store_true", help="a model writes what is still missing"
    )
    parser.add_argument("--queries", nargs="+", action="extend", metavar="FILE", help="query files with the APIs' docs")
    add_flag(parser, "no_save", "leave the recording as it is", action="store_true")
    add_settings(parser, [name for name in Settings.model_fields if name in _SERVE_SETTINGS])


def _import(arguments: argparse.Namespace) -> int:
    recording = Recording(Folder(arguments.output))
    counts = {ADDED: 0, **import_replies(arguments.paths, recording)}
    note(f"{recording.name}: " + ", ".join(f"{n} {what}" for what, n in counts.items()))
    if arguments.json:
        print(json.dumps(counts))
    return 0


def _serve(arguments: argparse.Namespace) -> int:
    from engine.runs.virtual import plan_virtual

    address = Address.load(vars(arguments))
    settings = load_settings(given_settings(arguments), arguments.config)
    virtual = plan_virtual(
        settings,
        arguments.recording,
        arguments.queries or [],
        simulates=arguments.simulates,
        upstream=arguments.upstream,
        saves=not arguments.no_save,
    )
    with suppress(KeyboardInterrupt):
        (_serve_here if settings.local else _serve_on_ray)(virtual, address)
    return 0


def _serve_on_ray(virtual: "VirtualPlan", address: Address) -> None:
    from engine.distributed.virtual import served

    with served(virtual, address) as url:
        wait_at(url)


def _serve_here(virtual: "VirtualPlan", address: Address) -> None:
    from engine.runs.assembly import build_model
    from engine.toolbench.virtual import ROUTE
    from engine.web.guards import Guarded

    def app() -> Guarded:
        service = virtual.build(build_model(virtual.plan) if virtual.simulates else None)
        return Guarded(ROUTE, service.handle, address.secret)

    serve_here(address.host, address.port, app, ROUTE)
