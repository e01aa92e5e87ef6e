"""The output folder of `rl`: that of a training, with the versions that the model serves, and sample trees."""

import shutil
from collections.abc import Collection, Iterable

from engine.core.folder import below
from engine.core.model import WEIGHTS
from engine.core.trajectory import Trajectory
from engine.core.version import __version__
from engine.inference.run_folder import QUERIES, RECORDS, TRAJECTORIES, Record, RunFolder, Status
from engine.search.rules import Counts
from engine.training.output import CHECKPOINTS, LOGS, TrainingFolder

SAMPLES, START, METHOD = "samples", "start", "rollouts"


class RlFolder(TrainingFolder):
    MANIFEST, MARKER = "rl.json", "toolgrove_rl"
    WORKING = (CHECKPOINTS, LOGS, SAMPLES, START, WEIGHTS)

    def __init__(self, location: str) -> None:
        super().__init__(location)
        #: A worker or a replica may have another working folder.
        self.location = self.name if self.local else location

    def keep_weights(self, names: Collection[str]) -> None:
        for name in self._names(WEIGHTS).difference(names):
            self.delete_folder(f"{WEIGHTS}/{name}")

    def export_start(self) -> None:
        """Make the starting weights the model. They are gone from `START` only if an earlier sitting has done so."""
        if self._names(START):
            with self.reading(START) as start, self.exporting() as staged:
                shutil.copytree(start, staged, dirs_exist_ok=True)

    def save_samples(self, step: int, trees: Iterable[Trajectory]) -> None:
        """As a run of `infer`, which the viewer opens."""
        self.delete_folder(name := f"{SAMPLES}/step-{step}")
        run, ids = RunFolder(below(self.location, name), METHOD), []
        run.create(RECORDS, TRAJECTORIES)
        for tree in trees:
            ending = {name: getattr(tree, name) for name in ("query_id", "stop", "final_answer", "solved", "score")}
            status: Status = "answered" if tree.answer else "unanswered"
            run.keep(Record(status=status, counts=Counts(**tree.counts), **ending), tree)
            ids.append(tree.query_id)
        run.save(QUERIES, {"query_ids": ids})
        run.save(run.MANIFEST, {"created_by": __version__, "settings": {"method": METHOD}, "model_path": None})
