"""A sweep's trials: their folder, their runs on more and more of the queries, and the test of the winner."""

import random
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

import yaml

from engine.core.errors import InputError, ToolgroveError, prefixed
from engine.core.folder import below
from engine.core.job_folder import JobFolder
from engine.core.tables import write_sheet
from engine.core.task import Task
from engine.core.version import __version__
from engine.evaluation.job import Evaluation, report
from engine.evaluation.judges import JudgePlan, plan_judge
from engine.evaluation.results import Results
from engine.evaluation.run_set import read_runs
from engine.execution import Executor
from engine.inference.job import Job, check_job, run_job
from engine.inference.journal import JOURNAL
from engine.reinforcement.settings import RlSettings
from engine.search.guides import CHECK
from engine.tuning.space import Point
from engine.tuning.sweep import HELD_BACK, Split, Sweep, Training, shareable

TRIALS, LOGS, TUNE_REPORT, TEST_REPORT = "trials", "tensorboard", "tune", "test"
_MAX_LABEL = 100
Status = Literal["running", "finished", "stopped", "failed"]
_EVEN = 50.0
_TRIALS_IN_THE_REPORT = 30


@dataclass(frozen=True, slots=True, kw_only=True)
class Measure:
    """Over the first so many `queries`: rates in percent, and the mean tokens of a query.

    `value` is the mean of a scorer's numbers, and without a scorer the share that passed.
    """

    queries: int
    pass_rate: float
    win_rate: float
    tokens: float
    value: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """One that ASHA has `stopped` stays so. One that has `failed` runs again with the sweep."""

    number: int
    point: Point
    status: Status = "running"
    measures: tuple[Measure, ...] = ()
    error: str | None = None

    @property
    def label(self) -> str:
        """It can name a run in a report."""
        if not self.number:
            return "defaults"
        values = (f"{name} {v:.3g}" if isinstance(v, float) else f"{name} {v}" for name, v in self.point.items())
        return re.sub(r"[^\w .,@+-]+", "_", f"{self.number} - {', '.join(values)}")[:_MAX_LABEL].rstrip(" .")


class SweepFolder(JobFolder):
    MANIFEST, MARKER = "sweep.json", "toolgrove_sweep"

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._location = self.name if self.local else location

    def open(
        self, identity: dict[str, Any], *, overwrite: bool, forget_calls: bool = False, unchanged: Collection[str] = ()
    ) -> None:
        """Start a sweep here, or check that the one which is here is the same."""
        stored, way_out = self.manifest(), "choose another --output, or pass --overwrite"
        if stored is None and any(not info.base_name.startswith(".") for info in self.entries()):
            raise InputError(f"{self.name}: it holds files of something else; choose another --output")
        if stored and overwrite:
            if not forget_calls and any(name.split("/")[-2:-1] == [JOURNAL] for name, _ in self.walk(TRIALS)):
                raise InputError(f"{self.name}: it cannot be overwritten: its trials have made irreversible calls")
            for name in (TRIALS, LOGS, TUNE_REPORT, TEST_REPORT):
                self.delete_folder(name)
        elif stored and self.trials():
            self.refuse_changes(stored["settings"] | {"defaults": None}, identity | {"defaults": None}, way_out)
            self.refuse_changes(
                stored["settings"].get("defaults", {}), identity.get("defaults", {}), way_out, unchanged
            )
        elif stored and self.entries(TRIALS):
            # The defaults have no record yet, but their model may have begun to learn.
            self.refuse_changes(stored["settings"], {HELD_BACK: identity.get(HELD_BACK)}, way_out)
        self.create(TRIALS)
        self.save(self.MANIFEST, {"created_by": __version__, "settings": identity})

    def implies_finish(self) -> bool:
        """Whether there are trials here of a sweep that names no protocol, and so offered Finish."""
        defaults = ((self.manifest() or {}).get("settings") or {}).get("defaults")
        return bool(defaults and "protocol" not in defaults and self.trials())

    def place(self, *names: object) -> str:
        """The location of a subfolder."""
        return below(self._location, "/".join(map(str, names)))

    def trials(self) -> list[Trial]:
        names = (name.removesuffix(".json") for name in self.sizes(TRIALS))
        return list(self.each(self.trial, sorted(int(name) for name in names if name.isdecimal())))

    def trial(self, number: int) -> Trial:
        name = f"{TRIALS}/{number}.json"
        try:
            fields = self.load(name)["trial"]
            return Trial(**fields | {"measures": tuple(Measure(**each) for each in fields["measures"])})
        except (KeyError, TypeError):
            raise InputError(f"{self.name}/{name}: not the record of a trial") from None

    def keep(self, trial: Trial) -> Trial:
        self.save(f"{TRIALS}/{trial.number}.json", {"trial": asdict(trial)})
        return trial


DEFAULTS = Trial(number=0, point={})


