"""`toolgrove evaluate`: from run folders to a report. Its subcommands are ToolEval's steps, calls and BFCL."""

import datetime
import json
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from functools import partial
from typing import Any

from rich.console import Console

from engine.api import executor_for
from engine.cli.flags import Arguments, add_command, add_flag, flag_values, require_flags, settings_from
from engine.cli.tables import bfcl_table, calls_table, print_results
from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.core.job_folder import JobFolder
from engine.core.options import LOCAL, MODEL, OWN, REMOTE, RUNNING
from engine.core.terminal import note, printable
from engine.evaluation import job
from engine.evaluation.bfcl import BfclSettings, run_bfcl
from engine.evaluation.calls.cases import BUNDLED_CASES, BUNDLED_FUNCTIONS, TODAY, CallCase, read_cases, read_functions
from engine.evaluation.calls.job import contenders, evaluate_calls, write_results
from engine.evaluation.settings import EvaluationSettings
from engine.evaluation.verdict_files import rescore
from engine.execution import ExecutionSettings
from engine.inference.plan import Settings
from engine.inference.tasks import list_tools
from engine.tools.settings import SourceSettings

_DEFAULT = "report"
_CAUSES_SHOWN = 5
_EVALUATOR = "tooleval_gpt-3.5-turbo_default"
_PASS_RATE = {"output": "pass_rate_results", "evaluate_times": 4, "num_thread": 30}
_WIN_RATE = {"output": "preference_results", "evaluate_times": 2, "num_thread": 3}
_SOURCES = tuple(SourceSettings.model_fields)
_SETTINGS = (*Settings.names_in(MODEL, LOCAL, REMOTE, RUNNING), *_SOURCES, "limit", "seed", "max_parallel_calls")


def register(parsers: Any) -> None:
    parser = parsers.add_parser("evaluate", help=(about := "judge and compare runs, and write a report"))
    steps = parser.add_subparsers(required=True, metavar="STEP")
    report = add_command(steps, _DEFAULT, about, _report, EvaluationSettings, repeated=("leaderboard", "price"))
    report.add_argument(
        "runs", nargs="*", metavar="RUN", help="a run, answer files or converted answers; NAME=PATH names it"
    )
    _register_steps(steps)
    _register_calls(steps)
    add_command(steps, "bfcl", "run a model on the Berkeley Function Calling Leaderboard", _bfcl, BfclSettings)
    report.prog, report.usage = parser.prog, "%(prog)s RUN [RUN ...] [FLAG ...]\n       %(prog)s STEP [FLAG ...]"
    report.epilog = f"Steps, each with its own --help: {', '.join(name for name in steps.choices if name != _DEFAULT)}."
    parse = parser.parse_known_args

    def with_default_step(words: Sequence[str], namespace: Any = None) -> Any:
        return parse(words if words and words[0] in steps.choices else [_DEFAULT, *words], namespace)

    parser.parse_known_args = with_default_step


def _report(arguments: Arguments) -> int:
    settings = settings_from(arguments, EvaluationSettings)
    # Whatever an evaluator prints must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        results = job.report(arguments.runs, settings, executor_for(settings))
    return print_results(results, f"{Folder(settings.output).name}/{job.REPORT}", as_json=arguments.json)


def _register_steps(steps: Any) -> None:
    """ToolEval's steps have its flags and its defaults."""
    parser = add_command(
        steps, "convert", "write a folder's answer files as one file of converted answers", _convert, json=False
    )
    add_flag(parser, "answer_dir", "a run, or a folder of answer files", metavar="FOLDER")
    add_flag(parser, "method", "the method in the files' names, or part of it", metavar="TEXT")
    add_flag(parser, "output", "(default: %(default)s)", metavar="FILE", default="converted_answers.json")

    def judging(name: str, about: str, defaults: dict[str, Any]) -> Any:
        names = {"test_ids", "compat", *EvaluationSettings.model_fields.keys() - EvaluationSettings.names_in(OWN)}
        parser = add_command(
            steps, name, about, partial(_judge, defaults), EvaluationSettings, names, defaults=defaults
        )
        add_flag(parser, "converted_answer_path", "the folder of <model>/<subset>.json", metavar="FOLDER")
        add_flag(
            parser, "test_set", "the subsets (default: all that are there)", nargs="+", metavar="SUBSET", default=[]
        )
        add_flag(parser, "save_path", f"(default: {defaults['output']})", dest="output", metavar="FOLDER")
        parser.set_defaults(output_model=None, use_pass_rate=None)
        return parser

    parser = judging("pass-rate", "judge one model's converted answers", _PASS_RATE)
    add_flag(parser, "reference_model", "the model's folder under --converted_answer_path", metavar="NAME")

    parser = judging("win-rate", "compare two models' converted answers", _WIN_RATE)
    add_flag(parser, "reference_model", "(default: %(default)s)", metavar="NAME", default="gpt-4-0613_dfs")
    add_flag(parser, "output_model", "(default: %(default)s)", metavar="NAME", default="toolllama-2-0830-thought")
    about = "take the answers' statuses from --pass_rate_result_path (default: false)"
    add_flag(parser, "use_pass_rate", about, type=str.lower, choices=("true", "false"), nargs="?", const="true")
    add_flag(parser, "pass_rate_result_path", "(default: %(default)s)", metavar="FOLDER", default="pass_rate_results")

    about = "work out the rates in a stored pass-rate, preference or FAC file, offline"
    parser = add_command(steps, "score", about, _score, EvaluationSettings, ["test_ids"], usage="FILE ", config=False)
    parser.add_argument("file", metavar="FILE", help="JSON or CSV, ours or upstream's")


