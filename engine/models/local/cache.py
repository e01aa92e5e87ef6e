"""Which sequence holds which pages of keys and values. No tensor is touched here.

Sequences with one prefix read the same pages, so a step down a tree, a backtrack and a sibling copy one page at most.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from engine.models.local.runner import Runner, State

MAX_IDLE_SLOTS = 4096
_KEY = attrgetter("key")


@dataclass(eq=False, slots=True)
class Slot:
    """The `tokens` up to `state.length` are the ones cached. Their bytes are an idle slot's `key`."""

    state: State
    tokens: np.ndarray
    key: bytes = b""

    def shared(self, prompt: np.ndarray) -> int:
        return common_length(self.tokens[: self.state.length], prompt)


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


class PrefixCache:
    """A running request holds pages for its longest reply, so none is ever stopped for want of room."""

    def __init__(self, runner: Runner, pages: int) -> None:
        runner.allocate(pages)
        self._runner = runner
        self._page = runner.page_tokens
        self.bound = pages * self._page
        self._free = list(reversed(range(pages)))
        # For each page, how many slots hold it, and how many of those are busy.
        self._holders, self._users = np.zeros((2, pages), np.int32)
        self._busy: list[Slot] = []
        self._idle: dict[Slot, None] = {}  # Least recently used first.
        self._sorted: list[Slot] = []  # The idle slots by key: a prompt shares most with one of its neighbours.

    @property
    def held(self) -> int:
        return self.bound - len(self._free) * self._page

    @property
    def in_use(self) -> int:
        return int(np.count_nonzero(self._users)) * self._page

    def longest(self, prompt: np.ndarray) -> tuple[Slot | None, int]:
        """The slot that holds most of `prompt`, and how much."""
        place = bisect.bisect(self._sorted, prompt.tobytes(), key=_KEY)
        best, most = None, 0
        for slot in (*self._sorted[max(place - 1, 0) : place + 1], *self._busy) if self._runner.rewinds else ():
            could_beat = most < min(slot.state.length, len(prompt)) and slot.tokens[most] == prompt[most]
            if could_beat and (shared := slot.shared(prompt)) > most:
                best, most = slot, shared
        return best, most

    def acquire(self, prompt: np.ndarray, need: int) -> Slot | None:
        """A slot for `need` tokens that already holds as much of `prompt` as any does. None: wait."""
        source, shared = self.longest(prompt)
        lent = source.state.pages[: self._pages(shared)] if source and self._runner.shares_pages else []
        pages, partial = lent[: shared // self._page], lent[shared // self._page :]
        fresh = self._pages(need) - len(pages)
        if (fresh + np.count_nonzero(self._users[pages] == 0)) * self._page > self.bound - self.in_use:
            return None

        self._holders[lent] += 1
        if source and source in self._idle:
            self._idle[source] = self._idle.pop(source)
            if shared == source.state.length:
                self._evict(source)
        # The partly shared page is taken over once no other slot holds it.
        while len(self._free) + len(taken := [page for page in partial if self._holders[page] == 1]) < fresh:
            self._evict(next(iter(self._idle)))
        pages += taken + [self._free.pop() for _ in range(fresh - len(taken))]
        self._holders[pages[len(pages) - fresh :]] += 1
        self._holders[partial] -= 1
        self._users[pages] += 1

        self._busy.append(slot := Slot(State(pages), np.empty(need, np.int32)))
        if source:
            slot.tokens[:shared] = prompt[:shared]
            try:
                self._runner.inherit(slot.state, source.state, shared)
            except Exception:
                self.release(slot, keep=False)
                raise
        return slot

    def record(self, slot: Slot, tokens: Sequence[int]) -> None:
        """Note the tokens that are about to be fed to the slot's state."""
        slot.tokens[slot.state.length : slot.state.length + len(tokens)] = tokens

    def release(self, slot: Slot, *, keep: bool = True) -> None:
        self._busy.remove(slot)
        state = slot.state
        self._users[state.pages] -= 1
        slot.key = slot.tokens[: state.length].tobytes()
        place = bisect.bisect_left(self._sorted, slot.key, key=_KEY)
        known = place < len(self._sorted) and self._sorted[place].key.startswith(slot.key)
        if known or not (keep and self._runner.rewinds and state.length):
            self._let_go(state.pages)
            return
        self._let_go(state.pages[self._pages(state.length) :])
        state.pages, slot.tokens = state.pages[: self._pages(state.length)], np.frombuffer(slot.key, np.int32)
        self._sorted.insert(place, slot)
        self._idle[slot] = None
        if place and slot.key.startswith(self._sorted[place - 1].key):
            self._evict(self._sorted[place - 1])
        if len(self._idle) > MAX_IDLE_SLOTS:
            self._evict(next(iter(self._idle)))

    def clear(self) -> None:
        """Forget every finished sequence."""
        while self._idle:
            self._evict(next(iter(self._idle)))

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._page)

    def _evict(self, slot: Slot) -> None:
        del self._idle[slot], self._sorted[bisect.bisect_left(self._sorted, slot.key, key=_KEY)]
        self._let_go(slot.state.pages)

    def _let_go(self, pages: list[int]) -> None:
        self._holders[pages] -= 1
        self._free += [page for page in reversed(pages) if not self._holders[page]]
