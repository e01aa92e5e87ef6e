"""`toolgrove doctor`: what this machine or cluster can run, and what is missing."""

import json
import os
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from engine.cli.flags import Arguments, add_command, add_flag
from engine.cluster.doctor import check_node, survey
from engine.core.terminal import printable

_COLOURS = {"ok": "green", "limit": "yellow", "fault": "red"}


def register(commands: Any) -> None:
    parser = add_command(commands, "doctor", "say what this machine or cluster can run, and what is missing", run)
    about = "examine every node of this cluster; `auto` on one of its nodes (default: $RAY_ADDRESS)"
    add_flag(parser, "ray_address", about, default=os.environ.get("RAY_ADDRESS"))
    add_flag(parser, "storage", "check that every node can use this path or URI", metavar="FOLDER")


def run(arguments: Arguments) -> int:
    storage = arguments.storage
    if storage and "://" not in storage:
        storage = os.path.abspath(os.path.expanduser(storage))
    nodes = survey(arguments.ray_address, storage) if arguments.ray_address else {"this machine": check_node(storage)}
    if arguments.json:
        print(json.dumps({name: [asdict(check) for check in checks] for name, checks in nodes.items()}))
    else:
        for name, checks in nodes.items():
            table = Table(title=Text(name, "bold"), title_justify="left", show_header=False, box=None)
            for f in checks:
                table.add_row(Text(f.state, _COLOURS[f.state]), f.subject, Text(printable(f.text)))
            Console().print(table)
    return int(any(check.state == "fault" for checks in nodes.values() for check in checks))
