"""Lay out rows as one prefix tree, so that the tokens which they share are computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Example:
    """`tokens[start:]` are supervised. The last token is only a label, and never an input."""

    tokens: np.ndarray
    start: int

    @property
    def labels(self) -> np.ndarray:
        return self.tokens[self.start :]


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """The tree's tokens, depth first, each with its position in its own row.

    They fall into branches of `sizes` tokens each. A branch attends along its path: the places of all tokens
    from the root to its own last. `predictors` are the places that predict the labels, in the examples' order.
    """

    tokens: np.ndarray
    positions: np.ndarray
    sizes: list[int]
    paths: list[np.ndarray]
    predictors: np.ndarray


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def merge(examples: Sequence[Example]) -> Layout:
    """Once sorted, a row shares no more with any earlier row than with the one before it."""
    inputs = [example.tokens[:-1] for example in examples]
    tokens, positions, predictors = [], [], {}
    sizes: list[int] = []
    paths: list[np.ndarray] = []
    previous = path = np.zeros(0, np.int64)
    placed = 0
    for index in sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes()):
        row = inputs[index]
        shared = shared_length(previous, row)
        new = len(row) - shared
        path = np.concatenate([path[:shared], np.arange(placed, placed + new)])
        if paths and shared == len(previous):
            sizes[-1] += new
            paths[-1] = path
        else:
            sizes.append(new)
            paths.append(path)
        tokens.append(row[shared:])
        positions.append(np.arange(shared, len(row)))
        predictors[index] = path[examples[index].start - 1 :]
        previous, placed = row, placed + new
    return Layout(
        tokens=np.concatenate(tokens),
        positions=np.concatenate(positions),
        sizes=sizes,
        paths=paths,
        predictors=np.concatenate([predictors[index] for index in range(len(inputs))]),
    )
