"""`toolgrove generate` has a model write queries."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from engine.api import generate
from engine.cli.flags import Arguments, add_command, flag_values
from engine.core.terminal import note
from engine.generation.settings import GenerationSettings

_ERRORS_SHOWN = 5


def register(commands: Any) -> None:
    about = "have a model write queries for your tools, and check them by running them"
    parser = add_command(commands, "generate", about, _generate, GenerationSettings)
    parser.epilog = "The flags of the search and of the tools' calls are for --check."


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
        *[f"{count:,} failed: {cause}" for cause, count in result.failed.items()][:_ERRORS_SHOWN],
        f"Results: {result.folder}" + (" (the same command retries the rest)" if result.failed else ""),
    ]
    note(*lines)
    if arguments.json:
        print(json.dumps(asdict(result)))
    return 0 if result.ok else 1
