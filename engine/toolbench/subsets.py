"""The benchmark's six subsets, and the files that list their test queries."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from engine.core.errors import InputError
from engine.core.files import read_records

SUBSETS = ("G1_instruction", "G1_category", "G1_tool", "G2_instruction", "G2_category", "G3_instruction")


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
