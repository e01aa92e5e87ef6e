"""`toolgrove doctor`: what this machine or cluster can run, and what is missing."""

import argparse
import json
import os
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from engine.cli.flags import add_command
from engine.core.terminal import printable

_COLOURS = {"ok": "green", "limit": "yellow", "fault": "red"}


def register(commands: Any) -> None:
    about = "say what this machine or cluster can run, and what is missing"
    parser = add_command(commands, "doctor", about, run, usage=None)
    parser.add_argument(
        "--ray_address",
        "--ray-address",
        default=os.environ.get("RAY_ADDRESS"),
        help="examine every node of this cluster; `auto` on one of its nodes (default: $RAY_ADDRESS)",
    )
    parser.add_argument("--storage", metavar="FOLDER", help="check that every node can use this path or URI")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(arguments: argparse.Namespace) -> int:
    from engine.runs.machine import examine, examine_storage

    storage = arguments.storage
    if storage and "://" not in storage:
        storage = os.path.abspath(os.path.expanduser(storage))
    if arguments.ray_address:
        from engine.distributed.survey import survey

        nodes = survey(arguments.ray_address, storage)
    else:
        nodes = {"this machine": examine() + ([examine_storage(storage)] if storage else [])}
    if arguments.json:
        print(json.dumps({name: [asdict(finding) for finding in findings] for name, findings in nodes.items()}))
    else:
        for name, findings in nodes.items():
            table = Table(title=Text(name, "bold"), title_justify="left", show_header=False, box=None)
            for f in findings:
                table.add_row(Text(f.state, _COLOURS[f.state]), f.subject, Text(printable(f.text)))
            Console().print(table)
    return int(any(finding.state == "fault" for findings in nodes.values() for finding in findings))
