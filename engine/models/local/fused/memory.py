"""Tensors on huge pages. A step reads hundreds of megabytes once each, so small pages would miss the TLB."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch

_BLOCK_BYTES = 64 << 20
_CACHE_LINE = 64


def huge_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Only Linux takes the advice, and only if it was built to.
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(*shape)


class Arena:
    """Keeps copies of tensors side by side, for as long as it lives."""

    def __init__(self) -> None:
        self._blocks: list[torch.Tensor] = []
        self._free = torch.empty(0, dtype=torch.uint8)

    def hold(self, tensor: torch.Tensor | None) -> int | None:
        """The address of a contiguous copy."""
        if tensor is None:
            return None
        size = tensor.nbytes
        if size > len(self._free):
            self._free = huge_empty([max(size, _BLOCK_BYTES)], torch.uint8)
            self._blocks.append(self._free)
        copy = self._free[:size].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        self._free = self._free[size + -size % _CACHE_LINE :]
        return copy.data_ptr()
