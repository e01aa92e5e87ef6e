"""The training loop of one worker, in a torch process group that the caller has made: its batches and its losses.

The order depends on the seed and the rows of a step alone. A step's number is therefore the data position.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import logsigmoid

from engine.core.errors import InputError
from engine.core.tools import derive_seed
from engine.training.plan import LearnerPlan, TrainingPlan
from engine.training.reports import LogPoint
from engine.training.samples import Samples, TrainingData
from engine.training.scoring import Example
from engine.training.settings import TrainSettings

if TYPE_CHECKING:
    from engine.training.learner import Learner

#: Takes a point of the log, or a line for the user.
Emit = Callable[[LogPoint | str], None]
#: What a worker without a sample runs, with no weight, since ZeRO needs every worker in every pass.
_FILLER = [Example(np.zeros(2, np.int32), 1)]


@dataclass(frozen=True, slots=True)
class Batch:
    """`epoch` counts the passes over the data after this step, and is whole at the end of each."""

    samples: np.ndarray
    epoch: float


def plan_steps(corpus: TrainingData, settings: TrainSettings, workers: int) -> list[Batch]:
    """A step takes whole samples until it has the batch's rows, so it can have a few more."""
    size = settings.per_device_train_batch_size * settings.gradient_accumulation_steps * workers
    epochs = (_epoch(corpus, size, settings.seed, number) for number in count())
    if settings.max_steps > 0:
        return list(islice((step for epoch in epochs for step in epoch), settings.max_steps))
    steps = []
    for number, epoch in enumerate(islice(epochs, math.ceil(settings.num_train_epochs))):
        steps += epoch[: math.ceil(len(epoch) * min(settings.num_train_epochs - number, 1))]
    return steps


def _epoch(corpus: TrainingData, size: int, seed: int, number: int) -> list[Batch]:
    order = np.random.default_rng(derive_seed("order", seed, number)).permutation(corpus.train)
    rows = np.cumsum(corpus.samples.rows[order])
    steps, start = [], 0
    while start < len(order):
        end = min(int(np.searchsorted(rows, (rows[start - 1] if start else 0) + size)) + 1, len(order))
        steps.append(Batch(order[start:end], number + end / len(order)))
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


def train_worker(plan: TrainingPlan, corpus: TrainingData, emit: Emit) -> list[LogPoint]:
    """Train from the latest checkpoint to the end, export, and return the whole log. Only the first worker emits."""
    loop = _Loop(plan, corpus, emit if dist.get_rank() == 0 else lambda event: None)
    try:
        return loop.run()
    finally:
        loop.learner.engine.destroy()


def start_learner(plan: LearnerPlan, steps: int, *, dropout: bool) -> "Learner":
    if not plan.output.manifest():
        raise InputError(f"{plan.output.name}: a worker cannot see it; --output must be shared by all nodes")
    # DeepSpeed reads this as it is imported.
    os.environ["DS_ACCELERATOR"] = "cpu" if dist.get_backend() == "gloo" else "cuda"
    # A forked worker has imported torch before Ray set this.
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        torch.set_num_threads(int(threads) or 1)
    from engine.training.learner import Learner

    return Learner(plan, steps, dropout=dropout)


