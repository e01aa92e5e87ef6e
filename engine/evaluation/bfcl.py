"""Run a model on BFCL: one run for each category, and then the report with the leaderboard's columns."""

import json
import os
import re
import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from engine.core.errors import InputError, Outage
from engine.core.folder import below
from engine.core.job_folder import JobFolder
from engine.core.options import PathText, Texts, described
from engine.core.terminal import note
from engine.evaluation.job import write_report
from engine.evaluation.results import Rate, Results, Score
from engine.evaluation.run_set import read_runs
from engine.evaluation.settings import EvaluationSettings
from engine.execution import ExecutionSettings, Executor
from engine.inference.job import check_job, run_job
from engine.inference.plan import SearchSettings, Settings
from engine.inference.run_folder import OUTAGE, RunFolder
from engine.models.plan import model_name
from engine.models.settings import ModelSettings
from engine.tasks.bfcl.suites import CATEGORIES, IRRELEVANCE, LIVE, MULTI_TURN, NON_LIVE, RELEVANCE, SIMPLE, bfcl_suite

FORMAT_VERSION, SUMMARY = 1, "bfcl.json"
GROUPS = {
    "all": CATEGORIES,
    "single_turn": tuple(name for name in CATEGORIES if name not in MULTI_TURN),
    "non_live": (*NON_LIVE, IRRELEVANCE[0]),
    "live": (*LIVE, IRRELEVANCE[1], *RELEVANCE),
    "multi_turn": MULTI_TURN,
}
#: Each column is the mean of its parts. A part is a category, or an earlier column.
_COLUMNS = {
    "non_live_simple_ast": SIMPLE,
    "non_live_ast": ("non_live_simple_ast", *NON_LIVE[len(SIMPLE) :]),
    "live_ast": LIVE,
    "multi_turn": MULTI_TURN,
    "relevance_detection": RELEVANCE,
    "irrelevance_detection": IRRELEVANCE,
}
_NO_OVERALL = "There is no overall score, since BFCL's web search and memory categories do not run here."


class BfclSettings(ExecutionSettings, ModelSettings, SearchSettings):
    data: PathText | None = described("your copy of BFCL v4: a clone, its bfcl_eval folder, or the wheel")
    categories: Texts = described(f"names of categories, or of the groups {', '.join(GROUPS)}", ["all"], min_length=1)
    limit: int | None = described("run only the first so many cases of each category", ge=1)
    output: PathText | None = described("the folder for the runs and the report: a path or a URI (default: a new one)")
    as_published: bool = described(
        "give a chat template BFCL's own JSON, and repair no call, as the leaderboard does", False
    )
    overwrite: bool = described("delete the earlier results of these categories instead of resuming", False)

    def chosen(self) -> list[str]:
        names = (name.strip() for each in self.categories for name in each.split(",") if name.strip())
        return list(dict.fromkeys(category for name in names for category in GROUPS.get(name, (name,))))


@dataclass(frozen=True, slots=True)
class BfclResults:
    """`results` has each case with its reason and its tree. `sizes` has the whole number of cases in each category."""

    folder: str
    results: Results
    sizes: Mapping[str, int]

    @property
    def ok(self) -> bool:
        """Whether every case was run to its end."""
        return not any(score.tally.failed or score.tally.missing for score in self.results.rows[0].subsets.values())

    def summary(self) -> dict[str, Any]:
        """Rates are percentages. With `undecided` cases an accuracy is a floor, and null if all are undecided."""
        row = self.results.rows[0]
        return {
            "toolgrove_bfcl": FORMAT_VERSION,
            "folder": self.folder,
            "categories": {name: _figures(row.subsets[name], size) for name, size in self.sizes.items()},
            "columns": {name: round(rate.value, 2) for name, rate in row.overall.rates.items()},
        }


def _figures(score: Score, size: int) -> dict[str, Any]:
    tally, rate = score.tally, score.pass_rate
    ends = (rate.value, rate.low, rate.high) if rate and tally.undecided < tally.total else (None, None, None)
    rates = {name: end and round(end, 2) for name, end in zip(("accuracy", "low", "high"), ends, strict=True)}
    return rates | {"right": tally.solved, "cases": tally.total, "of": size, "undecided": tally.undecided}


def run_bfcl(settings: BfclSettings, executor: Executor) -> BfclResults:
    """A single attempt is greedy, as on the leaderboard, unless a temperature is given."""
    if not settings.data:
        raise InputError("--data is needed: your copy of BFCL; `pip download --no-deps bfcl-eval` gets the wheel")
    if not (categories := settings.chosen()):
        raise InputError("--categories names none")
    suites = {name: bfcl_suite(settings.data, name, as_published=settings.as_published) for name in categories}
    output = settings.output or os.path.join(tempfile.gettempdir(), f"toolgrove-bfcl-{uuid.uuid4().hex[:12]}")
    given = ({"temperature": 0} if settings.method == "CoT@1" else {}) | settings.given(Settings)
    runs = {
        name: Settings(**given, task=suite, output_answer_file=below(output, name)) for name, suite in suites.items()
    }
    first = check_job(runs[categories[0]].model_copy(update={"limit": 1}))
    if first.plan.settings.sees_check:
        raise InputError("a search that sees each task's check has no test score")
    if settings.as_published and first.plan.model.format != "native":
        raise InputError("--as_published is for a model's own chat template; an endpoint needs JSON Schema")
    folder, ids = JobFolder(output, "--output"), {}
    with executor.sharing(first.work(RunFolder(output))) as shared:
        for name, run in runs.items():
            note(f"Running {name}")
            records = run_job(run, shared).records
            ids[name] = [record.query_id for record in records]
            tried = [record for record in records if record.status != "missing"]
            if name != categories[-1] and all(record.stop == OUTAGE for record in tried):
                raise Outage(f"no case of {name} could run ({tried[0].error}); the same command resumes")
    model = re.sub(r"[^\w.@+-]+", "_", model_name(first.plan.model)).strip("._")[:100] or "model"
    run_set = read_runs([(model, below(output, name)) for name in runs], None)
    sizes = {name: suite.size for name, suite in suites.items()}
    judging = EvaluationSettings(output=output, disable_tqdm=True)
    results = write_report(
        replace(run_set, test_ids=ids, warnings=[]), judging, Executor(), partial(_as_leaderboard, sizes)
    )
    done = BfclResults(folder.name, results, sizes)
    folder.write(SUMMARY, json.dumps(done.summary(), indent=2).encode())
    return done


def _as_leaderboard(sizes: Mapping[str, int], results: Results) -> Results:
    """The columns stand in for the mean over categories. One is given only if all its cases have a verdict."""
    (row,) = results.rows
    whole = {name: each for name, each in row.subsets.items() if each.tally.solved + each.tally.unsolved == sizes[name]}
    values = {name: score.pass_rate.value for name, score in whole.items() if score.pass_rate}
    columns = {}
    for column, parts in _COLUMNS.items():
        if all(part in values for part in parts):
            weights = [sizes[part] for part in parts] if parts == LIVE else None
            values[column] = columns[column] = fmean([values[part] for part in parts], weights)
    overall = Score(tally=row.overall.tally, rates={name: Rate(value) for name, value in columns.items()})
    if len(row.subsets) == 1:
        overall = replace(overall, pass_rate=row.overall.pass_rate)
    subsets = {name: replace(score, means={}) for name, score in row.subsets.items()}
    return replace(
        results, rows=(replace(row, overall=overall, subsets=subsets),), warnings=(*results.warnings, _NO_OVERALL)
    )
