"""The training loop of one worker, in a torch process group that the caller has made."""

import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from engine.core.errors import InputError, ToolgroveError
from engine.core.task import derive_seed
from engine.training.batches import Step, passes, plan_steps
from engine.training.merging import Example
from engine.training.objectives import Likelihood, Objective, Preference
from engine.training.plan import Plan
from engine.training.reports import Point
from engine.training.samples import Corpus

#: Takes a point of the log, or a line for the user.
Emit = Callable[[Point | str], None]
#: What a worker without a sample runs, with no weight, since ZeRO needs every worker in every pass.
_FILLER = [Example(np.zeros(2, np.int32), 1)]


def train_worker(plan: Plan, corpus: Corpus, emit: Emit) -> list[Point]:
    """Train from the latest checkpoint to the end, export, and return the whole log. Only the first worker emits."""
    if not plan.output.manifest():
        raise InputError(f"{plan.output.name}: a worker cannot see it; --output_dir must be shared by all nodes")
    loop = _Loop(plan, corpus, emit if dist.get_rank() == 0 else lambda event: None)
    try:
        return loop.run()
    finally:
        loop.learner.engine.destroy()


class _Loop:
    def __init__(self, plan: Plan, corpus: Corpus, emit: Emit) -> None:
        # DeepSpeed reads this as it is imported.
        os.environ["DS_ACCELERATOR"] = "cpu" if dist.get_backend() == "gloo" else "cuda"
        from engine.training.learner import Learner

        self._plan, self._settings, self._corpus, self._emit = plan, plan.settings, corpus, emit
        self._rank, self._workers = dist.get_rank(), dist.get_world_size()
        self._steps = plan_steps(corpus, plan.settings, self._workers)
        self.learner = Learner(plan, len(self._steps))
        self._objective: Objective = Likelihood(corpus.samples)
        if plan.kind == "pairs":
            self._objective = Preference(corpus.samples, plan.settings.dpo_beta, self.learner.device)
        self._history: list[Point] = []

    def run(self) -> list[Point]:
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

    def _learn(self, number: int, step: Step) -> dict[str, float]:
        engine, samples, settings = self.learner.engine, self._corpus.samples, self._settings
        started = time.perf_counter()
        engine.train()
        # Dropout then needs no saved state.
        torch.manual_seed(derive_seed(settings.seed, number, self._rank))
        weight = self._objective.weight(step.samples)
        totals = self._zeros()
        shares = list(self._passes(step.samples, settings.per_device_train_batch_size))
        for count, indices in enumerate(shares, 1):
            engine.set_gradient_accumulation_boundary(count == len(shares))
            scores = self.learner.score(samples.examples(indices) or _FILLER)
            sums = self._objective.sums(indices, scores) if len(indices) else scores * 0
            # DeepSpeed averages gradients over the workers, and this undoes it.
            engine.backward(sums[0] * (self._workers / weight), scale_wrt_gas=False)
            totals += sums.detach()
        means = self._means(totals, weight)
        self._check("loss", means["loss"], number)
        rate = engine.get_lr()[0]
        engine.step()
        norm = float(engine.get_global_grad_norm() or 0)
        # In float16 an overflow is routine: DeepSpeed skips the step and lowers the loss scale.
        if not settings.fp16:
            self._check("gradient", norm if norm >= 0 and engine.was_step_applied() else math.nan, number)
        speed = int(samples.labels[step.samples].sum()) / (time.perf_counter() - started)
        return means | {"learning_rate": rate, "grad_norm": norm, "supervised_tokens_per_second": speed}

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

    def _log(self, point: Point) -> None:
        self._history.append(point)
        self._emit(point)

    def _check(self, name: str, value: float, number: int) -> None:
        if not math.isfinite(value):
            advice = "use --bf16 instead of --fp16" if self._settings.fp16 else "lower --learning_rate"
            raise ToolgroveError(
                f"the {name} is not finite at step {number}, so training stopped and nothing was exported; "
                + ("check the model's weights" if number == 1 and not self._settings.fp16 else advice)
            )


def _due(strategy: str, every: int, number: int, step: Step) -> bool:
    return number % every == 0 if strategy == "steps" else strategy == "epoch" and step.epoch.is_integer()
