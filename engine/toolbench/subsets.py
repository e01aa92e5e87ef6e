"""The benchmark's six subsets: the files that list their test queries, and ToolEval's leaderboard CSV."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.core.errors import InputError
from engine.core.files import read_records
from engine.core.tables import read_sheet

SUBSETS = ("G1_instruction", "G1_category", "G1_tool", "G2_instruction", "G2_category", "G3_instruction")
OVERALL = ""
_RATE, _ERROR = "winrate", "stderror"
_SPELLING = {name.lower(): name for name in SUBSETS}


def in_order(subsets: Iterable[str]) -> list[str]:
    """The six as the papers list them, then the others by name."""
    return sorted(set(subsets), key=lambda name: (SUBSETS.index(name) if name in SUBSETS else len(SUBSETS), name))


def id_order(query_id: str) -> list[tuple[int, str]]:
    """A sort key that puts 9 before 10."""
    return [(len(part), part) for part in query_id.split("-")]


def query_id(value: Any, place: str) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | str) or not str(value).strip():
        raise InputError(f"{place}: a query id is text or a whole number, not {repr(value)[:80]}")
    return str(value).strip()


def read_test_ids(path: str | Path) -> list[str]:
    """From an object keyed by id, a list of ids, or a query file."""
    ids: list[str] = []
    for index, record in enumerate(read_records(path)):
        values = [record]
        if isinstance(record, dict) and ("query" in record or "query_id" in record):
            values = [index if record.get("query_id") is None else record["query_id"]]
        elif isinstance(record, dict):
            if nested := next((key for key, value in record.items() if isinstance(value, list)), None):
                raise InputError(f"{path}: expected an object keyed by query id, but {nested[:80]} holds a list")
            values = list(record)
        ids += [query_id(value, f"{path}: entry {index + 1}") for value in values]
    if not ids:
        raise InputError(f"{path}: there are no test ids")
    return list(dict.fromkeys(ids))


def listed_ids(location: str, subset: str, *, only: bool) -> list[str]:
    """`location` is a folder of `<subset>.json`, or the file itself if `subset` is the `only` one."""
    if Path(location).is_dir():
        return read_test_ids(Path(location, f"{subset}.json"))
    if not only and Path(location).exists():
        raise InputError(f"{location}: there are several subsets, so --test_ids must be a folder of <subset>.json")
    return read_test_ids(location)


@dataclass(frozen=True, slots=True)
class Standing:
    """Win rates in percent, each with its standard error if the file has one, by subset and `OVERALL`."""

    method: str
    rates: dict[str, tuple[float, float | None]]


def read_leaderboard(path: str) -> list[Standing]:
    """A file in which most rates are at most 1 holds fractions, and any other percentages."""
    rows = []
    for place, cells in read_sheet(path, "Method"):
        joined = {name.replace("win_rate", _RATE).replace("std_error", _ERROR): text for name, text in cells.items()}
        texts = {name: text for name, text in joined.items() if name.endswith((_RATE, _ERROR)) and text}
        if not cells["method"] or not any(name.endswith(_RATE) for name in texts):
            raise InputError(f"{place}: a row needs a Method and a WinRate")
        rows.append((place, cells["method"], texts))
    if not rows:
        raise InputError(f"{path}: there are no rows")
    bare = [
        _percent(text, 1, f"{place}: {name}")
        for place, _, texts in rows
        for name, text in texts.items()
        if name.endswith(_RATE) and "%" not in text
    ]
    scale = 100 if bare and statistics.median(bare) <= 1 else 1
    standings = []
    for place, method, texts in rows:
        percent = {name: _percent(text, scale, f"{place}: {name}") for name, text in texts.items()}
        rates = {}
        for prefix in (name.removesuffix(_RATE) for name in percent if name.endswith(_RATE)):
            subset = prefix.rstrip("_")
            rates[_SPELLING.get(subset, subset)] = (percent[prefix + _RATE], percent.get(prefix + _ERROR))
        standings.append(Standing(method, rates))
    return standings


def _percent(text: str, scale: int, place: str) -> float:
    """No rate reaches a thousand, so a comma can only be the decimal mark."""
    scale = 1 if "%" in text else scale
    try:
        number = float(text.removesuffix("%").replace(",", ".")) * scale
    except ValueError:
        number = math.nan
    if not 0 <= number <= 100:
        raise InputError(f"{place}: expected a number from 0 to {100 // scale}, not {text[:80]!r}")
    return round(number, 10)
