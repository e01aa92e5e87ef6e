"""`toolgrove infer` is the main job, and `toolgrove demo` runs it on the bundled tasks."""

import sys
import tempfile
import uuid
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from engine.api import infer
from engine.cli.flags import Arguments, add_command, settings_from
from engine.cli.output import answer_tree, label, print_summary, solved_share
from engine.core.terminal import note
from engine.inference.plan import Settings
from engine.inference.reading import Run
from engine.tasks import demo
from engine.toolbench.queries import read_queries


def register(commands: Any) -> None:
    add_command(commands, "infer", "search for an answer to each query, and store one tree for each", _infer, Settings)
    add_command(
        commands, "demo", "solve the bundled tasks with a small model; takes the flags of infer", _demo, Settings
    )


def _infer(arguments: Arguments) -> int:
    settings = settings_from(arguments, Settings)
    if (settings.task or settings.question) and not settings.output_answer_file:
        folder = Path(tempfile.gettempdir(), f"toolgrove-{uuid.uuid4().hex[:12]}")
        settings = settings.model_copy(update={"output_answer_file": str(folder)})
    # Whatever a tool prints must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        result = infer(config=settings)
    if settings.question and result.ok and not arguments.json:
        Console().print(answer_tree(result.trajectory(result.records[0].query_id)))
    print_summary(result, as_json=arguments.json)
    return 0 if result.ok else 1


def _demo(arguments: Arguments) -> int:
    chosen = settings_from(arguments, Settings)
    values = demo.SETTINGS | chosen.given()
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
        console.print(answer_tree(result.trajectory(shown.query_id)), "")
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
