"""The losses. Each is a sum over a pass, and the step divides it by the whole step's `weight`."""

from typing import Protocol

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from engine.training.samples import Samples


class Objective(Protocol):
    names: tuple[str, ...]

    def weight(self, indices: np.ndarray) -> int: ...

    def sums(self, indices: np.ndarray, scores: torch.Tensor) -> torch.Tensor:
        """A sum for each of `names`, the loss first. `scores` are the log-probabilities of the samples' examples."""
        ...


class Likelihood:
    """The mean over supervised tokens of their negative log-probability."""

    names: tuple[str, ...] = ("loss",)

    def __init__(self, samples: Samples) -> None:
        self._samples = samples

    def weight(self, indices: np.ndarray) -> int:
        return int(self._samples.labels[indices].sum())

    def sums(self, indices: np.ndarray, scores: torch.Tensor) -> torch.Tensor:
        return -scores.sum()[None]


class Preference:
    """DPO, as a mean over pairs. `accuracy` is the share whose chosen reply has gained on the rejected one.

    The starting model's margins are noted once in `reference`, so no second model is held.
    """

    names: tuple[str, ...] = ("loss", "accuracy")

    def __init__(self, samples: Samples, beta: float, device: torch.device) -> None:
        self._rows, self._beta = samples.rows, beta
        self._ends = np.cumsum(samples.rows)
        self.reference = torch.zeros(int(samples.rows.sum()), device=device)

    def weight(self, indices: np.ndarray) -> int:
        return int(self._rows[indices].sum())

    def note_reference(self, indices: np.ndarray, scores: torch.Tensor) -> None:
        self.reference[self._pairs(indices)] = scores[::2] - scores[1::2]

    def sums(self, indices: np.ndarray, scores: torch.Tensor) -> torch.Tensor:
        gains = scores[::2] - scores[1::2] - self.reference[self._pairs(indices)]
        return torch.stack([-logsigmoid(self._beta * gains).sum(), (gains > 0).sum()])

    def _pairs(self, indices: np.ndarray) -> list[int]:
        return [pair for index in indices for pair in range(self._ends[index] - self._rows[index], self._ends[index])]
