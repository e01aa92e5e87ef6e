"""Python tools for `toolgrove infer --tools examples/tools.py`."""

import datetime

from engine import observation


@observation
def days_between(start: datetime.date, end: datetime.date) -> int:
    """Count the days from one date to another.

    Args:
        start: The first date, as YYYY-MM-DD.
        end: The second date, as YYYY-MM-DD.
    """
    return (end - start).days


@observation
def count_letter(word: str, letter: str) -> int:
    """Count how often a letter occurs in a word."""
    return word.lower().count(letter.lower())
