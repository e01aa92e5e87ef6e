"""Continuous batching: every step decodes all running requests and prefills a chunk of new ones."""

from collections import deque
from concurrent.futures import InvalidStateError
from contextlib import suppress
from itertools import accumulate

import numpy as np
import torch

from engine.models.local.cache import PrefixCache, Slot, common_length
from engine.models.local.generation import Generation, advance_all
from engine.models.local.runner import Feed, Runner

# A request waits a step for a prefix that another is computing, if it saves more tokens than this.
_WORTH_WAITING = 32
_SMALL_BATCH = 2
MAX_DRAFT = 8
_MAX_MATCH = 12


class Scheduler:
    """`failures` counts the steps that have failed since one last worked.

    A request whose tokens are those of a running one follows it: it chooses from the same logits, and costs no step of
    its own until it chooses otherwise. Many samples of one prompt thus compute each distinct token once.
    """

    def __init__(self, runner: Runner, cache: PrefixCache, max_batch: int, *, speculate: bool) -> None:
        self.waiting: deque[Generation] = deque()
        self._room = runner.step_tokens
        self.failures = 0
        self._running: dict[Generation, Slot] = {}
        self._followers: dict[Generation, list[Generation]] = {}
        self._runner = runner
        self._cache = cache
        self._max_batch = max_batch
        self._speculate = speculate and runner.rewinds

    @property
    def idle(self) -> bool:
        return not (self.waiting or self._running)

    @property
    def shrunk(self) -> bool:
        return self._room < self._runner.step_tokens

    def step(self) -> None:
        """A step that runs out of memory halves the later ones. Any other failure fails the requests in it."""
        for generation in [g for g in self._running if g.future.cancelled()]:
            self._release(generation, keep=False)
        self._admit()
        self.waiting = deque(generation for generation in self.waiting if not self._follows(generation))
        if not (batch := self._plan()):
            return
        lengths = [feed.state.length for feed in batch.values()]
        try:
            self._run(batch)
            self.failures = 0
        except Exception as error:
            tokens = sum(len(feed.tokens) for feed in batch.values())
            if isinstance(error, torch.OutOfMemoryError | MemoryError) and tokens > 1:
                self._room = tokens // 2
                for feed, length in zip(batch.values(), lengths, strict=True):
                    feed.state.length = min(feed.state.length, length) if self._runner.rewinds else 0
                return
            self.failures += 1
            for generation in batch:
                self._fail(generation, error)

    def _run(self, batch: dict[Generation, Feed]) -> None:
        logits = self._runner.forward(list(batch.values()))
        if not (drafts := {g: f.tokens[len(f.tokens) - f.logits + 1 :] for g, f in batch.items() if f.logits}):
            return
        leaders = {each: leader for leader in drafts for each in (leader, *self._followers.pop(leader, ()))}
        starts = dict(zip(drafts, accumulate((batch[leader].logits for leader in drafts), initial=0), strict=False))
        # Each follower waits again, and the next step finds whom it follows then.
        self.waiting.extendleft(reversed([each for each in leaders if each not in drafts]))
        guessed, first = [drafts[leader] for leader in leaders.values()], [starts[each] for each in leaders.values()]
        for generation, kept in zip(leaders, advance_all(list(leaders), guessed, logits, first), strict=True):
            if isinstance(kept, Exception):
                self._fail(generation, kept)
                continue
            if generation in batch:
                batch[generation].state.length = kept
            else:
                generation.reusable = np.array(generation.tokens[:-1], np.int32)
            if generation.done:
                self._finish(generation)

    def _follows(self, generation: Generation) -> bool:
        """Whether it has ended, or else has found a running request to follow."""
        if generation.future.done():
            return True
        leader = next((each for each in self._running if each.tokens == generation.tokens), None)
        if leader and self._runner.rewinds:
            self._followers.setdefault(leader, []).append(generation)
            generation.cached = len(generation.reusable)
            return True
        return False

    def _release(self, generation: Generation, *, keep: bool) -> None:
        self.waiting.extendleft(reversed(self._followers.pop(generation, [])))
        if generation in self._running:
            self._cache.release(self._running.pop(generation), keep=keep)

    def _pending(self, generation: Generation) -> int:
        return len(generation.tokens) - self._running[generation].state.length

    def _admit(self) -> None:
        """Admit no more than this step can start on, so that later requests find more in the cache."""
        room = self._room - sum(map(self._pending, self._running))
        deferred = []
        try:
            while self.waiting and room > 0 and len(self._running) < self._max_batch:
                generation = self.waiting.popleft()
                if self._follows(generation):
                    continue
                if self._prefix_is_coming(generation):
                    deferred.append(generation)
                    continue
                try:
                    slot = self._cache.acquire(generation.reusable, generation.limit)
                except Exception as error:
                    self.failures += 1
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
        worth = self._runner.rewinds and coming > _WORTH_WAITING
        return worth and coming > self._cache.longest(generation.reusable)[1] + _WORTH_WAITING

    def _plan(self) -> dict[Generation, Feed]:
        """Oldest first, which puts decoding before prefill: only the newest request can be mid-prompt."""
        batch = {}
        room = self._room
        for generation, slot in self._running.items():
            if not room:
                break
            pending = self._pending(generation)
            count = min(pending, room)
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
        try:
            result = generation.result()
        except Exception as error:
            self._fail(generation, error)
            return
        self._release(generation, keep=True)
        with suppress(InvalidStateError):
            generation.future.set_result(result)

    def _fail(self, generation: Generation, error: Exception) -> None:
        self._release(generation, keep=False)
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