def _judge(defaults: dict[str, Any], arguments: Arguments) -> int:
    require_flags(arguments, "converted_answer_path", "reference_model")
    if arguments.use_pass_rate != "true":
        arguments.pass_rate_result_path = None
    settings = settings_from(arguments, EvaluationSettings)
    if not settings.test_ids:
        raise InputError("--test_ids is needed")
    settings = settings.model_copy(update=defaults | {"evaluator": _EVALUATOR} | settings.given())
    root, models = (
        arguments.converted_answer_path,
        list(filter(None, (arguments.reference_model, arguments.output_model))),
    )
    with redirect_stdout(sys.stderr):
        results = job.judge_converted(root, models, arguments.test_set, settings, executor_for(settings))
    return print_results(results, Folder(settings.output).name, as_json=arguments.json)


def _convert(arguments: Arguments) -> int:
    require_flags(arguments, "answer_dir", "method")
    count = job.convert(arguments.answer_dir, arguments.method, arguments.output)
    note(f"{count} answers: {arguments.output}")
    return 0


def _score(arguments: Arguments) -> int:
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


def _bfcl(arguments: Arguments) -> int:
    settings = settings_from(arguments, BfclSettings)
    with redirect_stdout(sys.stderr):
        done = run_bfcl(settings, executor_for(settings))
    Console(stderr=arguments.json).print(bfcl_table(summary := done.summary()))
    failed = Counter(query.reason for query in done.results.queries if query.outcome == "failed")
    note(*(f"{count} undecided: {cause}" for cause, count in failed.most_common(_CAUSES_SHOWN)))
    note(f"Results: {done.folder}/{job.REPORT}" + ("" if done.ok else " (the same command retries the rest)"))
    if arguments.json:
        print(json.dumps(summary))
    return 0 if done.ok else 1


def _register_calls(steps: Any) -> None:
    about = "check which calls models make for single questions, side by side"
    add = add_command(steps, "calls", about, _calls, Settings, _SETTINGS, defaults={"today": TODAY}).add_argument
    add("--cases", metavar="FILE", help="{question, tool_calls} as JSON or JSON Lines (default: the bundled suite)")
    add("--functions", metavar="FILE", help="the function schemas for your cases")
    add("--models", metavar="FILE", help="a YAML file of names, each with a model's settings; flags are their defaults")
    add("--formats", nargs="+", metavar="FORMAT", default=(), help="run each model in each of these")
    add("--judge", metavar="FILE", help="a YAML file with the settings of a model that judges inexact arguments")
    add("--output", metavar="FOLDER", help="keep every reply, and write calls.json, calls.csv and calls.parquet")


def _calls(arguments: Arguments) -> int:
    given = Settings.stated(flag_values(arguments, Settings), arguments.config)
    today = (shared := Settings.load(given)).today or TODAY
    with redirect_stdout(sys.stderr):
        cases = _cases(arguments, shared, today)[: shared.limit]
    models = contenders(given, arguments.models, arguments.formats)
    judge = Settings.load(shared.given(ExecutionSettings), arguments.judge) if arguments.judge else None
    folder = JobFolder(arguments.output, "--output") if arguments.output else None
    with folder.claimed() if folder else nullcontext(), redirect_stdout(sys.stderr):
        results = evaluate_calls(cases, models, today, executor_for(shared), judge, folder)
        if folder:
            write_results(folder, results)
    summary = results.summary()
    if arguments.json:
        print(json.dumps(summary))
    else:
        Console().print(calls_table(summary["rows"]))
    for row in summary["rows"]:
        for cause, count in row["errors"].items():
            note(f"{row['name']}: {count} undecided: {cause}")
    if folder:
        note(f"Results: {folder.name}")
    return 0 if results.ok else 1


def _cases(arguments: Arguments, settings: Settings, today: datetime.date) -> list[CallCase]:
    sources = [f"--{name}" for name in _SOURCES if getattr(settings, name)]
    if not arguments.cases:
        if arguments.functions or sources or today != TODAY:
            raise InputError("--functions, tools and --today need --cases: the bundled cases have their own")
        return read_cases(BUNDLED_CASES, read_functions(BUNDLED_FUNCTIONS))
    if arguments.functions and sources:
        raise InputError(f"give --functions or {sources[0]}, not both")
    if arguments.functions:
        return read_cases(arguments.cases, read_functions(arguments.functions))
    return read_cases(arguments.cases, [binding.spec for binding in list_tools(settings)[1]])
