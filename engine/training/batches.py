"""Which samples make each step, and which worker takes them.

The order depends on the seed and the rows of a step alone. A step's number is therefore the data position.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from engine.core.task import derive_seed
from engine.training.samples import Corpus, Samples
from engine.training.settings import TrainSettings


@dataclass(frozen=True, slots=True)
class Step:
    """`epoch` counts the passes over the data after this step, and is whole at the end of each."""

    samples: np.ndarray
    epoch: float


def plan_steps(corpus: Corpus, settings: TrainSettings, workers: int) -> list[Step]:
    """A step takes whole samples until it has the batch's rows, so it can have a few more."""
    size = settings.per_device_train_batch_size * settings.gradient_accumulation_steps * workers
    epochs = (_epoch(corpus, size, settings.seed, number) for number in count())
    if settings.max_steps > 0:
        return list(islice((step for epoch in epochs for step in epoch), settings.max_steps))
    steps = []
    for number, epoch in enumerate(islice(epochs, math.ceil(settings.num_train_epochs))):
        steps += epoch[: math.ceil(len(epoch) * min(settings.num_train_epochs - number, 1))]
    return steps


def _epoch(corpus: Corpus, size: int, seed: int, number: int) -> list[Step]:
    order = np.random.default_rng(derive_seed("order", seed, number)).permutation(corpus.train)
    rows = np.cumsum(corpus.samples.rows[order])
    steps, start = [], 0
    while start < len(order):
        end = min(int(np.searchsorted(rows, (rows[start - 1] if start else 0) + size)) + 1, len(order))
        steps.append(Step(order[start:end], number + end / len(order)))
        start = end
    return steps


def passes(samples: Samples, indices: np.ndarray, *, size: int, rank: int, workers: int) -> Iterator[np.ndarray]:
    """One worker's share of `indices`, at most `size` samples a pass.

    Every worker gets the same number of passes, as ZeRO needs, so its last may be empty. Samples of like
    length run at the same time, which keeps workers from waiting.
    """
    ordered = indices[np.argsort(-samples.tokens[indices], kind="stable")]
    for start in range(0, len(ordered), size * workers):
        yield ordered[start : start + size * workers][rank::workers]
