"""Continuous batching: every step decodes all running requests and prefills a chunk of new ones."""

from collections import deque
from concurrent.futures import InvalidStateError
from contextlib import suppress

import numpy as np

from engine.models.local.cache import PrefixCache, Slot, common_length
from engine.models.local.generation import Generation
from engine.models.local.runner import Feed, Runner

# A request waits a step for a prefix that another is computing, if it saves more tokens than this.
_WORTH_WAITING = 32
_SMALL_BATCH = 2
MAX_DRAFT = 8
_MAX_MATCH = 12


class Scheduler:
    def __init__(self, runner: Runner, cache: PrefixCache, max_batch: int, *, speculate: bool) -> None:
        self.waiting: deque[Generation] = deque()
        self._running: dict[Generation, Slot] = {}
        self._runner = runner
        self._cache = cache
        self._max_batch = max_batch
        self._speculate = speculate and runner.rewinds

    @property
    def idle(self) -> bool:
        return not (self.waiting or self._running)

    def step(self) -> None:
        """A failure of the forward pass fails the requests in it, and the scheduler carries on."""
        for generation in [g for g in self._running if g.future.cancelled()]:
            self._cache.release(self._running.pop(generation), keep=False)
        try:
            self._admit()
            batch = self._plan()
            if not batch:
                return
            logits = self._runner.forward(list(batch.values()))
        except Exception as error:
            for generation in list(self._running):
                self._fail(generation, error)
            return
        for (generation, feed), rows in zip(
            batch.items(), logits.split([f.logits for f in batch.values()]), strict=True
        ):
            if feed.logits:
                try:
                    kept = generation.verify(rows, feed.tokens[len(feed.tokens) - feed.logits + 1 :])
                    if kept < feed.state.length:
                        feed.state.crop(kept)
                    if generation.done:
                        self._finish(generation)
                except Exception as error:
                    self._fail(generation, error)

    def _pending(self, generation: Generation) -> int:
        return len(generation.tokens) - self._running[generation].state.length

    def _admit(self) -> None:
        """Admit no more than this step can start on, so that later requests find more in the cache."""
        room = self._runner.step_tokens - sum(map(self._pending, self._running))
        deferred = []
        try:
            while self.waiting and room > 0 and len(self._running) < self._max_batch:
                generation = self.waiting.popleft()
                if generation.future.cancelled():
                    continue
                if self._prefix_is_coming(generation):
                    deferred.append(generation)
                    continue
                try:
                    slot = self._cache.acquire(generation.session, generation.reusable, generation.limit)
                except Exception as error:
                    self._fail(generation, error)
                    continue
                if slot is None:
                    deferred.append(generation)
                    break
                self._running[generation] = slot
                generation.cached = slot.state.length
                room -= self._pending(generation)
        finally:
            self.waiting.extendleft(reversed(deferred))

    def _prefix_is_coming(self, generation: Generation) -> bool:
        prefilling = [g for g, slot in self._running.items() if slot.state.length < len(g.reusable)]
        coming = max((common_length(g.reusable, generation.reusable) for g in prefilling), default=0)
        return coming > _WORTH_WAITING and coming > self._cache.longest(generation.reusable)[1] + _WORTH_WAITING

    def _plan(self) -> dict[Generation, Feed]:
        """Oldest first, which puts decoding before prefill: only the newest request can be mid-prompt."""
        batch = {}
        room = self._runner.step_tokens
        for generation, slot in self._running.items():
            pending = self._pending(generation)
            count = min(pending, max(room, 1))
            tokens = generation.tokens[slot.state.length : slot.state.length + count]
            self._cache.record(slot, tokens)
            draft = self._draft(generation, slot, room - count) if count == pending else []
            batch[generation] = Feed(slot.state, tokens + draft, (count == pending) + len(draft))
            room -= count + len(draft)
        return batch

    def _draft(self, generation: Generation, slot: Slot, room: int) -> list[int]:
        """Guesses are nearly free while a step waits on memory, so a small batch takes weaker ones."""
        length = len(generation.tokens)
        limit = min(room, generation.limit - length - 1)
        if not self._speculate or limit < 1:
            return []
        draft = look_up(slot.tokens[:length], limit, min_match=1 if len(self._running) <= _SMALL_BATCH else 2)
        slot.tokens[length : length + len(draft)] = draft
        return draft

    def _finish(self, generation: Generation) -> None:
        result = generation.result()
        self._cache.release(self._running.pop(generation))
        with suppress(InvalidStateError):
            generation.future.set_result(result)

    def _fail(self, generation: Generation, error: Exception) -> None:
        if generation in self._running:
            self._cache.release(self._running.pop(generation), keep=False)
        with suppress(InvalidStateError):
            generation.future.set_exception(error)


def look_up(tokens: np.ndarray, limit: int, *, min_match: int = 2) -> list[int]:
    """What followed the latest of the longest earlier matches of the text's end. A longer match guesses further."""
    last = len(tokens) - 1
    ends = np.flatnonzero(tokens[:last] == tokens[last])
    matched = 1
    while len(ends) and matched < min(_MAX_MATCH, last):
        longer = ends[ends >= matched]
        longer = longer[tokens[longer - matched] == tokens[last - matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if not len(ends) or matched < min_match:
        return []
    start = ends[-1] + 1
    return tokens[start : start + min(limit, MAX_DRAFT, matched - min_match + 1)].tolist()
