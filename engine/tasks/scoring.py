"""Exact checks of a final answer."""

from decimal import Decimal, InvalidOperation


def matches(answer: str | None, expected: str) -> bool:
    """The whole answer must be the expected one, apart from case, outer spaces and a final full stop.

    Numbers are compared by value, so `12.0` matches `12`.
    """
    if answer is None:
        return False
    given, wanted = (text.strip().removesuffix(".").casefold() for text in (answer, expected))
    try:
        return given == wanted or Decimal(given) == Decimal(wanted)
    except InvalidOperation:
        return False
