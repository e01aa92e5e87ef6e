"""`toolgrove demo`: the main job on the bundled suite, with a small real model and no key."""

import argparse
import tempfile
from typing import Any

from rich.console import Console
from rich.table import Table

from engine.api import infer
from engine.cli.flags import add_command, add_settings, given_settings
from engine.cli.output import answer_tree, label, print_summary, solved_share
from engine.core.terminal import note
from engine.runs.settings import Settings, load_settings
from engine.runs.summary import Run
from engine.tasks.demo import suite
from engine.toolbench.queries import read_queries


def register(commands: Any) -> None:
    about = "solve the bundled tasks with a small model; takes the flags of infer"
    parser = add_command(commands, "demo", about, run)
    parser.add_argument("--json", action="store_true", help="print only the summary, as JSON")
    add_settings(parser)


def run(arguments: argparse.Namespace) -> int:
    chosen = load_settings(given_settings(arguments), arguments.config)
    values = suite.SETTINGS | {name: getattr(chosen, name) for name in chosen.model_fields_set}
    values["output_answer_file"] = chosen.output_answer_file or tempfile.mkdtemp(prefix="toolgrove-demo-")
    settings = Settings(**values)
    note("Solving the demo's tasks. The first run downloads the model.")
    result = infer(config=settings)
    if not arguments.json:
        _show(result, str(settings.input_query_file))
    print_summary(result, as_json=arguments.json)
    return 0 if result.ok else 1


def _show(result: Run, query_file: str) -> None:
    console = Console()
    whole = [record for record in result.records if record.whole]
    if whole:
        shown = max(whole, key=lambda record: (bool(record.solved), record.counts.tool_calls))
        console.print(answer_tree(result.answer(shown.query_id)), "")
    caption = solved_share(result.summary) if result.summary["checked"] else None
    table = Table("Task", "Calls", "Answer", "Expected", "Solved", caption=caption)
    for query, record in zip(read_queries(query_file), result.records, strict=False):
        table.add_row(
            label(query.query),
            str(record.counts.tool_calls),
            label(record.final_answer or f"({record.status})"),
            label(query.expected or ""),
            {True: label("yes", "green"), False: label("no", "red"), None: label("")}[record.solved],
        )
    console.print(table)
