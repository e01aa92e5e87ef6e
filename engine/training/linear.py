"""Linear layers that train faster on a CPU, still in float32.

torch gives their products to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is twice as fast there.
"""

from typing import Any

import torch
from torch import nn

from engine.models.local.torch_internals import onednn_product

#: With fewer weights, a product takes less time than oneDNN does to prepare for its shape.
_SMALLEST = 1 << 16


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return onednn_product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        x, weight = ctx.saved_tensors
        return (
            onednn_product(grad, weight.T) if ctx.needs_input_grad[0] else None,
            onednn_product(grad.T, x.T) if ctx.needs_input_grad[1] else None,
        )


class _Linear(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = _Product.apply(x.flatten(end_dim=-2), self.weight).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


def speed_up_training(model: Any) -> None:
    """For a model that stays on the CPU. Its parameters, and their names, are left as they are."""
    if model.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX512":
        for layer in model.modules():
            if type(layer) is nn.Linear and layer.in_features * layer.out_features >= _SMALLEST:
                layer.__class__ = _Linear
