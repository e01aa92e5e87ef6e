"""`toolgrove train`: fine-tune a model."""

import argparse
import json
import sys
import typing
from contextlib import redirect_stdout
from typing import Any

from engine.cli.output import printable
from engine.distributed.training import train
from engine.training.settings import TrainSettings, note


def register(commands: Any) -> None:
    about = "fine-tune a model on rows (SFT) or preference pairs (DPO), and export it for infer"
    parser = commands.add_parser("train", help=about, description="F" + about[1:] + ".", usage="%(prog)s [FLAG ...]")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON on stdout")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of settings, such as a recipe; flags override it")
    groups: dict[str, Any] = {}
    for name, field in TrainSettings.model_fields.items():
        title = note(name, "group")
        group = groups[title] = groups.get(title) or parser.add_argument_group(title)
        options = _shape(field.annotation)
        default = " ".join(field.default) if isinstance(field.default, list) else field.default
        shown = "" if default is None or default is False else f" (default: {default})"
        group.add_argument(f"--{name}", help=f"{field.description}{shown}", **options)
        others = {name.replace("_", "-"), name.replace("evaluation_", "eval_")} - {name}
        for spelling in sorted(others):
            group.add_argument(f"--{spelling}", dest=name, help=argparse.SUPPRESS, **options)
    parser.set_defaults(run=run)


def _shape(annotation: Any) -> dict[str, Any]:
    """As with Hugging Face's flags, a switch may stand alone or be followed by True or False."""
    if annotation is bool:
        return {"nargs": "?", "const": True, "metavar": "BOOL"}
    if typing.get_origin(annotation) is list:
        return {"nargs": "+", "metavar": "NAME"}
    if typing.get_origin(annotation) is typing.Literal:
        return {"metavar": "|".join(typing.get_args(annotation))}
    return {"metavar": "N" if {int, float} & {annotation, *typing.get_args(annotation)} else "TEXT"}


def run(arguments: argparse.Namespace) -> int:
    given = {name: value for name, value in vars(arguments).items() if name in TrainSettings.model_fields}
    with redirect_stdout(sys.stderr):
        summary = train(config=arguments.config, **given).summary
    validation = "" if summary["eval_loss"] is None else f", validation loss {summary['eval_loss']:.4f}"
    print(
        f"{summary['steps']} steps in {summary['seconds']:.0f} s: loss {summary['loss']:.4f}{validation}",
        file=sys.stderr,
    )
    print(printable(f"Model: {summary['folder']}"), file=sys.stderr)
    if arguments.json:
        print(json.dumps(summary))
    return 0
