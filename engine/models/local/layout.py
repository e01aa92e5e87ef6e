"""All that a step tells the device, as one array: its tokens, where their keys go, and which pages each one reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from engine.models.local.runner import Feed, flatten

#: FlashAttention takes only multiples of this.
PAGE_TOKENS = 256


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True, slots=True)
class Shape:
    """The sizes of a step's tensors. No sequence adds more than `max_q` tokens, or then has more than `max_k`."""

    tokens: int
    logits: int
    sequences: int
    max_q: int
    max_k: int

    @classmethod
    def of(cls, feeds: Sequence[Feed]) -> "Shape":
        counts = [len(feed.tokens) for feed in feeds]
        longest = max(feed.state.length + len(feed.tokens) for feed in feeds)
        return cls(sum(counts), max(sum(feed.logits for feed in feeds), 1), len(feeds), max(counts), longest)

    @property
    def sizes(self) -> list[int]:
        """The lengths of the array's parts, in the order of `Layout`'s."""
        count = self.sequences
        return [*[self.tokens] * 3, self.logits, count + 1, count + 1, count, count * pages_for(self.max_k)]


def lay_out(feeds: Sequence[Feed], shape: Shape, spare: int) -> np.ndarray:
    """Fit the feeds to a shape that may be larger than theirs.

    A feed of more than `max_q` tokens becomes several sequences over the same pages. Each token of padding is a
    sequence of its own in the `spare` page, and the sequences still left over have no tokens.
    """
    numbers = np.zeros(sum(shape.sizes), np.int32)
    parts = np.split(numbers, list(accumulate(shape.sizes[:-1])))
    tokens, positions, slots, wanted, query_starts, key_starts, lengths, table = parts
    for part, values in zip((tokens, positions, wanted), flatten(feeds), strict=True):
        part[: len(values)] = values
    table = table.reshape(shape.sequences, -1)
    table[:], lengths[:] = spare, 1
    counts: list[int] = []
    for feed in feeds:
        end = feed.state.length + len(feed.tokens)
        for start in range(feed.state.length, end, shape.max_q):
            row, stop = len(counts), min(start + shape.max_q, end)
            table[row, : pages_for(stop)] = feed.state.pages[: pages_for(stop)]
            lengths[row] = stop
            counts.append(stop - start)
    counts += [1] * (shape.tokens - sum(counts))
    counts += [0] * (shape.sequences - len(counts))
    query_starts[1:], key_starts[1:] = np.cumsum(counts), np.cumsum(lengths)
    owners = np.repeat(np.arange(shape.sequences), counts)
    slots[:] = table[owners, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    return numbers


class Layout:
    """The parts of `lay_out`'s array on the device. Attention takes 32-bit numbers, and the rest 64-bit ones."""

    def __init__(self, numbers: torch.Tensor, shape: Shape) -> None:
        self.shape = shape
        wide, narrow = shape.sizes[:4], shape.sizes[4:]
        self.tokens, self.positions, self.slots, self.wanted = numbers[: sum(wide)].long().split(wide)
        self.query_starts, self.key_starts, self.lengths, table = numbers[sum(wide) :].split(narrow)
        self.table = table.view(shape.sequences, -1)


def upload(array: np.ndarray, device: torch.device, into: torch.Tensor | None = None) -> torch.Tensor:
    """One copy, which does not wait for the GPU. torch keeps the pinned memory until the copy has run."""
    host = torch.from_numpy(array)
    host = host.pin_memory() if device.type == "cuda" else host
    return host.to(device, non_blocking=True) if into is None else into.copy_(host, non_blocking=True)
