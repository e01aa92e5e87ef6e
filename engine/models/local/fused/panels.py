"""Pack a weight matrix into the panels that `decoder.c` reads."""

import torch
from torch.nn.functional import pad


def pack(weight: torch.Tensor, lanes: int, *, int8: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the panels, and for int8 the scale of each output. Outputs are padded to whole panels.

    Without `int8` no weight changes: they are stored in 16 bits only if every one fits. In the narrow
    formats, the values that one lane needs lie side by side in one 32-bit word.
    """
    weight = pad(weight, (0, 0, 0, -len(weight) % (2 * lanes)))
    inputs = weight.shape[1]
    if int8:
        scale = weight.abs().amax(1).clamp_min(1e-20) / 127
        levels = (weight / scale[:, None]).round().to(torch.int8)
        return levels.view(-1, 2, lanes, inputs // 2, 2).permute(0, 3, 2, 4, 1), scale
    narrow = weight.bfloat16()
    if torch.equal(narrow.float(), weight):
        return narrow.view(-1, 2, lanes, inputs).permute(0, 3, 2, 1), None
    return weight.view(-1, 2 * lanes, inputs).transpose(1, 2), None


def interleave(gate: torch.Tensor, up: torch.Tensor, lanes: int) -> torch.Tensor:
    """Make each panel half gate and half value, so that the activation needs no pass of its own."""
    return torch.stack([gate.unflatten(0, (-1, lanes)), up.unflatten(0, (-1, lanes))], 1).flatten(0, 2)
