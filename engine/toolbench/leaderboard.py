"""ToolEval's leaderboard CSV: `Method`, then `WinRate` and `StdError`, overall and as `<subset>_WinRate`."""

import math
import statistics
from dataclasses import dataclass

from engine.core.errors import InputError
from engine.toolbench.sheets import read_sheet
from engine.toolbench.subsets import SUBSETS

OVERALL = ""
_RATE, _ERROR = "winrate", "stderror"
_SPELLING = {name.lower(): name for name in SUBSETS}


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
