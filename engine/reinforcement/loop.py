"""The loop of one worker: roll out, update, publish the weights, validate, and commit the step.

The first worker asks for the rollouts. A step counts once its checkpoint is stored, and the log is part of that.
"""

import asyncio
import json
import time
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import Any

import torch.distributed as dist
from anyio.from_thread import BlockingPortal, start_blocking_portal

from engine.core.concurrency import for_each
from engine.core.errors import Outage, ToolgroveError
from engine.core.model import Weights, close
from engine.core.trajectory import Trajectory
from engine.execution import Worker
from engine.reinforcement.advantages import Row
from engine.reinforcement.loss import Update
from engine.reinforcement.output import START
from engine.reinforcement.plan import RlPlan
from engine.reinforcement.reports import best_point
from engine.reinforcement.rollouts import Group, Order
from engine.training.loop import Emit, start_learner
from engine.training.reports import LogPoint

_TREES_SHOWN, _PATIENCE = 32, 5
_NO_SIGNAL = (
    "Nothing is learned so far, since no tree has had both better and worse attempts; "
    "raise --rollouts, give partial rewards, or fine-tune first"
)
#: The groups of some orders, and the seconds that they took.
Batch = tuple[list[Group], float]


class Rollouts:
    """Works on batches in the background, one after another, so that the model has one version at a time."""

    def __init__(self, portal: BlockingPortal, send: Worker, in_flight: int) -> None:
        self._portal, self._send, self._in_flight = portal, send, in_flight
        self._turn = asyncio.Lock()

    def submit(self, orders: Sequence[Order]) -> "Future[Batch]":
        return self._portal.start_task_soon(self._batch, orders)

    async def _batch(self, orders: Sequence[Order]) -> Batch:
        groups = [Group()] * len(orders)

        async def one(place: int) -> None:
            try:
                groups[place] = await self._send(orders[place])
            except Outage as error:
                groups[place] = Group(errors=[str(error)])

        async with self._turn:
            started = time.perf_counter()
            await for_each(one, range(len(orders)), min(self._in_flight, len(orders)))
            return groups, time.perf_counter() - started


def rl_worker(plan: RlPlan, send: Worker, in_flight: int, staleness: int, emit: Emit) -> list[LogPoint]:
    """Train from the latest checkpoint to the end, and return the whole log. `send` takes an `Order`."""
    with start_blocking_portal() as portal:
        try:
            loop = _Loop(plan, Rollouts(portal, send, in_flight), emit if dist.get_rank() == 0 else lambda event: None)
            try:
                return loop.run(staleness)
            finally:
                loop.stop()
        finally:
            portal.call(close, send)


