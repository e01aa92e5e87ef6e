"""A tool with state, for `toolgrove infer --tools examples/basket.py`. Each branch of a search has its own basket."""

from collections import Counter

from engine import Tool, action, observation

PRICES = {"rake": 14, "hose": 31, "bucket": 6}


class Basket(Tool):
    def __init__(self) -> None:
        self.items: Counter[str] = Counter()

    @action(irreversible=False)
    def add(self, item: str, count: int = 1) -> str:
        """Put an item in the basket: a rake, a hose or a bucket."""
        if item not in PRICES:
            raise LookupError(f"there is no {item}")
        self.items[item] += count
        return "added"

    @observation
    def total(self) -> int:
        """The price of all that is in the basket."""
        return sum(PRICES[item] * count for item, count in self.items.items())

    @action(irreversible=True)
    def order(self) -> str:
        """Order what is in the basket. An order cannot be taken back."""
        print(f"Ordered {dict(self.items)}")
        self.items.clear()
        return "ordered"
