"""`toolgrove train`: fine-tune a model."""

import argparse
import json
import sys
import typing
from contextlib import redirect_stdout
from typing import Any

from engine.cli.flags import add_command, add_flag, given_values, metavar, with_default
from engine.core.terminal import note
from engine.distributed.training import train
from engine.training.settings import ALIASES, TrainSettings


def register(commands: Any) -> None:
    about = "fine-tune a model on rows (SFT) or preference pairs (DPO), and export it for infer"
    parser = add_command(commands, "train", about, run)
    parser.add_argument("--json", action="store_true", help="print the summary as JSON on stdout")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of settings, such as a recipe; flags override it")
    groups: dict[str, Any] = {}
    for name, field in TrainSettings.model_fields.items():
        title = TrainSettings.note(name, "group")
        group = groups[title] = groups.get(title) or parser.add_argument_group(title)
        aliases = [alias for alias, meant in ALIASES.items() if meant == name]
        help = with_default(str(field.description), field.default)
        add_flag(group, name, help, aliases=aliases, **_shape(field.annotation))


def _shape(annotation: Any) -> dict[str, Any]:
    """As with Hugging Face's flags, a switch may stand alone or be followed by True or False."""
    if annotation is bool:
        return {"nargs": "?", "const": True, "metavar": "BOOL"}
    if typing.get_origin(annotation) is list:
        return {"nargs": "+", "metavar": "NAME"}
    return {"metavar": metavar(annotation)}


def run(arguments: argparse.Namespace) -> int:
    given = given_values(arguments, TrainSettings.model_fields)
    with redirect_stdout(sys.stderr):
        summary = train(config=arguments.config, **given).summary
    validation = "" if summary["eval_loss"] is None else f", validation loss {summary['eval_loss']:.4f}"
    note(f"{summary['steps']} steps in {summary['seconds']:.0f} s: loss {summary['loss']:.4f}{validation}")
    note(f"Model: {summary['folder']}")
    if arguments.json:
        print(json.dumps(summary))
    return 0