class _Loop:
    def __init__(self, plan: RlPlan, rollouts: Rollouts, emit: Emit) -> None:
        self._plan, self._settings, self._rollouts, self._emit = plan, plan.settings, rollouts, emit
        self._first = dist.get_rank() == 0
        self._learner = start_learner(plan, plan.settings.max_steps, dropout=False)
        self._update = Update(plan, self._learner)
        self._history: list[LogPoint] = []
        #: The batches that have been asked for, each with its weights and the step that made those.
        self._ahead: deque[tuple[Future[Batch], Weights, int]] = deque()
        self._told: set[str] = set()

    def run(self, staleness: int) -> list[LogPoint]:
        last = self._settings.max_steps
        done = self._resume()
        weights = self._publish(done)
        if not self._history:
            self._commit({"step": 0, "steps": last, "total_tokens": 0, **self._validate(weights)})
        for step in range(done + 1, last + 1):
            point: LogPoint = {"step": step, "steps": last}
            for later in range(step + len(self._ahead), min(step + staleness, last) + 1) if self._first else ():
                self._ahead.append((self._rollouts.submit(self._orders(later, weights)), weights, step - 1))
            rows, rolled = self._from_first(self._collect(step) if self._first else None)
            point |= rolled | {"total_tokens": self._history[-1]["total_tokens"] + rolled["generated_tokens"]}
            if rows:
                with _timed(point, "train_seconds"):
                    point |= self._update(rows, step, watched=self._is_watched(step))
                with _timed(point, "publish_seconds"):
                    weights = self._publish(step)
            elif step in (_PATIENCE, last) and not any("loss" in earlier for earlier in self._history):
                self._emit(_NO_SIGNAL)
            self._commit(point | (self._validate(weights) if self._is_watched(step) else {}))
        return self._history

    def stop(self) -> None:
        for batch, _, _ in self._ahead:
            batch.cancel()
        self._learner.engine.destroy()

    def _resume(self) -> int:
        """Returns the number of steps that are done. What follows a checkpoint may have been cut short."""
        if not (name := self._plan.output.latest()):
            return 0
        self._history = self._learner.restore(name)["history"]
        step = int(self._history[-1]["step"])
        self._emit(f"Resuming after step {step} of {self._settings.max_steps}")
        self._announce()
        return step

    def _is_watched(self, step: int) -> bool:
        return step % self._settings.eval_steps == 0 or step == self._settings.max_steps

    def _orders(self, step: int, weights: Weights) -> list[Order]:
        shown = _TREES_SHOWN * (step == 1 or self._is_watched(step))
        order = partial(Order, weights=weights, step=step, expert=self._settings.algorithm == "expert")
        return [order(task=task, shown=place < shown) for place, task in enumerate(self._plan.tasks_of(step))]

    def _collect(self, step: int) -> tuple[list[Row], LogPoint]:
        batch, _, made = self._ahead.popleft()
        groups, seconds = batch.result()
        reward, left_out = self._mean(groups, f"step {step}")
        if trees := [Trajectory.decode(json.loads(group.tree)) for group in groups if group.tree]:
            self._plan.output.save_samples(step, trees)
        return [row for group in groups for row in group.rows], {
            "reward": reward,
            "entropy": sum(group.surprise for group in groups) / max(sum(group.chosen for group in groups), 1),
            "generated_tokens": sum(group.generated for group in groups),
            "paths": sum(group.paths for group in groups),
            "left_out": left_out,
            "trees_trained": sum(bool(group.rows) for group in groups),
            "staleness": step - 1 - made,
            "rollout_seconds": seconds,
        }

    def _validate(self, weights: Weights) -> LogPoint:
        if not self._plan.held_out:
            return {}
        point = None
        if self._first:
            orders = [Order(task=task, weights=weights) for task in self._plan.held_out]
            groups, seconds = self._rollouts.submit(orders).result()
            reward, left_out = self._mean(groups, "the validation")
            worst = min(0.0, *(group.value or 0 for group in groups))
            floor = fmean(worst if group.value is None else group.value for group in groups)
            point = {"eval_reward": reward, "eval_floor": floor, "eval_left_out": left_out, "eval_seconds": seconds}
        return self._from_first(point)

    def _mean(self, groups: Sequence[Group], what: str) -> tuple[float, int]:
        """The mean reward, and how many paths are left out of it. Raises `Outage` if all are."""
        if fault := next((group.fault for group in groups if group.fault), None):
            raise ToolgroveError(f"{what} stopped at {fault}; once the code is right, resume with `--unchanged code`")
        errors = [error for group in groups for error in group.errors]
        if not (rewards := [group.value for group in groups if group.value is not None]):
            cause = errors[0] if errors else "a budget ended each before its first reply"
            raise Outage(f"no attempt of {what} got a reward ({cause}); the same command resumes")
        if errors and errors[0] not in self._told:
            self._told.add(errors[0])
            self._emit(f"{len(errors)} attempt(s) of {what} are left out: {errors[0]}")
        return fmean(rewards), len(errors)

    def _publish(self, step: int) -> Weights:
        """Store the weights for the model to take up with its next request, and delete those that nobody needs."""
        output = self._plan.output
        weights = Weights(self._from_first(f"step-{step}-{uuid.uuid4().hex[:8]}"), output.location)
        self._learner.write(partial(output.writing, weights.subfolder))
        if self._first:
            output.keep_weights({weights.name, *(each.name for _, each, _ in self._ahead)})
        return weights

    def _commit(self, point: LogPoint) -> None:
        self._history.append(point)
        step = int(point["step"])
        if step % self._settings.save_steps == 0 or self._is_watched(step):
            self._learner.save(f"step-{step}", {"history": self._history})
        self._announce()

    def _announce(self) -> None:
        """Export the latest step if it is the best. That comes after its checkpoint, so that the log always agrees.

        The starting weights are set aside, so that an earlier run's model stays until this run has a result.
        """
        point, output = self._history[-1], self._plan.output
        due = "eval_reward" in point or self._is_watched(int(point["step"]))
        if not point["step"]:
            if "eval_reward" in point:
                self._learner.write(partial(output.writing, START), described=True)
        elif due and best_point(self._history) is point:
            self._learner.export()
        self._emit(point)

    def _from_first(self, value: Any) -> Any:
        dist.broadcast_object_list(box := [value])
        return box[0]


@contextmanager
def _timed(point: LogPoint, name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    point[name] = time.perf_counter() - started
