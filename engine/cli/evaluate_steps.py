"""`toolgrove evaluate convert | pass-rate | win-rate | score`: ToolEval's steps, with its flags and files."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from typing import Any

from engine.cli.evaluate_flags import JUDGING, add_flags, given_flags
from engine.cli.evaluate_table import print_results
from engine.cli.flags import add_flag
from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.core.terminal import note, printable
from engine.distributed.evaluation import hosted
from engine.evaluation import commands
from engine.evaluation.rescoring import rescore
from engine.evaluation.settings import EvaluationSettings, load_evaluation

_EVALUATOR = "tooleval_gpt-3.5-turbo_default"
_PASS_RATE = {"output": "pass_rate_results", "evaluate_times": 4, "max_eval_threads": 30}
_WIN_RATE = {"output": "preference_results", "evaluate_times": 2, "max_eval_threads": 3}


def register(steps: Any) -> None:
    def step(name: str, about: str, run: Any) -> argparse.ArgumentParser:
        parser = steps.add_parser(name, description=about, usage="%(prog)s [FLAG ...]")
        parser.set_defaults(run=run)
        return parser

    parser = step("convert", "Write a folder's answer files as one file of converted answers.", _convert)
    add_flag(parser, "answer_dir", "a run, or a folder of answer files", metavar="FOLDER")
    add_flag(parser, "method", "the method in the files' names, or part of it", metavar="TEXT")
    add_flag(parser, "output", "(default: %(default)s)", metavar="FILE", default="converted_answers.json")

    parser = step("pass-rate", "Judge one model's converted answers.", _pass_rate)
    add_flag(parser, "reference_model", "the model's folder under --converted_answer_path", metavar="NAME")
    _add_common(parser, _PASS_RATE)

    parser = step("win-rate", "Compare two models' converted answers.", _win_rate)
    add_flag(parser, "reference_model", "(default: %(default)s)", metavar="NAME", default="gpt-4-0613_dfs")
    add_flag(parser, "output_model", "(default: %(default)s)", metavar="NAME", default="toolllama-2-0830-thought")
    about = "take the answers' statuses from --pass_rate_result_path (default: false)"
    add_flag(parser, "use_pass_rate", about, type=str.lower, choices=("true", "false"), nargs="?", const="true")
    add_flag(parser, "pass_rate_result_path", "(default: %(default)s)", metavar="FOLDER", default="pass_rate_results")
    _add_common(parser, _WIN_RATE)

    parser = step("score", "Work out the rates in a stored pass-rate, preference or FAC file, offline.", _score)
    parser.usage = "%(prog)s FILE [--test_ids FILE] [--json]"
    parser.add_argument("file", metavar="FILE", help="JSON or CSV, ours or upstream's")
    add_flag(parser, "test_ids", "the test set: a file of ids or queries, or a folder of <subset>.json", metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def _add_common(parser: argparse.ArgumentParser, defaults: dict[str, Any]) -> None:
    add_flag(parser, "converted_answer_path", "the folder of <model>/<subset>.json", metavar="FOLDER")
    add_flag(parser, "test_set", "the subsets (default: all that are there)", nargs="+", metavar="SUBSET", default=[])
    add_flag(parser, "save_path", f"(default: {defaults['output']})", dest="output", metavar="FOLDER")
    add_flags(parser, ("test_ids", *JUDGING), defaults)


def _need(arguments: argparse.Namespace, *names: str) -> None:
    """argparse cannot require one of a flag's two spellings."""
    if lacking := [f"--{name}" for name in names if not getattr(arguments, name)]:
        raise InputError(f"{' and '.join(lacking)} {'is' if len(lacking) == 1 else 'are'} needed")


def _settings(arguments: argparse.Namespace, defaults: dict[str, Any]) -> EvaluationSettings:
    settings = load_evaluation(given_flags(arguments), arguments.config)
    if not settings.test_ids:
        raise InputError("--test_ids is needed")
    unset = {name: value for name, value in defaults.items() if name not in settings.model_fields_set}
    return settings.model_copy(update=unset | {"evaluator": settings.evaluator or _EVALUATOR})


def _convert(arguments: argparse.Namespace) -> int:
    _need(arguments, "answer_dir", "method")
    count = commands.convert(arguments.answer_dir, arguments.method, arguments.output)
    note(f"{count} answers: {arguments.output}")
    return 0


def _pass_rate(arguments: argparse.Namespace) -> int:
    _need(arguments, "converted_answer_path", "reference_model")
    settings = _settings(arguments, _PASS_RATE)
    with redirect_stdout(sys.stderr):
        results = commands.pass_rate(
            arguments.converted_answer_path, arguments.reference_model, arguments.test_set, settings, hosted
        )
    return print_results(results, Folder(settings.output).name, as_json=arguments.json)


def _win_rate(arguments: argparse.Namespace) -> int:
    _need(arguments, "converted_answer_path")
    if arguments.use_pass_rate != "true":
        arguments.pass_rate_result_path = None
    settings = _settings(arguments, _WIN_RATE)
    models = (arguments.reference_model, arguments.output_model)
    with redirect_stdout(sys.stderr):
        results = commands.win_rate(arguments.converted_answer_path, *models, arguments.test_set, settings, hosted)
    return print_results(results, Folder(settings.output).name, as_json=arguments.json)


def _score(arguments: argparse.Namespace) -> int:
    scores = rescore(arguments.file, arguments.test_ids)
    for warning in scores["warnings"]:
        note(f"Warning: {warning}")
    if arguments.json:
        print(json.dumps(scores))
        return 0
    for name, value in scores.items():
        if name not in ("toolgrove_score", "warnings") and not name.endswith(("_interval", "_is_floor")):
            ends = scores.get(f"{name}_interval")
            interval = f"  (95%: {ends[0]} to {ends[1]})" if ends else ""
            floor = "≥ " if scores.get(f"{name}_is_floor") else ""
            print(printable(f"{name:<20}{floor}{'unknown' if value is None else value}{interval}"))
    return 0
