"""Finished runs for the viewer: their queries paired up, and one attempt at a time as a whole tree."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from engine.core.files import read_object, read_records
from engine.core.tools import Code
from engine.evaluation.attempts import MISSING, Attempt, from_answer_file
from engine.evaluation.folders import Part, read_parts
from engine.toolbench.answers import answer_name
from engine.toolbench.converted import expecting
from engine.toolbench.trees import Entry, path_to, read_tree

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class _Found:
    """`file` holds the uncut tree, if the attempt came from an answer file on this machine."""

    attempt: Attempt
    file: Path | None = None


class Finished:
    """Two runs pair by subset and query id, or by id alone if each is one subset. Raises `InputError`."""

    def __init__(self, locations: Sequence[str], method: str | None = None) -> None:
        self._runs = [_read(location, method) for location in locations]
        by_subset = any(len(parts) > 1 for parts in self._runs)
        rows: dict[tuple[str, str], list[_Found]] = {}
        for column, parts in enumerate(self._runs):
            for part in parts:
                for query_id, attempt in part.attempts.items():
                    row = rows.setdefault((part.subset * by_subset, query_id), [_Found(MISSING)] * len(self._runs))
                    row[column] = _Found(attempt, _file(part, query_id))
        self._rows = list(rows.items())

    def __len__(self) -> int:
        return len(self._rows)

    def index(self) -> Json:
        runs = [{"name": parts[0].owner, "method": parts[0].method, "model": parts[0].model} for parts in self._runs]
        queries = [
            {
                "subset": subset,
                "id": query_id,
                "text": next((found.attempt.answer.query for found in row if found.attempt.answer), ""),
                "outcomes": [_outcome(found.attempt) for found in row],
            }
            for (subset, query_id), row in self._rows
        ]
        return {"runs": runs, "queries": queries}

    def attempts(self, row: int) -> list[Json]:
        return [_shown(found) for found in self._rows[row][1]]


def _read(location: str, method: str | None) -> list[Part]:
    """Beside what `evaluate` reads, one answer file will do."""
    path = Path(location).expanduser().absolute()
    first = next(read_records(path), None) if path.is_file() else None
    if not (isinstance(first, dict) and "answer_generation" in first):
        return read_parts(location, method)
    query_id, _, method = path.stem.partition("_")
    with expecting(location, "an answer file"):
        attempts = {query_id: from_answer_file(first, method)}
    return [Part(place=str(path), owner=path.parent.name, subset="", attempts=attempts, method=method)]


def _file(part: Part, query_id: str) -> Path | None:
    """Converted answers have no method, and no tree beyond their one path."""
    if part.method is None:
        return None
    return next(filter(Path.is_file, [Path(part.place), Path(part.place, answer_name(query_id, part.method))]), None)


def _outcome(attempt: Attempt) -> str:
    if attempt.answer is None:
        return attempt.status
    if attempt.answer.text is None:
        return "gave up" if attempt.gave_up else "no answer"
    return {None: "answered", True: "solved", False: "wrong"}[attempt.solved]


def _shown(found: _Found) -> Json:
    attempt, answer = found.attempt, found.attempt.answer
    text = answer.text if answer else None
    if found.file and answer:
        with expecting(str(found.file), "an answer file"):
            steps = _steps(read_tree(read_object(found.file)), None if text is None else answer.finish)
    else:
        steps = [asdict(step) | {"chosen": step.chosen and text is not None} for step in attempt.tree]
    return {
        "outcome": _outcome(attempt),
        "answer": text,
        "error": attempt.error,
        "stop": attempt.stop,
        "seconds": attempt.seconds,
        "counts": dict(attempt.counts),
        "tools": answer.functions if answer else [],
        "steps": steps,
    }


def _steps(entries: list[Entry], finish: str | None) -> list[Json]:
    """A thought that has one call below it joins that call, as in a live search."""
    ends = [index for index, entry in enumerate(entries) if entry.code == Code.ANSWER and entry.text == finish]
    chosen = set(path_to(entries, ends[-1] if ends else None))
    children = Counter(entry.parent for entry in entries)
    steps: list[Json] = []
    places: list[int] = []
    for index, entry in enumerate(entries):
        above = None if entry.parent is None else entries[entry.parent]
        parent = None if entry.parent is None else places[entry.parent]
        joins = (
            entry.name is not None and above and above.name is None and not above.code and children[entry.parent] == 1
        )
        if parent is not None and joins:
            places.append(parent)
        else:
            places.append(len(steps))
            steps.append({"parent": parent})
        own = {"thought": entry.text} if entry.name is None else {"name": entry.name, "arguments": entry.text}
        steps[places[-1]] |= own | {"observation": entry.observation, "code": entry.code, "chosen": index in chosen}
    return steps
