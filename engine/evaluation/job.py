"""An evaluation from start to end, whole or in ToolEval's steps: check the input, grade, and write the results."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from engine.core.concurrency import run_to_end
from engine.core.errors import InputError, without_keys
from engine.core.files import write_file
from engine.core.folder import Folder
from engine.core.job_folder import JobFolder
from engine.core.literals import encodable
from engine.core.model import close
from engine.core.options import Place
from engine.core.terminal import progress
from engine.evaluation import board
from engine.evaluation.board import agreements, exact_labels, read_labels
from engine.evaluation.grading import EXACT, VERDICTS, Grader, Grades, VerdictCache, cause
from engine.evaluation.judges import plan_judge
from engine.evaluation.page.document import render
from engine.evaluation.results import Judging, QueryResult, Results, table_files
from engine.evaluation.run_set import RunSet, read_run, read_runs, refuse_guided, rescored, split_name
from engine.evaluation.settings import JUDGE, EvaluationSettings
from engine.evaluation.stats import preference
from engine.evaluation.verdict_files import pass_rates, preferences, read_stored, stem
from engine.execution import Executor, Worker
from engine.toolbench.subsets import in_order, read_leaderboard
from engine.toolbench.verdict_files import JUDGE_ERROR

_CAUSES_SHOWN = 3
REPORT, SUMMARY = "report.html", "results.json"


class Evaluation:
    """Bad input raises `InputError` on construction, before any judge is called or any file written."""

    def __init__(self, run_set: RunSet, settings: EvaluationSettings) -> None:
        if settings.scorer:
            run_set = rescored(run_set, settings.scorer)
        self.run_set = run_set
        self.settings = settings
        self.folder = JobFolder(settings.output, f"the folder for the results, {settings.output},")
        self.reference = settings.reference or (next(iter(run_set.runs)) if len(run_set.runs) > 1 else None)
        self._prices = settings.prices()
        for flag, name in (("--reference", self.reference), *(("--price", n) for n in self._prices if n != JUDGE)):
            if name and name not in run_set.runs:
                raise InputError(f"{flag}: no run is named {name}; the runs are {', '.join(run_set.runs)}")
        self._imported = [board.imported_row(row) for path in settings.leaderboard for row in read_leaderboard(path)]
        self._labels = read_labels(settings.labels, run_set) if settings.labels else {}
        self._plan = plan_judge(settings)
        folder = settings.pass_rate_result_path
        self._stored, self._warnings = read_stored(folder, run_set) if folder else ({}, [])
        if self._plan:
            self._stored = {key: votes for key, votes in self._stored.items() if JUDGE_ERROR not in votes.statuses}
        else:
            self._check_no_judge_is_needed()

    def _check_no_judge_is_needed(self) -> None:
        way = "give --judge_model with --base_url, or --judge_path, or --evaluator"
        if self.settings.fac or self.settings.solvability or (self._labels and not self._stored):
            raise InputError(f"--fac, --solvability and --labels need a judge; {way}")
        for subset, key in self.run_set.queries():
            for run, repeats in self.run_set.attempts(subset, key).items():
                for repeat, attempt in enumerate(repeats):
                    known = attempt.solved is not None or (run, subset, repeat, key) in self._stored
                    if attempt.answer and attempt.answer.text and not known:
                        raise InputError(f"{run}: query {key} has no exact score and needs a judge; {way}")

    def run(self, executor: Executor) -> tuple[Grades, Results]:
        """The judge is started only if a verdict is not in the store."""
        self.folder.make(VERDICTS)
        grades, verdicts = run_to_end(self._grade(None))
        if self._plan and verdicts and verdicts.errors:
            with executor.pool(self._plan.work(self.settings)) as judge:
                grades, verdicts = run_to_end(self._grade(judge))
        return grades, self._results(grades, verdicts)

    async def _grade(self, judge: Worker | None) -> tuple[Grades, VerdictCache | None]:
        verdicts = VerdictCache(self._plan, self.folder, judge, self.settings) if self._plan else None
        grader = Grader(verdicts, self._stored, self.reference, self.settings)
        hidden = judge is None or self.settings.disable_tqdm
        try:
            with progress(len(self.run_set.queries()), 0, hidden=hidden) as show:
                return await grader.grade_all(self.run_set, show), verdicts
        finally:
            await close(judge)

    def _results(self, grades: Grades, verdicts: VerdictCache | None) -> Results:
        runs, reference, compat = self.run_set.runs, self.reference, bool(self.settings.compat)
        rows = [board.row(name, grades, self._prices.get(name), compat=compat) for name in runs]
        for row in self._imported:
            name = row.name
            while any(name == other.name for other in rows):
                name += " (imported)"
            rows.append(replace(row, name=name))
        compared = [name for name in runs if reference and name != reference and runs[name].keys() & runs[reference]]
        results = Results(
            rows=tuple(rows),
            subsets=tuple(dict.fromkeys([*self.run_set.test_ids, *(subset for row in rows for subset in row.subsets)])),
            reference=reference,
            comparisons=tuple(board.comparison(name, str(reference), grades, compat=compat) for name in compared),
            agreements=(
                *agreements("the exact scorers", exact_labels(grades), grades),
                *agreements(without_keys(str(self.settings.labels)), self._labels, grades),
            ),
            judging=self._judging(verdicts) if verdicts else None,
            queries=tuple(self._queries(grades)),
        )
        doubts = self._doubts(results, grades, verdicts)
        warnings = (*self.run_set.warnings, *self._warnings, *doubts)
        return replace(results, warnings=tuple(encodable(without_keys(warning)) for warning in warnings))

    def _judging(self, verdicts: VerdictCache) -> Judging:
        judging, price = verdicts.judging(), self._prices.get(JUDGE)
        return replace(judging, cost=price.of(judging.prompt_tokens, judging.completion_tokens) if price else None)

    def _doubts(self, results: Results, grades: Grades, verdicts: VerdictCache | None) -> Iterator[str]:
        for reason, count in verdicts.errors.most_common(_CAUSES_SHOWN) if verdicts else ():
            yield f"{count} judge errors: {reason}. The same command asks again."
        if verdicts and verdicts.trimmed:
            yield f"{verdicts.trimmed} questions were shortened to fit the judge's context."
        for row in results.rows:
            if failed := row.overall.tally.failed:
                yield f"{row.name}: {failed} queries met an outage, so its rates are floors. Resume the run."
            if row.name in self._prices and row.spend.cost is None:
                yield f"{row.name}: its files do not tell prompt tokens from generated ones, so its cost is unknown."
        sheets = {name: board.sheets_of(name, grades) for name in self.run_set.runs}
        for name, own in sheets.items():
            if simulated := sum(g.attempt.counts.get("simulated_replies", 0) for g in board.flat(own.values())):
                yield f"{name}: {simulated} of its tool replies were simulated."
        for subset in self.run_set.test_ids:
            judges = {name: board.judges_of([own[subset]]) for name, own in sheets.items() if subset in own}
            if len(set().union(*judges.values())) > 1:
                named = "; ".join(f"{name}: {', '.join(sorted(own))}" for name, own in judges.items() if own)
                yield f"{subset}: the runs have different judges, so their rates do not compare ({named})."
        judged = any(board.judges_of(own.values()) - {EXACT} for own in sheets.values())
        if results.comparisons and self.settings.win_rate and judged and not verdicts:
            yield "No judge was given, so two answers of the same status count as a tie."
        if self._imported and self.run_set.runs:
            yield "Imported rows have different judges, and may have another reference and other queries."

    def _queries(self, grades: Grades) -> Iterator[QueryResult]:
        for (subset, key), runs in grades.items():
            answers = [graded.attempt.answer for repeats in runs.values() for graded in repeats]
            asked = next((answer.query for answer in answers if answer), "")
            for run, repeats in runs.items():
                for repeat, graded in enumerate(repeats):
                    attempt, answer = graded.attempt, graded.attempt.answer
                    yield QueryResult(
                        run=run,
                        subset=subset,
                        query_id=encodable(key),
                        repeat=repeat,
                        query=encodable(attempt.query or asked),
                        outcome=graded.outcome,
                        cause=cause(graded),
                        reason=_text(attempt.error or attempt.reason or (graded.opinion and graded.opinion.reason)),
                        final_answer=_text(answer and answer.text),
                        votes=graded.opinion.statuses if graded.opinion else (),
                        preference=preference(graded.ballot) if graded.ballot else None,
                        tokens=attempt.counts.get("tokens"),
                        model_calls=attempt.counts.get("model_calls"),
                        tool_calls=attempt.counts.get("tool_calls"),
                        seconds=attempt.seconds,
                        cost=board.cost(attempt, self._prices.get(run)),
                        tree=attempt.tree,
                        about=attempt.about,
                    )


def _text(value: object) -> str | None:
    return encodable(str(value)) if value else None


def report(runs: Sequence[Place], settings: EvaluationSettings, executor: Executor) -> Results:
    if not runs and not settings.leaderboard:
        raise InputError("give at least one run: a folder, or NAME=PATH")
    return write_report(read_runs(list(map(split_name, runs)), settings.test_ids, settings.method), settings, executor)


def write_report(
    run_set: RunSet, settings: EvaluationSettings, executor: Executor, adjust: Callable[[Results], Results] = replace
) -> Results:
    evaluation = Evaluation(run_set, settings)
    with evaluation.folder.claimed():
        grades, results = evaluation.run(executor)
        results = adjust(results)
        files = {SUMMARY: json.dumps(results.summary(), indent=2).encode(), **dict(table_files(results))}
        for run in run_set.runs:
            files |= {
                f"pass_rate/{run}/{n}": data
                for n, data in pass_rates(run_set, grades, run, compat=bool(settings.compat))
            }
            if results.reference:
                files |= {f"preference/{n}": data for n, data in preferences(run_set, grades, results.reference, run)}
        for name, data in (*files.items(), (REPORT, render(results).encode())):
            evaluation.folder.write(name, data)
    return results


def judge_converted(
    root: str, models: list[str], subsets: Sequence[str], settings: EvaluationSettings, executor: Executor
) -> Results:
    """ToolEval's pass rate for one model, or for two its win rate of the second against the first.

    Our files can be made again from the stored verdicts. Upstream's are the only copy of theirs, so they are kept.
    """
    if len(set(models)) < len(models):
        raise InputError("--reference_model and --output_model are the same")
    run_set = _converted_runs(root, models, subsets, settings)
    folder = (evaluation := Evaluation(run_set, settings)).folder
    for name in (f"{stem(subset, *models)}.json" for subset in run_set.test_ids):
        data = folder.read(name) or b""
        if b'"' in data and b'"toolgrove": {' not in data and not settings.overwrite:
            raise InputError(
                f"{folder.name}/{name}: it holds verdicts of another judge; choose another --save_path, or pass "
                "--overwrite (`toolgrove evaluate score` reads it as it is)"
            )
    with folder.claimed():
        grades, results = evaluation.run(executor)
        alone = pass_rates(run_set, grades, models[0], compat=bool(settings.compat))
        for name, data in preferences(run_set, grades, *models) if len(models) > 1 else alone:
            folder.write(name, data)
    return results


def convert(answer_dir: str, method: str, output: str) -> int:
    """Returns the number of answers written."""
    part = read_run(answer_dir, method)
    if part is None or method not in (part.method or ""):
        raise InputError(f"{Folder(answer_dir).name}: there is no answer file with {method} in its name")
    attempts = refuse_guided(part).attempts
    answers = {key: replace(each.answer, method=method) for key, each in attempts.items() if each.answer}
    try:
        write_file(output, json.dumps({key: answer.as_json() for key, answer in answers.items()}).encode())
    except RecursionError:
        raise InputError(f"{answer_dir}: an answer has too many steps to be nested in JSON") from None
    return len(answers)


def _converted_runs(root: str, models: list[str], subsets: Sequence[str], settings: EvaluationSettings) -> RunSet:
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
    return read_runs(runs, settings.test_ids, by_stem=True)
