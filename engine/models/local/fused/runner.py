"""Run a Llama-style model on a CPU with one call into `decoder.c` for each step."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from engine.models.local.fused import kernel
from engine.models.local.fused.kernel import Arena, huge_empty, interleave, pack
from engine.models.local.runner import Feed, flatten

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "granite", "granitemoehybrid")
STEP_TOKENS = 288
_MAX_HEAD = 256


class FusedState:
    """Keys are stored in panels of tokens, so they are copied in whole panels."""

    def __init__(self, shape: tuple[int, int, int], dtype: torch.dtype, panel: int, capacity: int) -> None:
        depth, heads, size = shape
        self.length = 0
        self.capacity = capacity + -capacity % panel
        self.cache = huge_empty((depth, 2, heads, self.capacity, size), dtype)
        self._panel = panel

    def crop(self, length: int) -> None:
        self.length = min(self.length, length)

    def extend_from(self, other: "FusedState", length: int) -> None:
        tokens = slice(self.length - self.length % self._panel, length + -length % self._panel)
        self.cache[:, :, :, tokens] = other.cache[:, :, :, tokens]
        self.length = length


class FusedRunner:
    """Raises NotImplementedError for a model of another layout. It keeps no reference to the model's layers.

    With `int8`, weights are rounded to 8 bits, and their inputs and the cache to 16.
    """

    rewinds = True

    def __init__(self, model: Any, context: int, *, int8: bool = False) -> None:
        config = model.config
        if config.model_type not in MODEL_TYPES or (model.device.type, model.dtype) != ("cpu", torch.float32):
            raise NotImplementedError(f"the CPU kernel runs only models of type {', '.join(MODEL_TYPES)}")
        body = model.model
        if getattr(config, "num_local_experts", 0) or body.rotary_emb is None:
            raise NotImplementedError("the CPU kernel runs no model with experts, or without RoPE")
        self._kernel = kernel.load_kernel()
        self._lanes = self._kernel.lanes()
        self._int8 = int8
        inner = getattr(config, "shared_intermediate_size", config.intermediate_size)
        size, heads, shared = body.layers[0].self_attn.head_dim, config.num_attention_heads, config.num_key_value_heads
        self._span_tokens = self._kernel.block_rows() // (heads // shared)
        if (
            config.hidden_act != "silu"
            or getattr(config, "mlp_bias", False)
            or (getattr(config, "sliding_window", None) or context) < context
            or any(n % (2 * self._lanes) for n in (size, config.hidden_size, inner))
            or size > _MAX_HEAD
            or not self._span_tokens
        ):
            raise NotImplementedError("the CPU kernel does not support this model's sizes, window or activation")

        self._hold = Arena().hold
        self._embed, self._rotary = body.embed_tokens, body.rotary_emb
        self._embedding_gain = getattr(config, "embedding_multiplier", 1)
        self._residual_gain = getattr(config, "residual_multiplier", 1)
        self._vocabulary = len(model.lm_head.weight)
        self._shape = (len(body.layers), shared, size)
        self._dtype = torch.bfloat16 if int8 else torch.float32
        self._model = kernel.Model(
            layers=(kernel.Layer * len(body.layers))(*map(self._layer, body.layers)),
            norm=self._hold(body.norm.weight),
            head=self._matrix(model.lm_head.weight, gain=1 / getattr(config, "logits_scaling", 1)),
            depth=len(body.layers),
            width=config.hidden_size,
            heads=heads,
            shared_heads=shared,
            head_size=size,
            cache_format=self._dtype.itemsize,
            epsilon=config.rms_norm_eps,
            attention_scale=body.layers[0].self_attn.scaling,
        )
        narrow = max(config.hidden_size, heads * size)
        wide = max(inner, (heads + 2 * shared) * size, narrow)
        # For each row of a step: `normed`, `wide`, `partial`, `levels` and `units` in the kernel's DecoderStep.
        self._scratch_widths = (narrow, wide, self._kernel.max_parts() * heads * (size + 2), wide // 2, 1)
        self._scratch = [torch.empty(0, width) for width in self._scratch_widths]
        self.bytes_per_token = 2 * len(body.layers) * shared * size * self._dtype.itemsize
        self.step_tokens = STEP_TOKENS

    def _matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None, gain: float = 1) -> kernel.Matrix:
        panels, scale = pack(weight, self._lanes, int8=self._int8)
        inputs = weight.shape[1]
        addresses = map(self._hold, (panels, scale, bias))
        return kernel.Matrix(*addresses, panels.itemsize, inputs, panels.numel() // inputs, gain)

    def _layer(self, layer: Any) -> kernel.Layer:
        attention, (gate, up, down) = layer.self_attn, _mlp_weights(layer)
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        bias = None if attention.q_proj.bias is None else torch.cat([p.bias for p in projections])
        normed = hasattr(attention, "q_norm")
        return kernel.Layer(
            attention_norm=self._hold(layer.input_layernorm.weight),
            query_norm=self._hold(attention.q_norm.weight) if normed else None,
            key_norm=self._hold(attention.k_norm.weight) if normed else None,
            mlp_norm=self._hold(layer.post_attention_layernorm.weight),
            qkv=self._matrix(torch.cat([p.weight for p in projections]), bias),
            out=self._matrix(attention.o_proj.weight, attention.o_proj.bias, self._residual_gain),
            gate_up=self._matrix(interleave(gate, up, self._lanes)),
            down=self._matrix(down, gain=self._residual_gain),
        )

    def new_state(self, capacity: int) -> FusedState:
        return FusedState(self._shape, self._dtype, 2 * self._lanes, capacity)

    def forward(self, feeds: Sequence[Feed]) -> torch.Tensor:
        tokens, positions, wanted = flatten(feeds)
        hidden = self._embed(torch.tensor(tokens)) * self._embedding_gain
        cos, sin = (t.contiguous() for t in self._rotary(hidden, torch.tensor([positions])))
        if cos.shape[-1] != self._model.head_size:
            raise NotImplementedError("the CPU kernel rotates whole heads only")
        if len(tokens) > len(self._scratch[0]):
            self._scratch = [torch.empty(len(tokens), width) for width in self._scratch_widths]
        spans, rows = self._spans(feeds), np.array(wanted, np.int64)
        logits = torch.empty(len(wanted), self._model.head.outputs)
        step = kernel.DecoderStep(
            spans.ctypes.data,
            rows.ctypes.data,
            *(tensor.data_ptr() for tensor in (cos, sin, hidden, *self._scratch, logits)),
            len(spans),
            len(tokens),
            len(wanted),
            torch.get_num_threads(),
        )
        self._kernel.forward(ctypes.byref(self._model), ctypes.byref(step))
        for feed in feeds:
            feed.state.length += len(feed.tokens)
        return logits[:, : self._vocabulary]

    def _spans(self, feeds: Sequence[Feed]) -> np.ndarray:
        """The rows of the kernel's `Span` array."""
        spans, row = [], 0
        for feed in feeds:
            state, count = feed.state, len(feed.tokens)
            if state.length + count > state.capacity:
                raise IndexError("a sequence has outgrown its cache")
            for offset in range(0, count, self._span_tokens):
                length = min(self._span_tokens, count - offset)
                spans.append((state.cache.data_ptr(), state.capacity, state.length + offset, length, row + offset))
            row += count
        return np.array(spans, np.int64)


def _mlp_weights(layer: Any) -> tuple[torch.Tensor, ...]:
    """The gate, up and down matrices. Granite 4 keeps the first two as one."""
    if mlp := getattr(layer, "shared_mlp", None):
        return (*mlp.input_linear.weight.chunk(2), mlp.output_linear.weight)
    return layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight, layer.mlp.down_proj.weight
