"""What this machine offers the local runtime."""

import torch

from engine.models.local.fused.kernel import load_kernel


def gpus() -> list[tuple[str, int]]:
    """The name and the bytes of each GPU that torch can use."""
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [(card.name, card.total_memory) for card in cards]


def kernel_bits() -> int | None:
    """The width of the CPU kernel's vectors, or None if it cannot be built."""
    try:
        return 32 * load_kernel().lanes()
    except NotImplementedError:
        return None