class _Loop:
    def __init__(self, plan: TrainingPlan, corpus: TrainingData, emit: Emit) -> None:
        self._plan, self._settings, self._corpus, self._emit = plan, plan.settings, corpus, emit
        self._rank, self._workers = dist.get_rank(), dist.get_world_size()
        self._steps = plan_steps(corpus, plan.settings, self._workers)
        self.learner = start_learner(plan, len(self._steps), dropout=plan.kind != "pairs")
        self._objective: Objective = Likelihood(corpus.samples)
        if plan.kind == "pairs":
            self._objective = Preference(corpus.samples, plan.settings.dpo_beta, self.learner.device)
        self._history: list[LogPoint] = []

    def run(self) -> list[LogPoint]:
        settings, last = self._settings, len(self._steps)
        if not self.learner.score.merges:
            self._emit("This model's rows cannot be merged, so they run as padded batches")
        done = self._start()
        for number, step in enumerate(self._steps[done:], done + 1):
            point = {"step": number, "steps": last, "epoch": step.epoch, **self._learn(number, step)}
            if number == last or _due(settings.evaluation_strategy, settings.eval_steps, number, step):
                point |= self._validate()
            if number in (1, last) or number % settings.logging_steps == 0 or "eval_loss" in point:
                self._log(point)
            if number < last and _due(settings.save_strategy, settings.save_steps, number, step):
                state = {"step": number, "history": self._history, **self._reference()}
                self.learner.save(f"step-{number}", state)
        self.learner.export()
        return self._history

    def _start(self) -> int:
        """Returns the number of steps that are done."""
        if name := self._plan.output.latest():
            state = self.learner.restore(name)
            self._history = state["history"]
            for key, tensor in self._reference().items():
                tensor.copy_(state[key])
            self._emit(f"Resuming after step {state['step']} of {len(self._steps)}")
            return state["step"]
        if isinstance(self._objective, Preference):
            used = np.unique(np.concatenate([self._corpus.validation, *(step.samples for step in self._steps)]))
            self._emit(f"Scoring {self._objective.weight(used):,} pairs with the starting model")
            for indices, scores in self._scored(used):
                self._objective.note_reference(indices, scores)
            dist.all_reduce(self._objective.reference)
        if validated := self._validate():
            self._log({"step": 0, "steps": len(self._steps), "epoch": 0, **validated})
        return 0

    def _learn(self, number: int, step: Batch) -> dict[str, float]:
        engine, samples, settings = self.learner.engine, self._corpus.samples, self._settings
        started = time.perf_counter()
        engine.train()
        # Dropout then needs no saved state.
        torch.manual_seed(derive_seed(settings.seed, number, self._rank))
        weight = self._objective.weight(step.samples)
        totals = self._zeros()
        shares = list(self._passes(step.samples, settings.per_device_train_batch_size))
        for place, indices in enumerate(shares, 1):
            engine.set_gradient_accumulation_boundary(place == len(shares))
            scores = self.learner.score(samples.examples(indices) or _FILLER)
            sums = self._objective.sums(indices, scores) if len(indices) else scores * 0
            self.learner.backward(sums[0] / weight)
            totals += sums.detach()
        means = self._means(totals, weight)
        means |= self.learner.step(means["loss"], number)
        speed = int(samples.labels[step.samples].sum()) / (time.perf_counter() - started)
        return means | {"supervised_tokens_per_second": speed}

    def _validate(self) -> dict[str, float]:
        held_out = self._corpus.validation
        if not len(held_out) or self._settings.evaluation_strategy == "no":
            return {}
        totals = self._zeros()
        for indices, scores in self._scored(held_out):
            totals += self._objective.sums(indices, scores)
        return {f"eval_{name}": mean for name, mean in self._means(totals, self._objective.weight(held_out)).items()}

    @torch.no_grad()
    def _scored(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        self.learner.engine.eval()
        size = self._settings.per_device_eval_batch_size or self._settings.per_device_train_batch_size
        for share in self._passes(indices, size):
            scores = self.learner.score(self._corpus.samples.examples(share) or _FILLER)
            if len(share):
                yield share, scores

    def _passes(self, indices: np.ndarray, size: int) -> Iterator[np.ndarray]:
        return passes(self._corpus.samples, indices, size=size, rank=self._rank, workers=self._workers)

    def _zeros(self) -> torch.Tensor:
        return torch.zeros(len(self._objective.names), device=self.learner.device)

    def _means(self, totals: torch.Tensor, weight: int) -> dict[str, float]:
        dist.all_reduce(totals)
        return dict(zip(self._objective.names, (totals / weight).tolist(), strict=True))

    def _reference(self) -> dict[str, Any]:
        return {"reference": self._objective.reference} if isinstance(self._objective, Preference) else {}

    def _log(self, point: LogPoint) -> None:
        self._history.append(point)
        self._emit(point)


def _due(strategy: str, every: int, number: int, step: Batch) -> bool:
    return number % every == 0 if strategy == "steps" else strategy == "epoch" and step.epoch.is_integer()
