import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.models.local.cache import PrefixCache


class ListRunner:
    """Its pages hold the tokens themselves in place of their keys and values."""

    page_tokens, rewinds, shares_pages = 3, True, True

    def allocate(self, pages):
        self.pool, self.copies = [[None] * 3 for _ in range(pages)], 0

    def inherit(self, state, source, length):
        if length % 3 and (page := state.pages[length // 3]) != source.pages[length // 3]:
            self.pool[page] = list(self.pool[source.pages[length // 3]])
            self.copies += 1
        state.length = length

    def read(self, state):
        return [token for page in state.pages for token in self.pool[page]][: state.length]


def ask(cache, runner, prompt, reply=()):
    """Returns the busy slot, and how many of its tokens were cached."""
    tokens = [*prompt, *reply]
    if not (slot := cache.acquire(np.array(prompt, np.int32), len(tokens) + 1)):
        return None, 0
    cached = slot.state.length
    assert runner.read(slot.state) == prompt[:cached]
    cache.record(slot, tokens[cached:])
    for position in range(cached, len(tokens)):
        runner.pool[slot.state.pages[position // 3]][position % 3] = tokens[position]
    slot.state.length = len(tokens)
    return slot, cached


tokens = st.sampled_from([0, 0, 0, 1, 256])
requests = st.tuples(st.lists(tokens, max_size=12), st.lists(tokens, max_size=5), st.integers(0, 3), st.booleans())


@settings(max_examples=300)
@given(st.integers(6, 20), st.lists(requests, max_size=25))
def test_no_request_disturbs_another_and_no_page_is_lost(pages, steps):
    cache, busy = PrefixCache(runner := ListRunner(), pages), {}
    for prompt, reply, keep_busy, keep in steps:
        slot, _ = ask(cache, runner, prompt, reply)
        assert slot or busy
        busy |= {slot: prompt + reply} if slot else {}
        assert all(runner.read(slot.state) == held for slot, held in busy.items())
        assert cache.in_use <= cache.held <= cache.bound
        for slot in list(busy)[keep_busy:]:
            cache.release(slot, keep=keep)
            del busy[slot]
    for slot in busy:
        cache.release(slot)
    assert sorted(cache.acquire(np.array([], np.int32), cache.bound).state.pages) == list(range(pages))


@given(st.lists(st.lists(tokens, max_size=12), max_size=20))
def test_with_room_every_earlier_prefix_is_found(prompts):
    cache, seen = PrefixCache(runner := ListRunner(), 200), {()}
    for prompt in prompts:
        slot, cached = ask(cache, runner, prompt)
        prefixes = {tuple(prompt[:length]) for length in range(len(prompt) + 1)}
        assert cached == max(map(len, prefixes & seen))
        seen |= prefixes
        cache.release(slot)


def test_a_prefix_is_held_once_and_going_down_copies_nothing():
    cache = PrefixCache(runner := ListRunner(), 100)
    cache.release(ask(cache, runner, [1] * 30, [2])[0])
    cache.release(ask(cache, runner, [1] * 30 + [2, 3], [4])[0])
    assert (cache.held, runner.copies) == (33, 0)
    cache.release(ask(cache, runner, [1] * 30 + [2, 5])[0])
    assert (cache.held, runner.copies) == (36, 1)


def test_the_least_recently_used_slot_goes_first():
    cache = PrefixCache(runner := ListRunner(), 2)
    for token in (1, 2, 1, 3):
        cache.release(ask(cache, runner, [token])[0])
    assert [cache.longest(np.array([token], np.int32))[1] for token in (1, 2, 3)] == [1, 0, 1]
