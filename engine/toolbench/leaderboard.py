"""ToolEval's leaderboard CSV: `Method`, then `WinRate` and `StdError`, overall and as `<subset>_WinRate`."""

import math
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
    """A file in which no rate is above 1 holds fractions, and any other percentages."""
    rows = []
    for place, cells in read_sheet(path, "Method"):
        texts = {name: text for name, text in cells.items() if name.endswith((_RATE, _ERROR)) and text}
        if not cells["method"] or not any(name.endswith(_RATE) for name in texts):
            raise InputError(f"{place}: a row needs a Method and a WinRate")
        rows.append((cells["method"], texts, {name: _number(text, f"{place}: {name}") for name, text in texts.items()}))
    if not rows:
        raise InputError(f"{path}: there are no rows")
    fractions = all(n <= 1 for _, texts, numbers in rows for name, n in numbers.items() if "%" not in texts[name])
    standings = []
    for method, texts, numbers in rows:
        percent = {name: n * 100 if fractions and "%" not in texts[name] else n for name, n in numbers.items()}
        rates = {}
        for prefix in (name.removesuffix(_RATE) for name in percent if name.endswith(_RATE)):
            subset = prefix.rstrip("_ ")
            rates[_SPELLING.get(subset, subset)] = (percent[prefix + _RATE], percent.get(prefix + _ERROR))
        standings.append(Standing(method, rates))
    return standings


def _number(text: str, place: str) -> float:
    """No rate reaches a thousand, so a comma can only be the decimal mark."""
    try:
        number = float(text.removesuffix("%").replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 <= number <= 100:
        raise InputError(f"{place}: expected a number from 0 to 100, not {text[:80]!r}")
    return number
