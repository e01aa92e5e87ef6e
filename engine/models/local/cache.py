"""Which sequence keeps which keys and values, within a bound. No tensor is touched here.

A search keeps one slot. Going down its tree extends the slot, and going back crops it, so neither copies.
A prefix that another slot holds is copied once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from engine.models.local.runner import State

MAX_IDLE_SLOTS = 1024
# Room for a search's next steps, so that its slot seldom has to move.
_HEADROOM = 1024


@dataclass(eq=False, slots=True)
class Slot:
    """`tokens` has the slot's capacity; those up to `state.length` are the ones cached."""

    session: str
    state: State
    tokens: np.ndarray

    def shared(self, prompt: np.ndarray) -> int:
        return common_length(self.tokens[: self.state.length], prompt)


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


class PrefixCache:
    """The capacities of all slots never add up to more than `bound` tokens."""

    def __init__(self, new_state: Callable[[int], State], bound: int, context: int) -> None:
        self.bound = bound
        self.held = 0
        self._new_state = new_state
        self._context = context
        self._busy: list[Slot] = []
        self._idle: dict[str, Slot] = {}  # Least recently used first.

    @property
    def in_use(self) -> int:
        return sum(len(slot.tokens) for slot in self._busy)

    def longest(self, prompt: np.ndarray, first: Slot | None = None) -> tuple[Slot | None, int]:
        """The slot that holds most of `prompt`, and how much. `first` wins a tie."""
        best, most = first, first.shared(prompt) if first else 0
        for slot in (*self._busy, *self._idle.values()):
            could_beat = most < min(slot.state.length, len(prompt)) and slot.tokens[most] == prompt[most]
            if could_beat and (shared := slot.shared(prompt)) > most:
                best, most = slot, shared
        return best, most

    def acquire(self, session: str, prompt: np.ndarray, need: int) -> Slot | None:
        """A slot for `need` tokens that already holds as much of `prompt` as any does. None: wait."""
        free = self.bound - self.in_use
        if need > free:
            return None
        own = self._idle.get(session)
        source, shared = self.longest(prompt, own)
        if own and len(own.tokens) >= need:
            slot = self._idle.pop(session)
        else:
            slot = self._allocate(session, need, min(need + _HEADROOM, self._context, free), source)
        slot.session = session
        slot.state.crop(slot.shared(prompt))
        if source and min(shared, source.state.length) > slot.state.length:
            slot.state.extend_from(source.state, shared)
            slot.tokens[:shared] = prompt[:shared]
        if session in self._idle:
            self._drop(self._idle.pop(session))
        self._busy.append(slot)
        return slot

    def _allocate(self, session: str, need: int, capacity: int, source: Slot | None) -> Slot:
        """Evict until a new slot fits. The source goes last, and is itself taken over if it is big enough."""
        for slot in sorted(self._idle.values(), key=lambda slot: slot is source):
            if self.held + (need if slot is source else capacity) <= self.bound:
                break
            del self._idle[slot.session]
            if slot is source and len(slot.tokens) >= need:
                return slot
            self._drop(slot)
        capacity = min(capacity, self.bound - self.held)
        self.held += capacity
        return Slot(session, self._new_state(capacity), np.empty(capacity, np.int32))

    def record(self, slot: Slot, tokens: Sequence[int]) -> None:
        """Note the tokens that are about to be fed to the slot's state."""
        slot.tokens[slot.state.length : slot.state.length + len(tokens)] = tokens

    def release(self, slot: Slot, *, keep: bool = True) -> None:
        self._busy.remove(slot)
        if not keep:
            self._drop(slot)
            return
        if slot.session in self._idle:
            self._drop(self._idle.pop(slot.session))
        self._idle[slot.session] = slot
        if len(self._idle) > MAX_IDLE_SLOTS:
            self._drop(self._idle.pop(next(iter(self._idle))))

    def _drop(self, slot: Slot) -> None:
        self.held -= len(slot.tokens)
        slot.state = self._new_state(0)
