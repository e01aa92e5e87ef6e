"""Run many sequences as one row of tokens, through the model's own layers, over one pool of pages.

Only attention is replaced, through transformers' attention interface. Each layer writes its new keys and values
to the pool once, and attends once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from engine.models.local.attention import (
    Attention,
    GatheredAttention,
    Heads,
    PagedAttention,
    first_sentence,
    in_groups,
    kernel_fault,
)
from engine.models.local.graphs import BUCKETS, Graphs
from engine.models.local.layout import PAGE_TOKENS, Layout, Shape, lay_out, pages_for, upload
from engine.models.local.memory import huge_zeros
from engine.models.local.runner import Feed, State

ATTENTION = "toolgrove_packed"
CPU_STEP_TOKENS, GPU_STEP_TOKENS = 512, 4096
# The kernel works on so many rows of queries at once, however few of them are real.
_TILE = 64
_MANY_HEADS_A_GROUP = 4

#: Takes a layer's queries, keys and values as `[tokens, heads, width]`.
_Step = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Heads], torch.Tensor]


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    step: _Step,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or any(options.get(n) is not None for n in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("this attention has terms beyond a scaled dot product")
    heads = Heads(query.shape[1], key.shape[1], key.shape[3], value.shape[3], value.dtype, scaling, sliding_window)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return step(query, key, value, heads)[None], None


transformers.AttentionInterface.register(ATTENTION, _attend)


class PackedRunner:
    """Raises, on construction, for a model whose attention cannot be replaced.

    `as_gpu` takes the GPU's path on a CPU too, to check it. `allocate` makes a graph for each of `buckets`.
    """

    page_tokens = PAGE_TOKENS
    rewinds = shares_pages = True

    @torch.inference_mode()
    def __init__(self, model: Any, context: int, *, as_gpu: bool = False) -> None:
        self._model, self._context, self._device = model, context, model.device
        self._gpu = as_gpu or model.device.type == "cuda"
        self.step_tokens = GPU_STEP_TOKENS if self._gpu else CPU_STEP_TOKENS
        self._layers: list[Heads] = []
        self._pool: list[torch.Tensor] = []
        self._spare = 0
        self._graphs: Graphs | None = None

        def note(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, heads: Heads) -> torch.Tensor:
            self._layers.append(heads)
            return value.new_zeros(1, heads.queries, heads.value_width)

        model.set_attn_implementation(ATTENTION)
        zero = torch.zeros(1, dtype=torch.long, device=self._device)
        self._sample_logits = self._through_model(zero, zero, zero, note)
        window = getattr(model.config.get_text_config(), "sliding_window", None)
        kinds = getattr(model.config.get_text_config(), "layer_types", None) or ["sliding_attention"]
        windowed = any(heads.window for heads in self._layers)
        if not self._layers or (window and window < context and "sliding_attention" in kinds and not windowed):
            raise NotImplementedError("the model does not pass its attention through the attention interface")
        self.bytes_per_token = sum(h.slot[0] * h.slot[1] * h.dtype.itemsize for h in self._layers)

        fault = kernel_fault(self._layers, self._device) if self._gpu else None
        self._paged = self._gpu and not fault
        self.buckets: Sequence[int] = BUCKETS if self._paged else ()
        self.limits = [f"attention copies the cache in each layer, and has no CUDA graphs ({fault})"] if fault else []

    @torch.inference_mode()
    def allocate(self, pages: int) -> None:
        """One more page takes what padding writes. A CPU commits a page's memory only when it is first used."""
        self._graphs, self._pool, self._spare = None, [], pages
        slots = (pages + 1) * PAGE_TOKENS
        self._pool = [self._zeros((slots, *heads.slot), heads.dtype) for heads in self._layers]
        if not self.buckets:
            return
        # The heads of a group share a tile only if every sequence has one query, so each token then goes alone.
        grouped = all(h.queries >= _MANY_HEADS_A_GROUP * h.shared and not h.window for h in self._layers)
        max_k = pages_for(self._context) * PAGE_TOKENS
        shapes = [Shape(size, size, size, 1 if grouped else min(size, _TILE), max_k) for size in self.buckets]
        try:
            self._graphs = Graphs(self._run, shapes, self._spare, self._sample_logits)
        except RuntimeError as error:
            self.buckets = ()
            self.limits.append(f"decoding has no CUDA graphs, as its step cannot be captured ({first_sentence(error)})")

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self._device.type != "cpu":
            return torch.zeros(shape, dtype=dtype, device=self._device)
        return torch.from_numpy(huge_zeros(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)

    @torch.inference_mode()
    def inherit(self, state: State, source: State, length: int) -> None:
        page, count = divmod(length, PAGE_TOKENS)
        if count and state.pages[page] != source.pages[page]:
            ours, theirs = state.pages[page] * PAGE_TOKENS, source.pages[page] * PAGE_TOKENS
            for layer in self._pool:
                layer[ours : ours + count] = layer[theirs : theirs + count]
        state.length = length

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> torch.Tensor:
        shape = Shape.of(feeds)
        logits = self._graphs.run(feeds, shape) if self._graphs else None
        if logits is None:
            groups = None if self._paged else in_groups(feeds, together=self._gpu)
            logits = self._run(upload(lay_out(feeds, shape, self._spare), self._device), shape, groups)
        for feed in feeds:
            feed.state.length += len(feed.tokens)
        return logits[: sum(feed.logits for feed in feeds)]

    def _run(self, numbers: torch.Tensor, shape: Shape, groups: list[Shape] | None = None) -> torch.Tensor:
        layout, layers = Layout(numbers, shape), iter(self._pool)
        attention: Attention = PagedAttention(layout) if self._paged else GatheredAttention(layout, groups or [shape])

        def step(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, heads: Heads) -> torch.Tensor:
            pool = next(layers).index_copy_(0, layout.slots, torch.cat([key, value], 2))
            return attention(query, pool, heads)

        return self._through_model(layout.tokens, layout.positions, layout.wanted, step)

    def _through_model(
        self, tokens: torch.Tensor, positions: torch.Tensor, wanted: torch.Tensor, step: _Step
    ) -> torch.Tensor:
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], "logits_to_keep": wanted}
        return self._model(**inputs, use_cache=False, step=step).logits[0]
