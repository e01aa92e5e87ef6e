"""`toolgrove infer`: the main job."""

import argparse
import sys
import tempfile
import uuid
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from rich.console import Console

from engine.api import infer
from engine.cli.flags import add_command, add_settings, given_settings
from engine.cli.output import answer_tree, print_summary
from engine.runs.settings import load_settings


def register(commands: Any) -> None:
    about = "search for an answer to each query, and store one tree for each"
    parser = add_command(commands, "infer", about, run)
    parser.add_argument("--json", action="store_true", help="print the summary as JSON on stdout")
    add_settings(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = load_settings(given_settings(arguments), arguments.config)
    if (settings.task or settings.question) and not settings.output_answer_file:
        folder = Path(tempfile.gettempdir(), f"toolgrove-{uuid.uuid4().hex[:12]}")
        settings = settings.model_copy(update={"output_answer_file": str(folder)})
    # Whatever a tool prints must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        result = infer(config=settings)
    if settings.question and result.ok and not arguments.json:
        Console().print(answer_tree(result.answer(result.records[0].query_id)))
    print_summary(result, as_json=arguments.json)
    return 0 if result.ok else 1
