"""Every use of torch's private names. `pyproject.toml` bounds it to the versions that have them."""

from collections.abc import Callable

import torch

from engine.core.errors import private_name


def onednn_linear(weight: torch.Tensor) -> tuple[torch.Tensor, Callable[..., torch.Tensor]]:
    """A weight laid out for oneDNN, and the operation that multiplies by it."""
    packed = private_name(torch.ops.mkldnn, "_reorder_linear_weight")(weight, 16)
    return packed, private_name(torch.ops.mkldnn, "_linear_pointwise").default


def onednn_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T` by oneDNN, with no gradient."""
    return private_name(torch.ops.mkldnn, "_linear_pointwise").default(x, weight, None, "none", [], "")