@dataclass(frozen=True, slots=True)
class SweepPlan:
    """A sweep that has been checked and has not begun. `job`, `order` and `held_back` are those of `read_splits`."""

    sweep: Sweep
    store: SweepFolder
    job: Job
    order: list[str]
    held_back: set[str]
    judge: JudgePlan | None
    #: What a rerun must match.
    identity: dict[str, Any]


def plan_sweep(sweep: Sweep, store: SweepFolder, *, overwrite: bool) -> SweepPlan:
    """Read and check everything, and write nothing. Raises `InputError`."""
    if store.implies_finish() and not overwrite:
        sweep = sweep.model_copy(update={"infer": {"protocol": "finish"} | sweep.infer})
    judging = sweep.judge_settings(store.place(TUNE_REPORT))
    judge = plan_judge(judging)
    job, order, held_back = read_splits(sweep, judged=judge is not None)
    identity = sweep.identity(held_back)
    identity |= {"defaults": job.identity, "queries": len(order), "judge": judge and judge.identity}
    identity["rounds"] = sweep.evaluate.get("evaluate_times", 1)
    if judge and judge.endpoint and "endpoint" not in judging.unchanged:
        identity["judge_endpoint"] = judge.endpoint
    return SweepPlan(sweep, store, job, order, held_back, judge, identity)


def read_splits(sweep: Sweep, *, judged: bool) -> tuple[Job, list[str], set[str]]:
    """The defaults' job on the tuning split, its query ids in the order that trials take them, and what `rl` must
    not see: the questions of both splits.

    The order is random, since files are often sorted by category and ASHA decides on the first few.
    """
    stand_in = sweep.train_values({}).get("model_name_or_path" if sweep.rl is None else "model_path")
    guides = listed if isinstance(listed := sweep.space.get("guide"), list) else []
    tune, test = (check_job(sweep.run_settings({}, split, stand_in)) for split in ("tune", "test"))
    if shared := len(_questions(tune.tasks) & _questions(test.tasks)):
        raise InputError(f"tune_on and test_on share {shared} queries; the winner must be tested on others")
    if tune.plan.settings.sees_check or {CHECK, tune.plan.settings.scorer} & set(map(str, guides)):
        raise InputError("a search that sees each task's check has no test score, so it cannot be tuned")
    unscored = (task for task in (*tune.tasks, *test.tasks) if not task.expects)
    scorer = tune.plan.scorer or tune.plan.suite_scorer or sweep.evaluate.get("scorer")
    if not (judged or scorer) and (task := next(unscored, None)):
        raise InputError(f"query {task.id} has no exact score; name a judge in the sweep's `evaluate` section")
    ids = [task.id for task in tune.tasks]
    random.Random(sweep.seed).shuffle(ids)
    held_back = _questions([*tune.tasks, *test.tasks]) if sweep.rl is not None else set()
    for point in ({}, *sweep.samples()) if sweep.rl is not None else ():
        _check_rl(sweep.train_settings(point), held_back)
    return tune, ids, held_back


def _check_rl(settings: Training, held_back: set[str]) -> None:
    from engine.reinforcement.plan import make_plan

    assert isinstance(settings, RlSettings)
    with prefixed("rl"):
        make_plan(settings, free=partial(is_free, held_back))


def is_free(held_back: set[str], task: Task) -> bool:
    """Whether `rl` may have the task. Another seed would not do: a small suite draws some cases under every seed."""
    return held_back.isdisjoint(_questions([task]))


def _questions(tasks: Sequence[Task]) -> set[str]:
    return {repr((task.query, task.conversation, task.case and task.case.setup)) for task in tasks}


@dataclass(frozen=True, slots=True, kw_only=True)
class TrialRunner:
    """What every trial runs on. Each step resumes, and costs little once it is done."""

    sweep: Sweep
    store: SweepFolder
    order: list[str]
    executor: Executor
    judge_executor: Executor
    train: Callable[[Training], object]

    def measures(self, trial: Trial) -> Iterator[Measure]:
        """One for each stage. It is stored before it is yielded, so the caller may stop at any of them."""
        yield from trial.measures
        stages = self.sweep.stages(len(self.order))
        for size in stages[len(trial.measures) :] if trial.status != "stopped" else ():
            measure = self.measure(trial, size)
            status: Status = "finished" if size == stages[-1] else "running"
            trial = self.store.keep(replace(trial, measures=(*trial.measures, measure), status=status, error=None))
            yield measure

    def measure(self, trial: Trial, size: int) -> Measure:
        ids = self.order[:size]
        runs = {DEFAULTS.label: self.run_place(DEFAULTS, "tune"), trial.label: self.run(trial, "tune", ids)}
        run_set = read_runs(list(runs.items()), None)
        run_set = replace(run_set, test_ids=dict.fromkeys(run_set.test_ids, ids))
        results = Evaluation(run_set, self.sweep.judge_settings(self.store.place(TUNE_REPORT))).run(
            self.judge_executor
        )[1]
        row = judged(results).row(trial.label)
        assert row.overall.pass_rate
        return Measure(
            queries=size,
            pass_rate=row.overall.pass_rate.value,
            win_rate=row.overall.win_rate.value if row.overall.win_rate else _EVEN,
            tokens=row.spend.tokens or 0,
            value=row.overall.means.get("value", row.overall.pass_rate.value / 100),
        )

    def run(self, trial: Trial, split: Split, ids: list[str] | None = None) -> str:
        """Returns the run's location. An outage raises, and so never counts as a wrong answer."""
        place, model = self.run_place(trial, split), self.model_place(trial)
        if model:
            self.train(self.sweep.train_settings(trial.point, model))
        settings = self.sweep.run_settings(trial.point, split, model, output_answer_file=place)
        run = run_job(settings, self.executor, only=ids)
        wanted = None if ids is None else set(ids)
        if failed := [each for each in run.records if not each.whole and (wanted is None or each.query_id in wanted)]:
            raise ToolgroveError(f"{len(failed)} queries failed ({failed[0].error}); the same command resumes")
        return place

    def run_place(self, trial: Trial, split: Split) -> str:
        return self.store.place(TRIALS, trial.number, split)

    def model_place(self, trial: Trial) -> str | None:
        return self.store.place(TRIALS, trial.number, "model") if self.sweep.trainer else None


