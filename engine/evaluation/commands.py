"""The whole evaluation, and upstream's separate steps, as functions that read and write their files."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from engine.core.claims import claimed
from engine.core.errors import InputError
from engine.core.files import write_file
from engine.core.folder import Folder
from engine.evaluation import stored
from engine.evaluation.field import Field, read_field, split_name
from engine.evaluation.folders import read_answers
from engine.evaluation.grading import Grades
from engine.evaluation.job import Evaluation, Host, write_files
from engine.evaluation.page import render
from engine.evaluation.results import Results
from engine.evaluation.settings import EvaluationSettings
from engine.evaluation.tables import table_files
from engine.toolbench.subsets import in_order

REPORT, SUMMARY = "report.html", "results.json"


def report(runs: Sequence[str | os.PathLike[str]], settings: EvaluationSettings, host: Host) -> Results:
    if not runs and not settings.leaderboard:
        raise InputError("give at least one run: a folder, or NAME=PATH")
    field = read_field(list(map(split_name, runs)), settings.test_ids, settings.method)
    evaluation = Evaluation(field, settings)
    with claimed(evaluation.folder):
        grades, results = evaluation.run(host)
        write_files(evaluation.folder, _report_files(field, grades, results, settings))
    return results


def _report_files(
    field: Field, grades: Grades, results: Results, settings: EvaluationSettings
) -> list[tuple[str, bytes]]:
    files = [(SUMMARY, json.dumps(results.summary(), indent=2).encode()), *table_files(results)]
    for run in field.runs:
        own = stored.pass_rates(field, grades, run, compat=settings.compat)
        files += [(f"pass_rate/{run}/{name}", data) for name, data in own]
        if results.reference:
            own = stored.preferences(field, grades, results.reference, run)
            files += [(f"preference/{name}", data) for name, data in own]
    return [*files, (REPORT, render(results).encode())]


def convert(answer_dir: str, method: str, output: str) -> int:
    """Returns the number of answers written."""
    attempts = read_answers(answer_dir, method)
    answers = {key: replace(attempt.answer, method=method) for key, attempt in attempts.items() if attempt.answer}
    try:
        write_file(output, json.dumps({key: answer.as_json() for key, answer in answers.items()}).encode())
    except RecursionError:
        raise InputError(f"{answer_dir}: an answer has too many steps to be nested in JSON") from None
    return len(answers)


def pass_rate(converted: str, model: str, subsets: Sequence[str], settings: EvaluationSettings, host: Host) -> Results:
    field = _converted_field(converted, [model], subsets, settings)
    evaluation = _keeping_upstreams_files(field, settings)
    with claimed(evaluation.folder):
        grades, results = evaluation.run(host)
        write_files(evaluation.folder, list(stored.pass_rates(field, grades, model, compat=settings.compat)))
    return results


def win_rate(
    converted: str, reference: str, model: str, subsets: Sequence[str], settings: EvaluationSettings, host: Host
) -> Results:
    if reference == model:
        raise InputError("--reference_model and --output_model are the same")
    field = _converted_field(converted, [reference, model], subsets, settings)
    evaluation = _keeping_upstreams_files(field, settings)
    with claimed(evaluation.folder):
        grades, results = evaluation.run(host)
        write_files(evaluation.folder, list(stored.preferences(field, grades, reference, model)))
    return results


def _converted_field(root: str, models: list[str], subsets: Sequence[str], settings: EvaluationSettings) -> Field:
    """Without `subsets`, those that every model has a file for, or the one that a file of test ids is named for."""
    if "://" in root:
        raise InputError(f"{root}: converted answers are read from a path, not a URI")
    if not subsets:
        owned = [{file.stem for file in Path(root, model).glob("[!.]*.json")} for model in models]
        subsets = in_order(set.intersection(*owned))
        if (named := Path(settings.test_ids or "")).is_file() and named.stem in subsets:
            subsets = [named.stem]
    if not subsets:
        raise InputError(f"{root}: no <model>/<subset>.json is there for {' and '.join(models)}")
    runs = [(model, str(Path(root, model, f"{subset}.json"))) for model in models for subset in dict.fromkeys(subsets)]
    return read_field(runs, settings.test_ids, by_stem=True)


def _keeping_upstreams_files(field: Field, settings: EvaluationSettings) -> Evaluation:
    """Our files can be made again from the stored verdicts. Upstream's are the only copy of theirs."""
    folder = Folder(settings.output)
    for subset in field.test_ids:
        name = f"{stored.stem(subset, *field.runs)}.json"
        data = folder.read(name) or b""
        if b'"' in data and b'"toolgrove": {' not in data and not settings.overwrite:
            raise InputError(
                f"{folder.name}/{name}: it holds verdicts of another judge; choose another --save_path, or pass "
                "--overwrite (`toolgrove evaluate score` reads it as it is)"
            )
    return Evaluation(field, settings)
