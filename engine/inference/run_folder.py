"""A run is a folder: a manifest, a Parquet summary, and for each query a trajectory, a record and an answer file.

The answer file is written last, so its presence is what makes a query done.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from pydantic import TypeAdapter

from engine.core.errors import InputError, expecting
from engine.core.folder import SCRATCH
from engine.core.job_folder import JobFolder
from engine.core.trajectory import Score, Trajectory
from engine.core.version import __version__
from engine.inference.journal import JOURNAL
from engine.inference.plan import Settings
from engine.models.checkpoint import placed
from engine.search.rules import Counts
from engine.toolbench.answers import answer_file, answer_name

QUERIES, SUMMARY, RECORDS, TRAJECTORIES = "queries.json", "summary.parquet", "records", "trajectories"
CUT_SHORT = "cut_short"
_WAY_OUT = "choose another folder, or pass --overwrite"
_REPEATS = "this run has made irreversible calls, which a fresh one would make again"
Status = Literal["answered", "unanswered", "failed", "missing"]
#: The `stop` of a query that failed because a file could not be read or written.
UNSTORED = "storage"
#: That of one that failed because the model or a tool's service gave no reply.
OUTAGE = "outage"


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """How one query went, in short. A `failed` query has an `error` and no trajectory, and a `missing` one never ran.

    `solved` is the check against the query's `expected`, where it has one, or the verdict of a suite's `score`.
    `runner` names what computed a local model's replies. `in_doubt` has the name and the arguments of each
    irreversible call that may or may not have taken effect. One that failed keeps its `query`.
    """

    query_id: str
    status: Status
    stop: str | None = None
    error: str | None = None
    query: str = ""
    final_answer: str | None = None
    solved: bool | None = None
    score: Score | None = None
    runner: str | None = None
    in_doubt: tuple[dict[str, Any], ...] = ()
    seconds: float = 0.0
    answer_bytes: int = 0
    counts: Counts = field(default_factory=Counts)

    @property
    def whole(self) -> bool:
        return self.status in ("answered", "unanswered")


class RunFolder(JobFolder):
    MANIFEST, MARKER = "manifest.json", "toolgrove_run"

    def __init__(self, location: str, method: str = "") -> None:
        super().__init__(location, "--output" if method else None)
        self._method = method

    def open(self, identity: dict[str, Any], query_ids: Sequence[str], settings: Settings) -> list[str]:
        """Start a run here, or check that the one which is here has the same identity. The folder must be claimed.

        Returns the ids of all the folder's queries, of which a rerun with a lower limit has only some.
        """
        stored, files, earlier = self.manifest(), self.sizes(), self.settings()
        endings = tuple(answer_name("", method) for method in {self._method, earlier.get("method", self._method)})
        answers = [name for name in files if name.endswith(endings)]
        journals = [f"{JOURNAL}/{name}" for name in self.sizes(JOURNAL)]
        if journals and settings.overwrite and not settings.forget_calls:
            raise InputError(
                f"{self.name}: it cannot be overwritten: {_REPEATS}; the same command without that flag resumes"
            )
        resuming = bool(answers or journals or earlier == identity) and not settings.overwrite
        if resuming and not stored:
            raise InputError(
                f"{self.name}: it holds results but no {self.MANIFEST}; {'restore it' if journals else _WAY_OUT}"
            )
        if not stored and QUERIES in files:
            raise InputError(f"{self.name}: a run would replace its {QUERIES}; choose another folder")
        way_out = f"undo the change: {_REPEATS}" if journals else _WAY_OUT
        self.refuse_changes(earlier if resuming else {}, identity, way_out, settings.unchanged)
        self.create(RECORDS, JOURNAL, TRAJECTORIES)
        if resuming:
            query_ids = list(dict.fromkeys([*self.load(QUERIES).get("query_ids", ()), *query_ids]))
        else:
            own = [f"{part}/{name}" for part in (TRAJECTORIES, RECORDS) for name in self.sizes(part)] if stored else []
            list(self.each(self.delete, (*answers, *own, *journals)))
        if not (resuming and earlier == identity):
            # `preprocess` needs the model's chat template.
            model_path = settings.model_path and placed(settings.model_path)
            self.save(self.MANIFEST, {"created_by": __version__, "settings": identity, "model_path": model_path})
        self.save(QUERIES, {"query_ids": query_ids})
        return list(query_ids)

    def settings(self) -> dict[str, Any]:
        """The identity of the run that is here, which is empty if there is none."""
        with expecting(f"{self.name}/{self.MANIFEST}", "the manifest of a run"):
            return {**(self.manifest() or {"settings": {}})["settings"]}

    def implies_finish(self) -> bool:
        """Whether there are results here of a run that names no protocol, and so offered Finish."""
        stored = self.settings()
        return bool(stored and "protocol" not in stored and (self.sizes(RECORDS) or self.sizes(JOURNAL)))

    def ids_in(self, subfolder: str) -> set[str]:
        """The ids of the queries that have a record, or a trajectory."""
        return {name[:-5] for name in self.sizes(subfolder) if name.endswith(".json") and not name.startswith(".")}

    def finished(self, ids: Iterable[str]) -> dict[str, Record]:
        """The records of those queries that have a whole answer."""
        sizes = self.sizes()
        present = {key: size for key in ids if (size := sizes.get(answer_name(key, self._method)))}
        return {each.query_id: each for each in self.each(lambda key: self.done(key, present[key]), present) if each}

    def done(self, query_id: str, size: int | None = None) -> Record | None:
        """The record of a query that has a whole answer. A file of the recorded `size` need not be read."""
        record = self.record(query_id)
        return record if record and record.whole and (size == record.answer_bytes or self.answer(query_id)) else None

    def mark(self, query_id: str) -> str:
        """A note on a query that outlives the process which set it, but not the run."""
        return (self.read(f"{SCRATCH}/{query_id}.mark") or b"").decode()

    def set_mark(self, query_id: str, mark: str) -> None:
        self.write(f"{SCRATCH}/{query_id}.mark", mark.encode())

    def record(self, query_id: str) -> Record | None:
        """None if it is missing or damaged."""
        with suppress(ValueError):
            return _RECORD.validate_python(self.load(f"{RECORDS}/{query_id}.json"))
        return None

    def answer(self, query_id: str) -> dict[str, Any]:
        return self.load(answer_name(query_id, self._method))

    def keep(self, record: Record, trajectory: Trajectory | None = None) -> Record:
        """Store how a query went. One that failed has no trajectory."""
        data = json.dumps(answer_file(trajectory), indent=2).encode() if trajectory else b""
        record = replace(record, answer_bytes=len(data))
        if trajectory:
            self.write(f"{TRAJECTORIES}/{record.query_id}.json", trajectory.encode())
        self.write(f"{RECORDS}/{record.query_id}.json", json.dumps(asdict(record), indent=2).encode())
        if data:
            self.write(answer_name(record.query_id, self._method), data)
        return record


_RECORD = TypeAdapter(Record)
