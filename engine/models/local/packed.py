"""Run many sequences as one row of tokens, without padding, through the model's own layers.

Only attention is replaced, through transformers' attention interface. It writes each sequence's keys and
values in place and attends over that sequence alone, so the cache is never concatenated or gathered.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

from engine.models.local.runner import Feed, flatten

ATTENTION = "toolgrove_packed"
CPU_STEP_TOKENS, GPU_STEP_TOKENS = 512, 4096


class PackedState:
    """One pair of `[1, heads, capacity, width]` tensors for each layer, allocated on first use."""

    def __init__(self, capacity: int) -> None:
        self.length = 0
        self.capacity = capacity
        self.layers: list[tuple[torch.Tensor, torch.Tensor]] = []

    def layer(self, index: int, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if index == len(self.layers):
            keys, values = (t.new_empty(1, t.shape[1], self.capacity, t.shape[3]) for t in (key, value))
            self.layers.append((keys, values))
        return self.layers[index]

    def crop(self, length: int) -> None:
        self.length = min(self.length, length)

    def extend_from(self, other: "PackedState", length: int) -> None:
        for index, theirs in enumerate(other.layers):
            for target, source in zip(self.layer(index, *theirs), theirs, strict=True):
                target[:, :, self.length : length] = source[:, :, self.length : length]
        self.length = length


@dataclass(slots=True)
class _Step:
    """What the layers of one forward pass share."""

    feeds: Sequence[Feed]
    layer: int = 0
    windowed: bool = False
    masks: dict[tuple[int, int, int, int | None], torch.Tensor] = field(default_factory=dict)

    def mask(self, like: torch.Tensor, count: int, span: int, groups: int, window: int | None) -> torch.Tensor:
        """The causal mask of the last `count` of `span` tokens, once for each query head of a group."""
        key = (count, span, groups, window)
        if key not in self.masks:
            hidden = like.new_full((count, span), -torch.inf)
            mask = hidden.triu(span - count + 1)
            if window:
                mask += hidden.tril(span - count - window)
            self.masks[key] = mask.repeat(groups, 1)
        return self.masks[key]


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
    heads, shared = query.shape[1], key.shape[1]
    step.windowed |= bool(sliding_window)
    outputs, offset = [], 0
    for feed in step.feeds:
        count, start = len(feed.tokens), feed.state.length
        end, rows = start + count, slice(offset, offset + count)
        keys, values = feed.state.layer(step.layer, key, value)
        keys[:, :, start:end] = key[:, :, rows]
        values[:, :, start:end] = value[:, :, rows]
        first = max(start - sliding_window + 1, 0) if sliding_window else 0
        mask = step.mask(query, count, end - first, heads // shared, sliding_window) if count > 1 else None
        # The query heads of a group go in as extra rows, so their keys are read once and never repeated.
        grouped = query[:, :, rows].reshape(1, shared, -1, query.shape[3])
        output = scaled_dot_product_attention(
            grouped, keys[:, :, first:end], values[:, :, first:end], mask, scale=scaling
        )
        outputs.append(output.reshape(1, heads, count, -1).transpose(1, 2))
        offset += count
    step.layer += 1
    return torch.cat(outputs, dim=1), None


transformers.AttentionInterface.register(ATTENTION, _attend)


class PackedRunner:
    """Raises, on construction, for a model whose attention cannot be replaced."""

    rewinds = True

    def __init__(self, model: Any, context: int) -> None:
        self._model = model
        self.step_tokens = GPU_STEP_TOKENS if model.device.type == "cuda" else CPU_STEP_TOKENS
        model.set_attn_implementation(ATTENTION)
        state = PackedState(1)
        step = _Step([Feed(state, [0], 1)])
        self._run(step)
        window = getattr(model.config.get_text_config(), "sliding_window", None)
        kinds = getattr(model.config.get_text_config(), "layer_types", None) or ["sliding_attention"]
        if not state.layers or (window and window < context and "sliding_attention" in kinds and not step.windowed):
            raise NotImplementedError("the model does not pass its attention through the attention interface")
        self.bytes_per_token = sum(tensor.nbytes for layer in state.layers for tensor in layer)

    def new_state(self, capacity: int) -> PackedState:
        return PackedState(capacity)

    def forward(self, feeds: Sequence[Feed]) -> torch.Tensor:
        return self._run(_Step(feeds))

    def _run(self, step: _Step) -> torch.Tensor:
        tokens, positions, wanted = flatten(step.feeds)
        device = self._model.device
        logits = self._model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=torch.tensor(wanted or [0], device=device),
            use_cache=False,
            step=step,
        ).logits
        for feed in step.feeds:
            feed.state.length += len(feed.tokens)
        return logits[0, : len(wanted)]
