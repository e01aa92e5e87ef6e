"""`--help` shows an example and the flags that most people need. `--help_all` shows every flag."""

import argparse
from typing import Any

_SOURCES = "tools openapi mcp"
_MODEL = "model remote_model base_url"
#: For each command that has many flags, an example, and the flags of its short help.
SHORT = {
    "infer": (
        "--tools tools.py --queries queries.jsonl --model MODEL --output runs/first",
        f"queries question task output limit overwrite method {_MODEL} {_SOURCES} corpus local config json",
    ),
    "demo": ("--local", f"output limit method {_MODEL} local json"),
    "generate": (
        "--openapi spec.yaml --model MODEL --output tasks",
        f"output num_samples queries_per_sample check task {_MODEL} {_SOURCES} tool_root_dir local config json",
    ),
    "preprocess": (
        "--runs runs/first --output rows.jsonl",
        "runs data task output layout model only_passed pairs dry_run config json",
    ),
    "train": (
        "--model MODEL --data rows.jsonl --lora --output models/tuned",
        "model data eval_data output overwrite lora epochs max_steps batch_size learning_rate local config json",
    ),
    "rl": (
        "--task suite.py:SUITE --model MODEL --lora --max_steps 30 --output models/rl",
        f"task queries scorer model output lora max_steps tasks_per_step rollouts {_SOURCES} local config json",
    ),
    "evaluate": (
        "before=runs/before after=runs/after --output report",
        "output reference scorer judge_model judge_path base_url local config json",
    ),
    "evaluate pass-rate": (
        "--converted_answer_path converted --reference_model ours --test_ids ids --judge_model NAME --base_url URL",
        "converted_answer_path reference_model test_ids test_set save_path judge_model judge_path base_url json",
    ),
    "evaluate win-rate": (
        "--converted_answer_path converted --reference_model theirs --output_model ours --test_ids ids",
        "converted_answer_path reference_model output_model test_ids save_path judge_model judge_path base_url json",
    ),
    "evaluate calls": ("--model MODEL", f"cases functions models output limit {_MODEL} {_SOURCES} local json"),
    "evaluate bfcl": (
        "--data bfcl_eval --categories simple_python --model MODEL --output bfcl",
        f"data categories limit output {_MODEL} local config json",
    ),
    "serve": ("--tools tools.py --model MODEL", f"task method {_MODEL} {_SOURCES} host port token local config"),
    "tools list": ("--openapi spec.yaml", f"{_SOURCES} tool_root_dir task effects json"),
    "tools call": ("""get_room '{"name": "Amber"}' --openapi spec.yaml""", f"{_SOURCES} tool_root_dir task json"),
    "tools check": ("--openapi spec.yaml", f"probe {_SOURCES} tool_root_dir task json"),
    "tools serve": ("recording --port 8080", f"upstream simulate {_MODEL} host port token"),
}


class _Help(argparse.Action):
    """`const` says whether to show every flag."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        if short := SHORT.get(parser.prog.partition(" ")[2]):
            example, names = short
            kept = {f"--{name}" for name in (*names.split(), "help", "help_all")}
            for action in parser._actions if not self.const else ():
                if action.option_strings and kept.isdisjoint(action.option_strings):
                    action.help = argparse.SUPPRESS
            parser.usage = f"{parser.usage}\n\nexample: %(prog)s {example}"
        parser.print_help()
        parser.exit()


def add_help(parser: argparse.ArgumentParser) -> None:
    shared: dict[str, Any] = {"action": _Help, "nargs": 0, "default": argparse.SUPPRESS}
    parser.add_argument("-h", "--help", help="show the main flags", **shared)
    parser.add_argument("--help_all", help="show every flag", const=True, **shared)
    parser.add_argument("--help-all", help=argparse.SUPPRESS, const=True, **shared)
