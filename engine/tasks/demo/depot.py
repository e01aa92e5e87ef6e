"""The records of a made-up garden depot. No model can know them, so an answer has to come from a call."""

from typing import TypeVar

from engine.tools.function import observation

T = TypeVar("T")

_PRICES = {
    "rake": 14,
    "shovel": 23,
    "hose": 31,
    "ladder": 87,
    "bucket": 6,
    "lantern": 19,
    "axe": 42,
    "rope": 11,
}
_STOCK = {
    "rake": 52,
    "shovel": 17,
    "hose": 64,
    "ladder": 5,
    "bucket": 120,
    "lantern": 38,
    "axe": 9,
    "rope": 73,
}
_ORDERS = {"A17": "hose", "B42": "ladder", "C08": "bucket", "D55": "lantern", "E31": "axe", "G90": "rope"}


@observation
def get_price(item: str) -> int:
    """Get the price in dollars of one unit of an item.

    Args:
        item: The item's name, in the singular.
    """
    return _look_up(_PRICES, item.lower(), "item")


@observation
def get_stock(item: str) -> int:
    """Get how many units of an item are in stock.

    Args:
        item: The item's name, in the singular.
    """
    return _look_up(_STOCK, item.lower(), "item")


@observation
def get_order_item(order: str) -> str:
    """Get the name of the item that an order is for.

    Args:
        order: The order's number, which is a letter and two digits.
    """
    return _look_up(_ORDERS, order.upper(), "order")


@observation
def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def _look_up(table: dict[str, T], key: str, kind: str) -> T:
    if key not in table:
        raise LookupError(f"there is no {kind} {key!r}; use one of {', '.join(table)}")
    return table[key]
