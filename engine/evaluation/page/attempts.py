"""The attempts as data for the page's script.

The list needs a few fields of each, so those are plain JSON. Answers and trees are most of the bytes: they are
compressed in small batches, and the page unpacks only the batch that is being looked at.
"""

import base64
import gzip
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from engine.evaluation.results import QueryResult, Step

BATCH = 32
_LISTED = ("run", "subset", "query_id", "repeat", "outcome", "cause", "preference", "tokens", "tool_calls")
_DETAILS = ("reason", "final_answer", "votes", "model_calls", "seconds", "cost")
_STEP = tuple(field.name for field in fields(Step))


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
        | {"tree": [{name: getattr(step, name) for name in _STEP} for step in attempt.tree]}
        for attempt in attempts
    ]
    return base64.b64encode(gzip.compress(json.dumps(details).encode(), compresslevel=6, mtime=0)).decode()
