"""An evaluation from start to end: check the input, grade, and gather the results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.core.literals import encodable
from engine.core.loops import run_to_end
from engine.core.model import close
from engine.core.secrets import without_keys
from engine.evaluation import board
from engine.evaluation.agreement import agreements, exact_labels, read_labels
from engine.evaluation.causes import cause
from engine.evaluation.field import Field
from engine.evaluation.grading import EXACT, Graded, Grader, Grades
from engine.evaluation.judges import Judge, JudgePlan, plan_judge
from engine.evaluation.panel import VERDICTS, Panel
from engine.evaluation.results import Judging, QueryResult, Results
from engine.evaluation.settings import JUDGE, EvaluationSettings
from engine.evaluation.stored import read_stored
from engine.evaluation.votes import preference
from engine.runs.progress import progress
from engine.runs.records import Record
from engine.runs.store import refuse_if_temporary
from engine.toolbench.leaderboard import read_leaderboard
from engine.toolbench.verdict_files import JUDGE_ERROR

#: Starts a judge, here or on Ray, and stops it afterwards.
Host = Callable[[JudgePlan, EvaluationSettings], AbstractContextManager[Judge]]
_CAUSES_SHOWN = 3


class Evaluation:
    """Bad input raises `InputError` on construction, before any judge is called or any file written."""

    def __init__(self, field: Field, settings: EvaluationSettings) -> None:
        self.field = field
        self.settings = settings
        self.folder = Folder(settings.output)
        self.reference = settings.reference or (next(iter(field.runs)) if len(field.runs) > 1 else None)
        self._prices = settings.prices()
        refuse_if_temporary(f"the folder for the results, {settings.output},", self.folder)
        for flag, name in (("--reference", self.reference), *(("--price", n) for n in self._prices if n != JUDGE)):
            if name and name not in field.runs:
                raise InputError(f"{flag}: no run is named {name}; the runs are {', '.join(field.runs)}")
        self._imported = [board.imported_row(row) for path in settings.leaderboard for row in read_leaderboard(path)]
        self._labels = read_labels(settings.labels, field) if settings.labels else {}
        self._plan = plan_judge(settings)
        folder = settings.pass_rate_result_path
        self._stored, self._warnings = read_stored(folder, field) if folder else ({}, [])
        if self._plan:
            self._stored = {key: votes for key, votes in self._stored.items() if JUDGE_ERROR not in votes.statuses}
        else:
            self._check_no_judge_is_needed()

    def _check_no_judge_is_needed(self) -> None:
        way = "give --judge_model with --base_url, or --judge_path, or --evaluator"
        if self.settings.fac or self.settings.solvability or (self._labels and not self._stored):
            raise InputError(f"--fac, --solvability and --labels need a judge; {way}")
        for subset, key in self.field.queries():
            for run, repeats in self.field.attempts(subset, key).items():
                for repeat, attempt in enumerate(repeats):
                    known = attempt.solved is not None or (run, subset, repeat, key) in self._stored
                    if attempt.answer and attempt.answer.text and not known:
                        raise InputError(f"{run}: query {key} has no exact score and needs a judge; {way}")

    def run(self, host: Host) -> tuple[Grades, Results]:
        """The judge is started only if a verdict is not in the store."""
        self.folder.make(VERDICTS)
        grades, panel = run_to_end(self._grade(None))
        if self._plan and panel and panel.errors:
            with host(self._plan, self.settings) as judge:
                grades, panel = run_to_end(self._grade(judge))
        return grades, self._results(grades, panel)

    async def _grade(self, judge: Judge | None) -> tuple[Grades, Panel | None]:
        panel = Panel(self._plan, self.folder, judge, self.settings) if self._plan else None
        grader = Grader(panel, self._stored, self.reference, self.settings)
        hidden = judge is None or self.settings.shared.disable_tqdm
        try:
            with progress(len(self.field.queries()), 0, hidden=hidden) as show:

                def report(marks: list[Graded]) -> None:
                    erred = any(graded.outcome == "judge_error" for graded in marks)
                    show(Record(query_id="", status="failed" if erred else "answered"))

                return await grader.grade_all(self.field, report), panel
        finally:
            await close(judge)

    def _results(self, grades: Grades, panel: Panel | None) -> Results:
        runs, reference, compat = self.field.runs, self.reference, self.settings.compat
        rows = [board.row(name, grades, self._prices.get(name), compat=compat) for name in runs]
        for row in self._imported:
            name = row.name
            while any(name == other.name for other in rows):
                name += " (imported)"
            rows.append(replace(row, name=name))
        compared = [name for name in runs if reference and name != reference and runs[name].keys() & runs[reference]]
        results = Results(
            rows=tuple(rows),
            subsets=tuple(dict.fromkeys([*self.field.test_ids, *(subset for row in rows for subset in row.subsets)])),
            reference=reference,
            comparisons=tuple(board.comparison(name, str(reference), grades, compat=compat) for name in compared),
            agreements=(
                *agreements("the exact scorers", exact_labels(grades), grades),
                *agreements(without_keys(str(self.settings.labels)), self._labels, grades),
            ),
            judging=self._judging(panel) if panel else None,
            queries=tuple(self._queries(grades)),
        )
        doubts = self._doubts(results, grades, panel)
        warnings = (*self.field.warnings, *self._warnings, *doubts)
        return replace(results, warnings=tuple(encodable(without_keys(warning)) for warning in warnings))

    def _judging(self, panel: Panel) -> Judging:
        judging, price = panel.judging(), self._prices.get(JUDGE)
        return replace(judging, cost=price.of(judging.prompt_tokens, judging.completion_tokens) if price else None)

    def _doubts(self, results: Results, grades: Grades, panel: Panel | None) -> Iterator[str]:
        for reason, count in panel.errors.most_common(_CAUSES_SHOWN) if panel else ():
            yield f"{count} judge errors: {reason}. The same command asks again."
        if panel and panel.trimmed:
            yield f"{panel.trimmed} questions were shortened to fit the judge's context."
        for row in results.rows:
            if failed := row.overall.tally.failed:
                yield f"{row.name}: {failed} queries met an outage, so its rates are floors. Resume the run."
            if row.name in self._prices and row.spend.cost is None:
                yield f"{row.name}: its files do not tell prompt tokens from generated ones, so its cost is unknown."
        sheets = {name: board.sheets_of(name, grades) for name in self.field.runs}
        for name, own in sheets.items():
            if simulated := sum(g.attempt.counts.get("simulated_replies", 0) for g in board.flat(own.values())):
                yield f"{name}: {simulated} of its tool replies were simulated."
        for subset in self.field.test_ids:
            judges = {name: board.judges_of([own[subset]]) for name, own in sheets.items() if subset in own}
            if len(set().union(*judges.values())) > 1:
                named = "; ".join(f"{name}: {', '.join(sorted(own))}" for name, own in judges.items() if own)
                yield f"{subset}: the runs have different judges, so their rates do not compare ({named})."
        judged = any(board.judges_of(own.values()) - {EXACT} for own in sheets.values())
        if results.comparisons and self.settings.win_rate and judged and not panel:
            yield "No judge was given, so two answers of the same status count as a tie."
        if self._imported and self.field.runs:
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
                        query=encodable(answer.query if answer else asked),
                        outcome=graded.outcome,
                        cause=cause(graded),
                        reason=_text(attempt.error or (graded.opinion and graded.opinion.reason)),
                        final_answer=_text(answer and answer.text),
                        votes=graded.opinion.statuses if graded.opinion else (),
                        preference=preference(graded.ballot) if graded.ballot else None,
                        tokens=attempt.counts.get("tokens"),
                        model_calls=attempt.counts.get("model_calls"),
                        tool_calls=attempt.counts.get("tool_calls"),
                        seconds=attempt.seconds,
                        cost=board.cost(attempt, self._prices.get(run)),
                        tree=attempt.tree,
                    )


def _text(value: object) -> str | None:
    return encodable(str(value)) if value else None


def write_files(folder: Folder, files: Sequence[tuple[str, bytes]]) -> None:
    for name, data in files:
        folder.write(name, data)
