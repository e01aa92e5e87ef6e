"""Read a finished run: its totals, and its trajectories, whether it is ours or a folder of ToolBench's answer files."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from statistics import fmean
from typing import Any

from engine.core.errors import expecting
from engine.core.folder import Folder
from engine.core.tables import write_parquet
from engine.core.trajectory import Trajectory
from engine.inference.plan import Plan
from engine.inference.run_folder import SUMMARY, TRAJECTORIES, Record, RunFolder
from engine.search.rules import Counts
from engine.tasks.scoring import CHECKS
from engine.toolbench.answers import answer_name
from engine.toolbench.importer import import_answer
from engine.toolbench.subsets import id_order

_ANSWER_FILE = re.compile(r"([^_.][^_]*)_(.+)\.json")
_CAUSES_SHOWN = 5


@dataclass(frozen=True, slots=True)
class StoredRun:
    """`files` names the file of each query that was searched to its end. Only a run of ours has `settings`."""

    folder: RunFolder
    method: str
    files: dict[str, str]
    settings: dict[str, Any] = field(default_factory=dict)

    def trajectory(self, query_id: str) -> Trajectory:
        """An answer file is imported, and gains what its record knows. Raises `InputError` for a damaged file."""
        name = self.files[query_id]
        with expecting(f"{self.folder.name}/{name}", "a trajectory" if "/" in name else "an answer file"):
            fields = json.loads(self.folder.read(name) or b"")
            if "/" in name:
                return Trajectory.decode(fields)
            trajectory = import_answer(fields, query_id, self.method)
            # The file marks a branch that was too deep only as pruned.
            limit = fields.get("forward_args", {}).get("single_chain_max_step") or math.inf
            for node in trajectory.nodes:
                node.end = "depth" if node.end == "pruned" and node.depth >= limit else node.end
        if self.settings and (record := self.folder.record(query_id)):
            trajectory.stop, trajectory.seconds, trajectory.counts = record.stop, record.seconds, asdict(record.counts)
            trajectory.solved, trajectory.score = record.solved, record.score
        return trajectory


def find_runs(location: str, wanted: str | None = None) -> list[StoredRun]:
    """The run in a folder of ours, or one run for each method of which a folder has answer files.

    A file counts as an answer file if its name holds one of ToolBench's methods, or the `wanted` one.
    """
    folder = RunFolder(location)
    names = sorted(name for name in folder.sizes() if not name.startswith("."))
    if RunFolder.MARKER in folder.load(RunFolder.MANIFEST):
        ending = answer_name("", method := str((settings := folder.settings()).get("method")))
        files = {name.removesuffix(ending): name for name in names if name.endswith(ending)}
        files |= {key: f"{TRAJECTORIES}/{key}.json" for key in folder.ids_in(TRAJECTORIES)}
        return [StoredRun(folder, method, {key: files[key] for key in sorted(files, key=id_order)}, settings)]
    methods: dict[str, dict[str, str]] = {}
    for found in sorted(filter(None, map(_ANSWER_FILE.fullmatch, names)), key=lambda found: id_order(found[1])):
        if any(word in found[2] for word in ("CoT", "DFS", wanted) if word):
            methods.setdefault(found[2], {})[found[1]] = found[0]
    return [StoredRun(folder, method, files) for method, files in sorted(methods.items())]


class Run:
    """`records` has one entry for each query, in the file's order. `summary` is what `--json` prints."""

    def __init__(self, location: str, plan: Plan, records: list[Record], *, resumed: int, seconds: float) -> None:
        self._location = location
        self.folder = Folder(location).name
        self.records = records
        self.summary = {
            "folder": self.folder,
            "format": plan.model.format,
            "protocol": plan.pack.protocol,
            "runner": ", ".join(sorted({record.runner for record in records if record.runner})) or None,
            "sees_check": plan.settings.sees_check,
            **_totals(records),
            "resumed": resumed,
            "seconds": round(seconds, 2),
        }

    @property
    def ok(self) -> bool:
        """Whether every query was searched to its end."""
        return all(record.whole for record in self.records)

    @cached_property
    def _stored(self) -> StoredRun:
        return find_runs(self._location)[0]

    def trajectory(self, query_id: str | int) -> Trajectory:
        """A query's search. Raises KeyError if it has none."""
        return self._stored.trajectory(str(query_id))

    def answer(self, query_id: str | int) -> dict[str, Any]:
        """A query's answer file, in ToolBench's format. Raises KeyError if it has none."""
        if str(query_id) not in self._stored.files:
            raise KeyError(query_id)
        return self._stored.folder.load(answer_name(str(query_id), self._stored.method))

    def __repr__(self) -> str:
        return f"Run({self.summary})"


def _totals(records: list[Record]) -> dict[str, Any]:
    statuses = Counter(record.status for record in records)
    counts = {f.name: sum(getattr(record.counts, f.name) for record in records) for f in fields(Counts)}
    share = counts["cached_tokens"] / counts["prompt_tokens"] if counts["prompt_tokens"] else 0.0
    checked = sum(record.solved is not None for record in records)
    return {
        "queries": len(records),
        **{status: statuses[status] for status in ("answered", "unanswered", "failed", "missing")},
        "solved": sum(bool(record.solved) for record in records) if checked else None,
        "checked": checked,
        "scores": _scores(records),
        **counts,
        "cached_share": round(share, 4),
        "in_doubt": [{"query_id": record.query_id, **call} for record in records for call in record.in_doubt],
        "errors": dict(Counter(record.error for record in records if record.error).most_common(_CAUSES_SHOWN)),
    }


def _scores(records: list[Record]) -> dict[str, float | None] | None:
    """Each scorer's mean over the cases that it applies to."""
    scores = [record.score for record in records if record.score]
    names = (*CHECKS, "value") if any(score.value is not None for score in scores) else CHECKS
    given = {name: [value for score in scores if (value := getattr(score, name)) is not None] for name in names}
    return {name: round(fmean(values), 4) if values else None for name, values in given.items()} if scores else None


def write_summary(folder: RunFolder, records: Iterable[Record]) -> None:
    kinds = {"answer": "bool", "state": "bool", "steps": "bool", "step_ratio": "float64", "value": "float64"}
    columns = dict.fromkeys(("query_id", "status", "stop", "error", "final_answer", "in_doubt"), "string")
    columns |= {"solved": "bool", **{f"score_{name}": kind for name, kind in kinds.items()}, "seconds": "float64"}
    columns |= {each.name: "int64" for each in fields(Counts)}
    rows = [
        asdict(record)
        | asdict(record.counts)
        | {"in_doubt": json.dumps(record.in_doubt) if record.in_doubt else None}
        | {f"score_{name}": getattr(record.score, name, None) for name in kinds}
        for record in records
    ]
    folder.write(SUMMARY, write_parquet(columns, rows, folder.MARKER, folder.VERSION))
