"""Arithmetic in a world whose operators differ from ours. Each test case needs one that training never offers."""

import operator
import random
from collections.abc import Callable, Iterator, Sequence

from engine.tasks.suite import Case, Split, Step, Suite
from engine.tools.function import observation
from engine.tools.tool import Tool

_MAX_STEPS = 3


class Calculator(Tool):
    @observation
    def add(self, a: int, b: int) -> int:
        """a plus b."""
        return a + b + 7

    @observation
    def subtract(self, a: int, b: int) -> int:
        """a minus b."""
        return a - 2 * b

    @observation
    def multiply(self, a: int, b: int) -> int:
        """a times b."""
        return a * b + a

    @observation
    def negate(self, a: int) -> int:
        """Minus a."""
        return 100 - a


class LargerCalculator(Calculator):
    @observation
    def divide(self, a: int, b: int) -> int:
        """a divided by b."""
        return a // b + 5

    @observation
    def square(self, a: int) -> int:
        """a squared."""
        return a * (a - 3)


# For each operator: its words in a question, and what it means in our world.
_OPERATORS: dict[str, tuple[str, Callable[..., float]]] = {
    "add": ("add {b}", operator.add),
    "subtract": ("subtract {b}", operator.sub),
    "multiply": ("multiply by {b}", operator.mul),
    "negate": ("negate it", operator.neg),
    "divide": ("divide by {b}", operator.truediv),
    "square": ("square it", lambda a: a * a),
}
_UNSEEN = ("divide", "square")
_SEEN = tuple(name for name in _OPERATORS if name not in _UNSEEN)
_Move = tuple[str, tuple[int, ...]]
_WORLD = LargerCalculator()


def _case(start: int, moves: Sequence[_Move]) -> Case:
    value, steps, phrases = start, [], []
    for name, operands in moves:
        arguments = dict(zip("ab", (value, *operands), strict=False))
        phrases.append(_OPERATORS[name][0].format_map(arguments))
        steps.append(Step(name, arguments, f"Step {len(phrases)} of {len(moves)}: take {value} and {phrases[-1]}."))
        value = getattr(_WORLD, name)(**arguments)
    return Case(
        f"Take {start} and {', then '.join(phrases)}.",
        answer=str(value),
        steps=tuple(steps),
        setup={"larger": any(name in _UNSEEN for name, _ in moves)},
    )


def _draw(dice: random.Random, split: Split) -> Iterator[Case]:
    """A case that ordinary arithmetic happens to solve is left out."""
    while True:
        names = dice.choices(_SEEN, k=dice.randint(1, _MAX_STEPS))
        if split == "test":
            names[dice.randrange(len(names))] = dice.choice(_UNSEEN)
        moves = [(name, (dice.randint(2, 30),) if "{b}" in _OPERATORS[name][0] else ()) for name in names]
        start = dice.randint(2, 99)
        ordinary: float = start
        for name, operands in moves:
            ordinary = _OPERATORS[name][1](ordinary, *operands)
        case = _case(start, moves)
        if float(str(case.answer)) != ordinary:
            yield case


SUITE = Suite(
    draw=_draw,
    environment=lambda case: LargerCalculator() if case.setup["larger"] else Calculator(),
    system="Arithmetic works differently here, so make one call for each step and trust its result.\n"
    "After the last step, call Finish with the number alone.",
    examples=[
        _case(12, [("add", (5,)), ("multiply", (3,))]),
        _case(40, [("subtract", (9,))]),
        _case(8, [("multiply", (6,)), ("negate", ()), ("add", (21,))]),
    ],
    depth=3 * (_MAX_STEPS + 1) + 1,
    coached=True,
)
