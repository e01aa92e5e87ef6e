"""`toolgrove preprocess` makes a training file."""

import json
from dataclasses import fields
from typing import Any

from engine.cli.flags import Arguments, add_command, flag_values
from engine.cli.output import while_read
from engine.core.literals import dump
from engine.core.terminal import note, printable
from engine.data.examples import Item
from engine.data.preprocess import preprocess
from engine.data.rows import Pair, Row
from engine.data.settings import PreprocessSettings
from engine.data.solutions import Dropped, Remark
from engine.data.summary import Summary
from engine.tools.settings import SourceSettings


def register(commands: Any) -> None:
    about = "turn runs, reference solutions or a data set into a training file, for train or another trainer"
    add_command(commands, "preprocess", about, _preprocess, PreprocessSettings)


def _preprocess(arguments: Arguments) -> int:
    given = flag_values(arguments, PreprocessSettings)
    settings = PreprocessSettings.load(given, arguments.config)
    shown = settings.dry_run and not arguments.json
    with while_read():
        summary = preprocess(config=arguments.config, watch=_show if shown else None, **given)
        _report(summary, settings, as_json=arguments.json)
    return 0


def _report(summary: Summary, settings: PreprocessSettings, *, as_json: bool) -> None:
    lines = summary.lines()
    if settings.compat and not settings.prompt_pack:
        lines.append("Two sentences of the system text are ours; `toolgrove format import` gives ToolBench's.")
    if not (settings.task or settings.data_path) and any(settings.given(SourceSettings).values()):
        lines.append("A run has recorded its tools, so the sources of tools were not used.")
    lines.append("A dry run: nothing is written" if settings.dry_run else f"Written: {settings.output_file}")
    note(*lines)
    if as_json:
        print(json.dumps({field.name: getattr(summary, field.name) for field in fields(summary)}))


def _show(item: Item) -> None:
    texts: list[tuple[str, str]]
    if isinstance(item, Dropped):
        title, texts = ": ".join(filter(None, (f"dropped {item.place}", item.reason, item.detail))), []
    elif isinstance(item, Remark):
        title, texts = f"note on {item.place}: {item.text}", []
    elif isinstance(item, Row):
        title, texts = f"row {item.id}", [("|", item.reply)]
    elif isinstance(item, Pair):
        title, texts = f"pair {item.id}", [("+", item.chosen), ("-", item.rejected)]
    elif "conversations" in item:
        title, texts = f"row {item['id']}", [("|", item["conversations"][-1]["value"].removeprefix("\n"))]
    else:
        marks = {"messages": "|", "completion": "|", "chosen": "+", "rejected": "-"}
        turns = [(mark, turn) for name, mark in marks.items() for turn in item.get(name, ())]
        title, texts = (
            "record",
            [(mark, dump(t)) for mark, t in turns if t["role"] == "assistant" and "weight" not in t],
        )
    lines = [title, *(f"  {mark} {line}" for mark, text in texts for line in text.split("\n"))]
    print(*map(printable, lines), sep="\n")
