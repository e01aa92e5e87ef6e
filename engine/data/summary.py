"""Count what is written and what is left out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from engine.core.errors import InputError
from engine.data.examples import Item
from engine.data.solutions import Dropped, Remark


@dataclass(slots=True)
class Summary:
    """The counts are by reason, and `first` names one place for each. A tree is one of the `source`."""

    kind: str
    format: str
    source: str = "trees"
    trees: int = 0
    written: int = 0
    dropped_trees: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    remarks: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)

    def kept(self, trees: Iterable[Iterable[Item]], watch: Callable[[Item], None] | None = None) -> Iterator[Any]:
        """Count the items of each tree, and yield those to write. Raises `InputError` at the end if there is none."""
        for items in trees:
            self.trees += 1
            for item in items:
                if watch:
                    watch(item)
                if isinstance(item, Dropped):
                    (self.dropped_trees if item.tree else self.dropped)[item.reason] += 1
                    self.first.setdefault(item.reason, ": ".join(filter(None, (item.place, item.detail))))
                elif isinstance(item, Remark):
                    self.remarks[item.text] += 1
                    self.first.setdefault(item.text, item.place)
                else:
                    self.written += 1
                    yield item
        if not self.written:
            reasons = (self.dropped_trees + self.dropped).most_common(3)
            causes = "; ".join(f"{count} dropped: {reason}, as in {self.first[reason]}" for reason, count in reasons)
            raise InputError(f"no {self.kind} are left of {self.trees} {self.source} ({causes})")

    def lines(self) -> list[str]:
        lines = [f"{self.written:,} {self.kind} in the {self.format} format, from {self.trees:,} {self.source}"]
        steps = "replies" if (self.format, self.kind) == ("messages", "rows") else self.kind
        groups = {f"{self.source} dropped": self.dropped_trees, f"{steps} dropped": self.dropped, "times": self.remarks}
        for label, counts in groups.items():
            lines += [f"{n:,} {label}: {why} (first: {self.first[why]})" for why, n in counts.most_common()]
        return lines
