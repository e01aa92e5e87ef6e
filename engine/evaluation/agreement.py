"""How often the judge agrees with the exact scorers, or with a file of labels."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from engine.core.errors import InputError
from engine.core.files import read_records
from engine.evaluation import stats
from engine.evaluation.board import UNRECORDED
from engine.evaluation.field import Field
from engine.evaluation.grading import Grades, Key
from engine.evaluation.results import Agreement
from engine.evaluation.votes import outcome
from engine.toolbench.sheets import plain_cell, read_sheet
from engine.toolbench.subsets import query_id

_LABELS = {
    **dict.fromkeys(("solved", "true", "1", "1.0", "yes", "passed"), "solved"),
    **dict.fromkeys(("unsolved", "false", "0", "0.0", "no", "failed"), "unsolved"),
    "unsure": "unsure",
}
#: In the order of a `Key`.
_PLACES = ("run", "subset", "repeat")


def read_labels(path: str, field: Field) -> dict[Key, str]:
    """Each label needs as much of `run`, `subset` and `repeat` as it takes to name one attempt."""
    by_id: dict[str, list[Key]] = {}
    for subset, key in field.queries():
        for run, repeats in field.attempts(subset, key).items():
            by_id.setdefault(key, []).extend((run, subset, repeat, key) for repeat in range(len(repeats)))
    labels: dict[Key, str] = {}
    for place, record in _records(path):
        if not isinstance(record, dict) or "query_id" not in record or "label" not in record:
            raise InputError(f"{place}: expected a query_id and a label")
        label = _LABELS.get(str(record["label"]).strip().lower().removeprefix("answerstatus."))
        if label is None:
            raise InputError(f"{place}: the label is Solved, Unsolved or Unsure, not {repr(record['label'])[:80]}")
        wanted = {name: plain_cell(str(record[name])) for name in _PLACES if record.get(name) not in (None, "")}
        key = query_id(record["query_id"], place)
        found = [
            attempt
            for attempt in by_id.get(key, ())
            if all(str(attempt[_PLACES.index(name)]) == given for name, given in wanted.items())
        ]
        if not found:
            where = "".join(f", {name} {given[:80]}" for name, given in wanted.items())
            raise InputError(f"{place}: this evaluation has no such attempt (query {key}{where})")
        if len(found) > 1:
            raise InputError(f"{place}: there are {len(found)} attempts at query {key}; add run, subset or repeat")
        if labels.setdefault(found[0], label) != label:
            raise InputError(f"{place}: query {key} is labelled twice, in different ways")
    if not labels:
        raise InputError(f"{path}: there are no labels")
    return labels


def _records(path: str) -> Iterator[tuple[str, Any]]:
    if Path(path).suffix.lower() in (".csv", ".tsv"):
        return read_sheet(path, "query_id")
    return ((f"{path}: entry {number}", record) for number, record in enumerate(read_records(path), 1))


def exact_labels(grades: Grades) -> dict[Key, str]:
    return {
        (run, subset, repeat, key): graded.outcome
        for (subset, key), runs in grades.items()
        for run, repeats in runs.items()
        for repeat, graded in enumerate(repeats)
        if graded.attempt.solved is not None
    }


def agreements(against: str, labels: Mapping[Key, str], grades: Grades) -> list[Agreement]:
    """One for each judge. What it was not shown is left out, since a rule settled that, and so are its errors."""
    judged: dict[str, dict[tuple[str, str], list[tuple[str, str]]]] = {}
    for (run, subset, repeat, key), label in labels.items():
        opinion = grades[subset, key][run][repeat].opinion
        if opinion and (verdict := outcome(opinion)) != "judge_error":
            judged.setdefault(opinion.judge or UNRECORDED, {}).setdefault((subset, key), []).append((label, verdict))
    return [_agreement(judge, against, list(queries.values())) for judge, queries in judged.items()]


def _agreement(judge: str, against: str, queries: list[list[tuple[str, str]]]) -> Agreement:
    pairs = [pair for query in queries for pair in query]
    confusion: dict[str, dict[str, int]] = {}
    for (label, verdict), count in sorted(Counter(pairs).items()):
        confusion.setdefault(label, {})[verdict] = count
    return Agreement(
        judge=judge,
        against=against,
        answers=len(pairs),
        rate=stats.pooled_rate([[float(label == verdict) for label, verdict in query] for query in queries]),
        baseline=100 * max(sum(verdicts.values()) for verdicts in confusion.values()) / len(pairs),
        kappa=stats.kappa(pairs),
        confusion=confusion,
    )