def judged(results: Results) -> Results:
    if not results.ok:
        raise ToolgroveError(next(warning for warning in results.warnings if "judge errors" in warning))
    return results


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuned:
    """`best` won on the tuning split, and may be trial 0. `test` has its row and the defaults' on the other split."""

    folder: str
    trials: list[Trial]
    best: Trial
    test: Results

    @property
    def ok(self) -> bool:
        """Whether no trial failed."""
        return all(trial.status != "failed" for trial in self.trials)

    @property
    def summary(self) -> dict[str, Any]:
        def tested(trial: Trial) -> dict[str, Any]:
            row = self.test.row(trial.label)
            return {"pass_rate": row.overall.pass_rate and asdict(row.overall.pass_rate), "tokens": row.spend.tokens}

        gain = self.test.comparisons[0].difference if self.test.comparisons else None
        return {
            "folder": self.folder,
            "best": self.best.number,
            "settings": self.best.point,
            "test": {"best": tested(self.best), "defaults": tested(DEFAULTS), "gain": gain and asdict(gain)},
            "trials": [asdict(trial) for trial in self.trials],
        }


def conclude(runner: TrialRunner) -> Tuned:
    """Only a trial that ran on every query can win. Between equals, fewer tokens win."""
    sweep, store = runner.sweep, runner.store
    trials = store.trials()
    ranked = sorted(
        (trial for trial in trials if trial.status == "finished"),
        key=lambda trial: (-getattr(trial.measures[-1], sweep.metric), trial.measures[-1].tokens),
    )
    best = ranked[0]
    store.write("trials.csv", _table(trials, list(sweep.space)))
    if sweep.trainer:
        store.write(f"{sweep.trainer}.yaml", _settings_file(sweep.train_values(best.point)))
    store.write("infer.yaml", _settings_file(sweep.infer_values(best.point, runner.model_place(best))))

    def compare(runs: dict[str, str], output: str) -> Results:
        named = [f"{label}={place}" for label, place in runs.items()]
        return judged(report(named, sweep.judge_settings(store.place(output)), runner.judge_executor))

    shown = [DEFAULTS, *ranked[:_TRIALS_IN_THE_REPORT]]
    compare({trial.label: runner.run_place(trial, "tune") for trial in shown}, TUNE_REPORT)
    tested = {trial.label: trial for trial in (DEFAULTS, best)}
    test = compare({label: runner.run(trial, "test") for label, trial in tested.items()}, TEST_REPORT)
    return Tuned(folder=store.name, trials=trials, best=best, test=test)


def _settings_file(values: dict[str, Any]) -> bytes:
    return yaml.safe_dump(shareable(values), sort_keys=False, allow_unicode=True, encoding="utf-8")


def _table(trials: Sequence[Trial], names: list[str]) -> bytes:
    columns = list(Measure.__dataclass_fields__)

    def row(trial: Trial) -> list[object]:
        last = asdict(trial.measures[-1]) if trial.measures else {}
        return [trial.number, trial.status, *map(trial.point.get, names), *map(last.get, columns), trial.error]

    return "\ufeff".encode() + write_sheet(["trial", "status", *names, *columns, "error"], map(row, trials))


def log_trial(store: SweepFolder, trial: Trial) -> None:
    """A TensorBoard run: each measure against the number of queries, and the settings as hyperparameters."""
    from tensorboardX import SummaryWriter
    from tensorboardX.summary import hparams

    name = f"{LOGS}/{trial.label}"
    values = {key: value if isinstance(value, int | float) else str(value) for key, value in trial.point.items()}
    store.delete_folder(name)
    with store.writing(name) as folder, SummaryWriter(folder) as board:
        for summary in hparams(values, asdict(trial.measures[-1])):
            board.file_writer.add_summary(summary)
        for measure in trial.measures:
            for tag, value in asdict(measure).items():
                board.add_scalar(tag, value, measure.queries)
