"""Large blocks of host memory. A step reads hundreds of megabytes once each, so small pages would miss the TLB."""

import mmap
import sys
from contextlib import suppress

import numpy as np
import psutil

#: Linux's MAP_NORESERVE. Without it, a process whose untouched blocks add up to more than the machine has cannot fork.
_UNRESERVED = 0x4000 if sys.platform == "linux" else 0


def huge_zeros(size: int) -> np.ndarray:
    """So many bytes, which take no memory until they are used."""
    if size <= psutil.virtual_memory().total:
        with suppress(OSError):
            pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | _UNRESERVED)
            # Only Linux takes the advice, and only if it was built to.
            with suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            return np.frombuffer(pages, np.uint8, size)
    raise MemoryError(f"there is no room for {size} bytes")
