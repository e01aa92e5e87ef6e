"""One trial: train if the sweep does, then search and evaluate on more and more of the queries."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from engine.core.errors import ToolgroveError
from engine.evaluation.field import read_field
from engine.evaluation.job import Evaluation, Host
from engine.evaluation.results import Results
from engine.runs.completion import Runner, complete
from engine.runs.prepare import prepare
from engine.tuning.store import TRIALS, TUNE_REPORT, Measure, Status, SweepStore, Trial
from engine.tuning.sweep import Split, Sweep

DEFAULTS = Trial(number=0, point={})
_EVEN = 50.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Bench:
    """What every trial runs on. Each step resumes, and costs little once it is done."""

    sweep: Sweep
    store: SweepStore
    order: list[str]
    runner: Runner
    train: Callable[..., Any]
    host: Host

    def measures(self, trial: Trial) -> Iterator[Measure]:
        """One for each stage. It is stored before it is yielded, so the caller may stop at any of them."""
        yield from trial.measures
        stages = self.sweep.stages(len(self.order))
        for size in stages[len(trial.measures) :] if trial.status != "stopped" else ():
            measure = self.measure(trial, size)
            status: Status = "finished" if size == stages[-1] else "running"
            trial = self.store.save(replace(trial, measures=(*trial.measures, measure), status=status, error=None))
            yield measure

    def measure(self, trial: Trial, size: int) -> Measure:
        ids = self.order[:size]
        runs = {DEFAULTS.label: self.run_place(DEFAULTS, "tune"), trial.label: self.run(trial, "tune", ids)}
        field = read_field(list(runs.items()), None)
        field = replace(field, test_ids=dict.fromkeys(field.test_ids, ids))
        results = Evaluation(field, self.sweep.judge_settings(self.store.place(TUNE_REPORT))).run(self.host)[1]
        row = judged(results).row(trial.label)
        assert row.overall.pass_rate
        return Measure(
            queries=size,
            pass_rate=row.overall.pass_rate.value,
            win_rate=row.overall.win_rate.value if row.overall.win_rate else _EVEN,
            tokens=row.spend.tokens or 0,
        )

    def run(self, trial: Trial, split: Split, ids: list[str] | None = None) -> str:
        """Returns the run's location. An outage raises, and so never counts as a wrong answer."""
        place = self.run_place(trial, split)
        trained = {}
        if self.sweep.train is not None:
            trained["model_path"] = self.model_place(trial)
            self.train(**self.sweep.train_values(trial.point) | {"output_dir": trained["model_path"]})
        with prepare(self.sweep.run_settings(trial.point, split, output_answer_file=place, **trained)) as job:
            run = complete(job, self.runner, only=ids)
        wanted = None if ids is None else set(ids)
        if failed := [each for each in run.records if not each.whole and (wanted is None or each.query_id in wanted)]:
            raise ToolgroveError(f"{len(failed)} queries failed ({failed[0].error}); the same command resumes")
        return place

    def run_place(self, trial: Trial, split: Split) -> str:
        return self.store.place(TRIALS, trial.number, split)

    def model_place(self, trial: Trial) -> str:
        return self.store.place(TRIALS, trial.number, "model")


def judged(results: Results) -> Results:
    if not results.ok:
        raise ToolgroveError(next(warning for warning in results.warnings if "judge errors" in warning))
    return results
