"""Order a part from one of two suppliers, of which one is often down.

An attempt has a single order, and a failed one spends it. A chain that picks the wrong supplier is therefore
lost, while a search can back up to before the order. Test machines and suppliers are unseen in training.
"""

import random
from collections.abc import Iterator
from dataclasses import replace

from engine.tasks.suite import Case, Split, Step, Suite
from engine.tools.function import action, observation
from engine.tools.tool import Tool

_OUTAGE_RATE = 0.8
_MACHINES = {
    "train": ("lathe", "pump", "oven", "crane", "mixer", "drill", "boiler", "loom", "press", "fan"),
    "test": ("kiln", "winch", "mower", "grinder", "dryer", "turbine", "scanner", "freezer"),
}
_SUPPLIERS = {
    "train": ("Alder", "Birch", "Cedar", "Elm", "Hazel", "Larch", "Maple", "Pine"),
    "test": ("Amber", "Coral", "Flint", "Jade", "Onyx", "Pearl"),
}


class Workshop(Tool):
    def __init__(self, machine: str, part: str, suppliers: list[str], down: str | None, receipt: str) -> None:
        super().__init__()
        self._machine, self._part, self._receipt = machine, part, receipt
        self._suppliers, self._down = suppliers, down
        self._spent = False
        self._ordered: list[str] = []

    @observation
    def get_part(self, machine: str) -> str:
        """The code of the part that a machine needs."""
        if machine.lower() != self._machine:
            raise LookupError(f"only the {self._machine} needs a part")
        return self._part

    @action(irreversible=False)
    def order(self, supplier: str, part: str) -> str:
        """Order a part. Returns the receipt. Works once, even if it fails."""
        if supplier.title() not in self._suppliers:
            raise LookupError(f"the suppliers are {' and '.join(self._suppliers)}")
        if part != self._part:
            raise LookupError("no part has this code")
        if self._spent:
            raise RuntimeError("the one order is spent")
        self._spent = True
        if supplier.title() == self._down:
            raise RuntimeError(f"{self._down} is down, and the one order is spent")
        self._ordered.append(part)
        return self._receipt

    def read_state(self) -> list[str]:
        return list(self._ordered)


def _case(machine: str, part: str, suppliers: list[str], down: str | None, receipt: str) -> Case:
    supplier = next(name for name in suppliers if name != down)
    return Case(
        f"Order the part for the {machine} from {' or '.join(suppliers)}.",
        answer=receipt,
        state=[part],
        steps=(
            Step("get_part", {"machine": machine}, f"I need the part for the {machine}."),
            Step("order", {"supplier": supplier, "part": part}, f"I order {part} from {supplier}."),
        ),
        setup={"machine": machine, "part": part, "suppliers": suppliers, "down": down, "receipt": receipt},
    )


def _draw(dice: random.Random, split: Split) -> Iterator[Case]:
    while True:
        suppliers = dice.sample(_SUPPLIERS[split], 2)
        down = dice.choice(suppliers) if dice.random() < _OUTAGE_RATE else None
        part, receipt = f"K{dice.randrange(10, 100)}", f"R{dice.randrange(100, 1000)}"
        yield _case(dice.choice(_MACHINES[split]), part, suppliers, down, receipt)


def _unlucky(case: Case, down: str) -> Case:
    return replace(case, setup=case.setup | {"down": down})


SUITE = Suite(
    draw=_draw,
    environment=lambda case: Workshop(**case.setup),
    system="You order a spare part by calling functions, then call Finish with the receipt alone.\n"
    "If the order fails, give up. If an earlier attempt failed, use the other supplier.",
    examples=[
        _case("pump", "K27", ["Elm", "Pine"], "Elm", "R604"),
        _unlucky(_case("oven", "K81", ["Cedar", "Alder"], None, "R135"), "Cedar"),
        _case("loom", "K53", ["Birch", "Hazel"], None, "R972"),
    ],
    depth=10,
    coached=True,
)
