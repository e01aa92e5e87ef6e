"""A finished run: its totals, and its records as Parquet."""

import json
from collections import Counter
from dataclasses import asdict, fields
from statistics import fmean
from typing import Any

from engine.runs.plan import Plan
from engine.runs.records import Record
from engine.runs.store import FORMAT_VERSION, SUMMARY, RunStore
from engine.search.budget import Counts

_CAUSES_SHOWN = 5
_SCORERS = ("answer", "state", "steps", "step_ratio")


class Run:
    """`records` has one entry for each query, in the file's order. `summary` is what `--json` prints."""

    def __init__(self, store: RunStore, plan: Plan, records: list[Record], *, resumed: int, seconds: float) -> None:
        self._store = store
        self.folder = store.folder.name
        self.records = records
        self.summary = {
            "folder": self.folder,
            "format": plan.format,
            "protocol": plan.pack.protocol,
            "runner": ", ".join(sorted({record.runner for record in records if record.runner})) or None,
            **_totals(records),
            "resumed": resumed,
            "seconds": round(seconds, 2),
        }

    @property
    def ok(self) -> bool:
        """Whether every query has an answer file."""
        return all(record.whole for record in self.records)

    def answer(self, query_id: str | int) -> dict[str, Any]:
        """A query's answer file. Raises KeyError if it has none."""
        known = any(record.query_id == str(query_id) for record in self.records)
        answer = self._store.answer(str(query_id)) if known else None
        if answer is None:
            raise KeyError(query_id)
        return answer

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
    given = {name: [value for score in scores if (value := getattr(score, name)) is not None] for name in _SCORERS}
    return {name: round(fmean(values), 4) if values else None for name, values in given.items()} if scores else None


def write_parquet(store: RunStore, records: list[Record]) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    texts = [(name, pa.string()) for name in ("query_id", "status", "stop", "error", "final_answer", "in_doubt")]
    numbers = [(field.name, pa.int64()) for field in fields(Counts)]
    scores = [(f"score_{name}", pa.float64() if name == "step_ratio" else pa.bool_()) for name in _SCORERS]
    schema = pa.schema(
        [*texts, ("solved", pa.bool_()), *scores, ("seconds", pa.float64()), *numbers],
        metadata={"toolgrove_run": str(FORMAT_VERSION)},
    )
    rows = [
        asdict(record)
        | asdict(record.counts)
        | {"in_doubt": json.dumps(record.in_doubt) if record.in_doubt else None}
        | {f"score_{name}": getattr(record.score, name, None) for name in _SCORERS}
        for record in records
    ]
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows, schema), sink)
    store.folder.write(SUMMARY, sink.getvalue().to_pybytes())
