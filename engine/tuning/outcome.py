"""The end of a sweep: choose the winner, test it beside the defaults, and write what a user takes away."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import yaml

from engine.evaluation.commands import report
from engine.evaluation.results import Results
from engine.toolbench.sheets import write_sheet
from engine.tuning.store import LOGS, TEST_REPORT, TUNE_REPORT, Measure, SweepStore, Trial
from engine.tuning.sweep import shareable
from engine.tuning.trials import DEFAULTS, Bench, judged

_TRIALS_IN_THE_REPORT = 30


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


def conclude(bench: Bench) -> Tuned:
    """Only a trial that ran on every query can win. Between equals, fewer tokens win."""
    sweep, store = bench.sweep, bench.store
    trials = store.trials()
    ranked = sorted(
        (trial for trial in trials if trial.status == "finished"),
        key=lambda trial: (-getattr(trial.measures[-1], sweep.metric), trial.measures[-1].tokens),
    )
    best = ranked[0]
    store.folder.write("trials.csv", _table(trials, list(sweep.space)))
    trained = {}
    if sweep.train is not None:
        store.folder.write("train.yaml", _settings_file(sweep.train_values(best.point)))
        trained["model_path"] = bench.model_place(best)
    store.folder.write("infer.yaml", _settings_file(sweep.infer_values(best.point) | trained))

    def compare(runs: dict[str, str], output: str) -> Results:
        named = [f"{label}={place}" for label, place in runs.items()]
        return judged(report(named, sweep.judge_settings(store.place(output)), bench.host))

    shown = [DEFAULTS, *ranked[:_TRIALS_IN_THE_REPORT]]
    compare({trial.label: bench.run_place(trial, "tune") for trial in shown}, TUNE_REPORT)
    tested = {trial.label: trial for trial in (DEFAULTS, best)}
    test = compare({label: bench.run(trial, "test") for label, trial in tested.items()}, TEST_REPORT)
    return Tuned(folder=store.folder.name, trials=trials, best=best, test=test)


def _settings_file(values: dict[str, Any]) -> bytes:
    return yaml.safe_dump(shareable(values), sort_keys=False, allow_unicode=True, encoding="utf-8")


def _table(trials: Sequence[Trial], names: list[str]) -> bytes:
    columns = list(Measure.__dataclass_fields__)

    def row(trial: Trial) -> list[object]:
        last = asdict(trial.measures[-1]) if trial.measures else {}
        return [trial.number, trial.status, *map(trial.point.get, names), *map(last.get, columns), trial.error]

    return "\ufeff".encode() + write_sheet(["trial", "status", *names, *columns, "error"], map(row, trials))


def log_trial(store: SweepStore, trial: Trial) -> None:
    """A TensorBoard run: each measure against the number of queries, and the settings as hyperparameters."""
    from tensorboardX import SummaryWriter
    from tensorboardX.summary import hparams

    name = f"{LOGS}/{trial.label}"
    values = {key: value if isinstance(value, int | float) else str(value) for key, value in trial.point.items()}
    store.folder.delete_folder(name)
    with store.folder.writing(name) as folder, SummaryWriter(folder) as board:
        for summary in hparams(values, asdict(trial.measures[-1])):
            board.file_writer.add_summary(summary)
        for measure in trial.measures:
            for tag, value in asdict(measure).items():
                board.add_scalar(tag, value, measure.queries)
