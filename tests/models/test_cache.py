import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.models.local.cache import PrefixCache


class ListState:
    """Holds the tokens themselves in place of their keys and values."""

    def __init__(self, capacity):
        self.capacity, self.held = capacity, []

    @property
    def length(self):
        return len(self.held)

    def crop(self, length):
        del self.held[length:]

    def extend_from(self, other, length):
        self.held += other.held[self.length : length]


def fill(cache, slot, prompt):
    cache.record(slot, prompt[slot.state.length :])
    slot.state.held = list(prompt)


requests = st.tuples(
    st.sampled_from("abcd"), st.lists(st.integers(0, 1), max_size=12), st.integers(1, 6), st.integers(0, 3)
)


@settings(max_examples=300)
@given(st.integers(18, 70), st.lists(requests, max_size=25))
def test_a_slot_holds_a_true_prefix_and_the_bound_is_kept(bound, steps):
    cache, busy = PrefixCache(ListState, bound, 18), []
    for session, prompt, reply, keep_busy in steps:
        slot = cache.acquire(session, np.array(prompt, np.int32), len(prompt) + reply)
        assert slot or busy
        if slot:
            assert slot.state.held == prompt[: slot.state.length]
            assert slot.state.capacity >= len(prompt) + reply
            fill(cache, slot, prompt)
            busy.append(slot)
        assert cache.in_use <= cache.held <= bound
        while len(busy) > keep_busy:
            cache.release(busy.pop(0))


def test_a_search_keeps_its_slot_and_others_copy_from_it():
    cache = PrefixCache(ListState, 1000, 100)
    first = cache.acquire("a", np.array([1, 2, 3, 4]), 10)
    fill(cache, first, [1, 2, 3, 4])
    other = cache.acquire("b", np.array([1, 2, 3, 9]), 10)
    cache.release(first)
    assert other.state.held == [1, 2, 3]
    assert cache.acquire("a", np.array([1, 2, 7]), 10) is first
    assert first.state.held == [1, 2]


def test_the_least_recently_used_slot_goes_first():
    cache = PrefixCache(ListState, 20, 10)
    for session, prompt in (("a", [1]), ("b", [2]), ("a", [1]), ("c", [3])):
        slot = cache.acquire(session, np.array(prompt), 10)
        fill(cache, slot, prompt)
        cache.release(slot)
    assert [cache.longest(np.array([token]))[1] for token in (1, 2, 3)] == [1, 0, 1]
