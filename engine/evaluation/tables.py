"""The results as flat tables, in Parquet and CSV."""

from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Any

from engine.evaluation.results import FORMAT_VERSION, QueryResult, Results
from engine.toolbench.sheets import write_sheet

MEAN = "mean"
_TEXTS = {"run", "subset", "judge", "query_id", "query", "outcome", "cause", "reason", "final_answer", "votes"}
_TEXTS |= {"preference"}
_WHOLE = {"repeat", "repeats", "solved", "unsolved", "unsure", "missing", "failed", "judge_errors"}


def table_files(results: Results) -> Iterator[tuple[str, bytes]]:
    """Each file's name and content. Parquet holds text as it is; CSV guards it against spreadsheets."""
    import pyarrow as pa
    import pyarrow.parquet

    for name, rows in (("leaderboard", list(_leaderboard(results))), ("queries", list(map(_query, results.queries)))):
        header = list(dict.fromkeys(column for row in rows for column in row))
        kinds = [pa.string() if c in _TEXTS else pa.int64() if c in _WHOLE else pa.float64() for c in header]
        schema = pa.schema(zip(header, kinds, strict=True), metadata={"toolgrove_evaluation": str(FORMAT_VERSION)})
        sink = pa.BufferOutputStream()
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows, schema), sink)
        yield f"{name}.parquet", sink.getvalue().to_pybytes()
        # Excel reads a file without the byte order mark in the system's code page.
        yield f"{name}.csv", "\ufeff".encode() + write_sheet(header, (map(row.get, header) for row in rows))


def _leaderboard(results: Results) -> Iterator[dict[str, Any]]:
    for row in results.rows:
        for subset, score in ((MEAN, row.overall), *row.subsets.items()):
            cells: dict[str, Any] = {"run": row.name, "subset": subset, "judge": row.judge, "repeats": row.repeats}
            for name, rate in {"pass_rate": score.pass_rate, "win_rate": score.win_rate, **score.rates}.items():
                ends = (rate.value, rate.low, rate.high) if rate else (None, None, None)
                cells |= zip((name, f"{name}_low", f"{name}_high"), ends, strict=True)
            if not row.imported:
                cells |= asdict(score.tally) | score.means | (asdict(row.spend) if score is row.overall else {})
            yield cells


def _query(query: QueryResult) -> dict[str, Any]:
    cells = {field.name: getattr(query, field.name) for field in fields(query) if field.name != "tree"}
    return cells | {"votes": " ".join(query.votes)}
