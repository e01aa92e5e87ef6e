"""Faster linear layers on a CPU, with the same arithmetic.

A decoding step multiplies a few rows by every weight, so its time is that of reading the weights. Most
checkpoints hold 16-bit values: FBGEMM keeps them in 16 bits and computes in 32, which halves the reading and
changes no weight. Weights that need 32 bits are laid out once for oneDNN, instead of again at every call.
"""

import math
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from engine.models.local.torch_internals import onednn_linear

# Scaled by a power of two to fill float16's range, a weight keeps every bit down to 2^-32 of the largest.
# Anything smaller is far below the rounding of a float32 sum.
_LARGEST_EXPONENT = 15
_NEGLIGIBLE = 2.0**-24


class HalfStoredLinear(nn.Module):
    def __init__(self, scaled: torch.Tensor, scale: float, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(scaled, None if bias is None else bias * scale)
        self._unscale = torch.tensor(1 / scale)
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.op
        self.bias = bias

    @cached_property
    def weight(self) -> torch.Tensor:
        """Unpacked only for the few models that read a layer's weight themselves."""
        return torch.ops.quantized.linear_unpack_fp16(self._packed)[0] * self._unscale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._multiply(x, self._packed).mul_(self._unscale)


class PrepackedLinear(nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._packed, self._multiply = onednn_linear(weight)
        self.bias = bias

    @cached_property
    def weight(self) -> torch.Tensor:
        return self._packed.to_dense()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._multiply(x, self._packed, self.bias, "none", [], "")


def fast_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
    largest = float(weight.abs().max())
    scale = 2.0 ** (_LARGEST_EXPONENT - math.frexp(largest)[1]) if 1e-20 < largest < math.inf else 1.0
    scaled = weight * scale
    if float((scaled.half().float() - scaled).abs().max()) <= _NEGLIGIBLE:
        return HalfStoredLinear(scaled, scale, bias)
    return PrepackedLinear(weight, bias)


def speed_up_linears(model: Any) -> None:
    """Replace the linear layers of a float32 model on an x86 CPU. Other models are left as they are."""
    supported = "fbgemm" in torch.backends.quantized.supported_engines and torch.backends.mkldnn.is_available()
    if not supported or model.device.type != "cpu" or model.dtype != torch.float32:
        return
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) in (nn.Linear, Conv1D):
                weight = layer.weight.T if type(layer) is Conv1D else layer.weight
                setattr(parent, name, fast_linear(weight.detach().contiguous(), layer.bias))
