"""`toolgrove generate` has a model write queries, and `toolgrove preprocess` makes a training file."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, fields
from typing import Any

from engine.api import generate
from engine.cli.flags import Arguments, add_command, flag_values
from engine.cli.output import while_read
from engine.core.terminal import note, printable
from engine.data.preprocess import Item, Summary, preprocess
from engine.data.rows import Pair, Row
from engine.data.settings import GenerationSettings, PreprocessSettings
from engine.data.solutions import Dropped

_ERRORS_SHOWN = 5


def register(commands: Any) -> None:
    about = "have a model write queries for sampled APIs, as training and test files"
    names = GenerationSettings.model_fields.keys() - {"max_parallel_calls", "text_is_answer", "compat"}
    parser = add_command(commands, "generate", about, _generate, GenerationSettings, names)
    parser.epilog = "Here --temperature defaults to 0.8, and --max_new_tokens to 256 for each query plus 256."
    about = "turn searched trees or reference solutions into training rows or preference pairs"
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
    lines = [f"{summary.written:,} {summary.kind} in the {summary.format} format, from {summary.trees:,} trees"]
    for unit, counts in (("trees", summary.dropped_trees), (summary.kind, summary.dropped)):
        lines += [f"{n:,} {unit} dropped: {why} (first: {summary.first[why]})" for why, n in counts.most_common()]
    if settings.compat and not settings.prompt_pack:
        lines.append("Two sentences of the system text are ours; `toolgrove format import` gives ToolBench's.")
    lines.append("A dry run: nothing is written" if settings.dry_run else f"Written: {settings.output_file}")
    note(*lines)
    if as_json:
        print(json.dumps({field.name: getattr(summary, field.name) for field in fields(summary)}))


def _show(item: Item) -> None:
    if isinstance(item, Dropped):
        title, texts = ": ".join(filter(None, (f"dropped {item.place}", item.reason, item.detail))), []
    elif isinstance(item, Row):
        title, texts = f"row {item.id}", [("|", item.reply)]
    elif isinstance(item, Pair):
        title, texts = f"pair {item.id}", [("+", item.chosen), ("-", item.rejected)]
    else:
        title, texts = f"row {item['id']}", [("|", item["conversations"][-1]["value"].removeprefix("\n"))]
    lines = [title, *(f"  {mark} {line}" for mark, text in texts for line in text.split("\n"))]
    print(*map(printable, lines), sep="\n")


def _generate(arguments: Arguments) -> int:
    with redirect_stdout(sys.stderr):
        result = generate(config=arguments.config, **flag_values(arguments, GenerationSettings))
    resumed = f" ({result.resumed:,} from an earlier run)" if result.resumed else ""
    splits = ", ".join(f"{count:,} in {split}.json" for split, count in result.queries.items())
    lines = [
        *result.warnings,
        f"{sum(result.queries.values()):,} queries from {result.samples:,} samples{resumed}"
        + (splits and f": {splits}"),
        *(f"{count:,} queries dropped: {reason}" for reason, count in result.dropped_queries.items()),
        *(f"{count:,} samples dropped: {reason}" for reason, count in result.dropped_samples.items()),
        *[f"{count:,} samples failed: {cause}" for cause, count in result.failed.items()][:_ERRORS_SHOWN],
        f"Results: {result.folder}" + (" (the same command retries the rest)" if result.failed else ""),
    ]
    note(*lines)
    if arguments.json:
        print(json.dumps(asdict(result)))
    return 0 if result.ok else 1
