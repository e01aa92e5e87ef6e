"""Run a Llama-style model on a CPU with one call into `decoder.c` for each step."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from engine.models.local.fused import kernel
from engine.models.local.fused.kernel import Arena
from engine.models.local.memory import huge_zeros
from engine.models.local.runner import Feed, State
from engine.models.local.widened import ROWS, is_widened

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "granite", "granitemoehybrid")
STEP_TOKENS = 192
_LINE_FLOATS = 16


def is_llama_style(config: Any) -> bool:
    plain = set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    return config.model_type in MODEL_TYPES and plain and not getattr(config, "num_local_experts", 0)


class FusedRunner:
    """Raises NotImplementedError for a model of another layout. It keeps no reference to the model's layers.

    With `int8`, the weights and the cache are rounded to 8 bits, and what they multiply to 8 or 16.
    """

    rewinds = shares_pages = True

    def __init__(self, model: Any, context: int, *, int8: bool = False) -> None:
        config = model.config
        if not is_llama_style(config) or model.model.rotary_emb is None:
            raise NotImplementedError(f"the CPU kernel runs only dense models of type {', '.join(MODEL_TYPES)}")
        if model.device.type != "cpu" or not (model.dtype == torch.float32 or is_widened(model)):
            raise NotImplementedError("the CPU kernel runs only on a CPU, in float32 or int8")
        body = model.model
        self._kernel = kernel.load_kernel()
        self._lanes = self._kernel.lanes()
        self._int8 = int8
        inner = getattr(config, "shared_intermediate_size", config.intermediate_size)
        size, heads, shared = body.layers[0].self_attn.head_dim, config.num_attention_heads, config.num_key_value_heads
        self._span_tokens = self._kernel.max_queries() // (heads // shared)
        if (
            config.hidden_act != "silu"
            or getattr(config, "mlp_bias", False)
            or (getattr(config, "sliding_window", None) or context) < context
            or any(n % (2 * self._lanes) for n in (size, config.hidden_size, inner))
            or size > self._kernel.max_head()
            or size != 2 * len(body.rotary_emb.inv_freq)
            or not self._span_tokens
        ):
            raise NotImplementedError("the CPU kernel does not support this model's sizes, window or activation")

        self._embedding_gain = getattr(config, "embedding_multiplier", 1)
        self._residual_gain = getattr(config, "residual_multiplier", 1)
        self._vocabulary = len(model.lm_head.weight)
        self._model = kernel.Model(
            depth=len(body.layers),
            width=config.hidden_size,
            heads=heads,
            shared_heads=shared,
            head_size=size,
            cache_format=self._kernel.cache_format(int8),
            hidden_stride=config.hidden_size + _LINE_FLOATS,
            wide_stride=max(inner, (heads + 2 * shared) * size) + _LINE_FLOATS,
            epsilon=config.rms_norm_eps,
            attention_scale=body.layers[0].self_attn.scaling,
            rotation_gain=body.rotary_emb.attention_scaling,
        )
        self.pack(model)
        groups = math.ceil(max(config.hidden_size, heads * size, inner) / self._kernel.group())
        # The floats that each row of a step needs in these fields of `kernel.Step`.
        self._widths = {
            "hidden": self._model.hidden_stride,
            "turns": size,
            "wide": self._model.wide_stride,
            "partial": self._kernel.max_parts() * heads * (size + 2),
            "inputs": groups * self._kernel.group(),
            "units": groups,
            "excess": 1,
        }
        self._step = kernel.Step()
        self._buffers: dict[str, np.ndarray] = {}
        self._page_bytes = len(body.layers) * shared * self._kernel.sheet_bytes(self._model)
        self.page_tokens = self._kernel.page_tokens()
        self.bytes_per_token = self._page_bytes // self.page_tokens
        self.step_tokens = STEP_TOKENS
        self.limits: list[str] = []

    def pack(self, model: Any) -> None:
        """Take the model's weights as they are now."""
        body, packed = model.model, self._model
        self._arena = Arena()
        table = body.embed_tokens.weight.detach()
        room = torch.from_numpy(self._arena.take(table.nbytes))
        self._embeddings = room.view(table.dtype).view(table.shape).copy_(table)
        packed.layers = (kernel.Layer * len(body.layers))(*map(self._layer, body.layers))
        packed.norm, packed.frequencies = self._hold(body.norm.weight), self._hold(body.rotary_emb.inv_freq)
        packed.head = self._matrix(model.lm_head.weight, gain=1 / getattr(model.config, "logits_scaling", 1))

    def _hold(self, tensor: torch.Tensor | None) -> int | None:
        return self._arena.hold(None if tensor is None else tensor.detach().float().numpy())

    def _matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None, gain: float = 1) -> kernel.Matrix:
        (count, inputs), parts = weight.shape, weight.detach().split(ROWS)
        outputs = count + -count % (2 * self._lanes)
        narrow = weight.dtype == torch.bfloat16 or all(torch.equal(part.bfloat16().float(), part) for part in parts)
        format = self._kernel.weight_format(self._int8, narrow)
        matrix = kernel.Matrix(None, self._hold(torch.zeros(outputs)), self._hold(bias), format, inputs, outputs, gain)
        matrix.panels = self._arena.take(self._kernel.matrix_bytes(matrix)).ctypes.data
        for index, part in enumerate(parts):
            part = part.float().contiguous()
            self._kernel.pack(matrix, part.data_ptr(), index * ROWS, len(part), torch.get_num_threads())
        return matrix

    def _layer(self, layer: Any) -> kernel.Layer:
        attention, (gate, up, down) = layer.self_attn, _mlp_weights(layer)
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        bias = None if attention.q_proj.bias is None else torch.cat([p.bias for p in projections])
        normed = hasattr(attention, "q_norm")
        # Each panel is half gate and half value, so that the activation needs no pass of its own.
        gate_up = torch.stack([half.unflatten(0, (-1, self._lanes)) for half in (gate, up)], 1).flatten(0, 2)
        return kernel.Layer(
            attention_norm=self._hold(layer.input_layernorm.weight),
            query_norm=self._hold(attention.q_norm.weight) if normed else None,
            key_norm=self._hold(attention.k_norm.weight) if normed else None,
            mlp_norm=self._hold(layer.post_attention_layernorm.weight),
            qkv=self._matrix(torch.cat([p.weight for p in projections]), bias),
            out=self._matrix(attention.o_proj.weight, attention.o_proj.bias, self._residual_gain),
            gate_up=self._matrix(gate_up),
            down=self._matrix(down, gain=self._residual_gain),
        )

    def allocate(self, pages: int) -> None:
        self._pool = huge_zeros(pages * self._page_bytes).reshape(pages, self._page_bytes)
        self._model.pool = self._pool.ctypes.data

    def inherit(self, state: State, source: State, length: int) -> None:
        index, partial = divmod(length, self.page_tokens)
        if partial and state.pages[index] != source.pages[index]:
            self._pool[state.pages[index]] = self._pool[source.pages[index]]
        state.length = length

    def forward(self, feeds: Sequence[Feed]) -> torch.Tensor:
        tokens: list[int] = []
        tables: dict[str, list[int]] = {"spans": [], "last_spans": [], "pages": [], "wanted": []}
        spans, last_spans, pages, wanted = tables.values()
        for feed in feeds:
            end = feed.state.length + len(feed.tokens)
            if end > len(feed.state.pages) * self.page_tokens:
                raise IndexError("a sequence has outgrown its pages")
            spans += self._spans(len(pages), feed.state.length, end, len(tokens))
            last_spans += self._spans(len(pages), end - feed.logits, end, len(wanted))
            pages += feed.state.pages
            tokens += feed.tokens
            wanted += range(len(tokens) - feed.logits, len(tokens))
        step = self._step
        for name, table in tables.items():
            self._buffer(name, len(table), 1, np.int64)[:, 0] = table
        hidden, *_ = (self._buffer(name, len(tokens), width) for name, width in self._widths.items())
        np.multiply(self._embeddings[tokens].float().numpy(), self._embedding_gain, out=hidden[:, :-_LINE_FLOATS])
        logits = self._buffer("logits", len(wanted), self._model.head.outputs)
        step.span_count, step.last_span_count = len(spans) // 4, len(last_spans) // 4
        step.rows, step.wanted_count, step.threads = len(tokens), len(wanted), torch.get_num_threads()
        self._kernel.forward(self._model, step)
        for feed in feeds:
            feed.state.length += len(feed.tokens)
        return torch.from_numpy(logits[:, : self._vocabulary])

    def _spans(self, first_page: int, start: int, end: int, row: int) -> list[int]:
        """The fields of the kernel's spans for these positions, one span after another."""
        size = self._span_tokens
        return [n for at in range(start, end, size) for n in (first_page, at, min(size, end - at), row + at - start)]

    def _buffer(self, name: str, rows: int, width: int, dtype: type = np.float32) -> np.ndarray:
        """Room for a field of the step. It is kept, since fresh memory costs a fault for every page."""
        if name not in self._buffers or len(self._buffers[name]) < rows:
            room = huge_zeros(2 * rows * width * np.dtype(dtype).itemsize)
            self._buffers[name] = room.view(dtype).reshape(-1, width)
            setattr(self._step, name, room.ctypes.data)
        return self._buffers[name][:rows]


def _mlp_weights(layer: Any) -> tuple[torch.Tensor, ...]:
    """The gate, up and down matrices. Granite 4 keeps the first two as one."""
    if mlp := getattr(layer, "shared_mlp", None):
        return (*mlp.input_linear.weight.chunk(2), mlp.output_linear.weight)
    return layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight, layer.mlp.down_proj.weight
