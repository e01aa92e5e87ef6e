"""Put the page together. Its policy allows one style sheet and one script, by their hashes, and no request.

The list needs a few fields of each, so those are plain JSON. Answers and trees are most of the bytes: they are
compressed in small batches, and the page unpacks only the batch that is being looked at.
"""

import base64
import gzip
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import jinja2

from engine.core.literals import encodable
from engine.core.trajectory import TreeRow
from engine.core.version import __version__
from engine.evaluation.page import charts, tables
from engine.evaluation.page.tables import amount, interval, metrics, ranked, words
from engine.evaluation.results import FORMAT_VERSION, QueryResult, Results

BATCH = 32
_LISTED = ("run", "subset", "query_id", "repeat", "outcome", "cause", "preference", "tokens", "tool_calls")
_DETAILS = ("reason", "final_answer", "votes", "model_calls", "seconds", "cost", "about")
_STEP = [each.name for each in fields(TreeRow)]
#: Each comes after those that it imports.
_SCRIPTS = "dom address markdown values endings map tree verdict explorer controls attempts"
_IMPORT = re.compile(r"^import .*\n", re.MULTILINE)
_HERE = Path(__file__).parent


@dataclass(frozen=True, slots=True)
class Packed:
    """A row of the `index` has its `columns`, and then its place in `queries`, since runs share their texts."""

    index: dict[str, Any]
    batches: list[str]


def pack(attempts: Sequence[QueryResult]) -> Packed:
    """The attempts at one query come together, which is also what compresses best."""
    grouped: dict[tuple[str, str], list[QueryResult]] = {}
    for attempt in attempts:
        grouped.setdefault((attempt.subset, attempt.query_id), []).append(attempt)
    ordered = [attempt for group in grouped.values() for attempt in group]
    texts: dict[str, int] = {}
    rows = [[*(getattr(a, name) for name in _LISTED), texts.setdefault(a.query, len(texts))] for a in ordered]
    index = {"columns": _LISTED, "rows": rows, "queries": list(texts), "batch": BATCH}
    return Packed(index, [_compressed(ordered[start : start + BATCH]) for start in range(0, len(ordered), BATCH)])


def _compressed(attempts: Sequence[QueryResult]) -> str:
    details = [
        {name: getattr(attempt, name) for name in _DETAILS}
        | {"steps": [{name: getattr(step, name) for name in _STEP} for step in attempt.tree]}
        for attempt in attempts
    ]
    return base64.b64encode(gzip.compress(json.dumps(details).encode(), compresslevel=6, mtime=0)).decode()


def render(results: Results) -> str:
    style = _joined("page.css", "tree.css")
    script = _IMPORT.sub("", _joined(*(f"{name}.js" for name in _SCRIPTS.split())))
    runs = ranked(results)
    by_subset = metrics(score for row in results.rows for score in row.subsets.values())
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"words": words, "amount": amount, "interval": interval, "percent": charts.percent}
    page = environment.get_template("page.html").render(
        results=results,
        version=__version__,
        format_version=FORMAT_VERSION,
        policy=f"default-src 'none'; style-src '{_hash(style)}'; script-src '{_hash(script)}'; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'",
        style=style,
        script=script,
        runs=runs,
        leaderboard=tables.leaderboard(runs, results),
        spending=tables.spending(runs),
        comparisons=tables.comparisons(runs, results.comparisons),
        subsets=[
            {
                "metric": metric,
                "bars": charts.subset_bars(runs, results.subsets, metric),
                "radar": charts.radar(runs, results.subsets, metric),
                "table": tables.subsets(runs, results.subsets, metric),
            }
            for metric in by_subset
        ],
        scatter=charts.scatter(runs),
        failures=charts.failure_bars(runs),
        attempts=pack(results.queries),
    )
    return encodable(page)


def _joined(*names: str) -> str:
    return "\n".join((_HERE / "static" / name).read_text(encoding="utf-8") for name in names)


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
