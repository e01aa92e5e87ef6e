"""Lay out rows as one prefix tree, and get the log-probability of each one's labels from a single forward pass.

Only attention is replaced, through transformers' attention interface. There is no padding and no mask over the
whole tree, and logits are computed only where there is a label.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from engine.models.transformers_internals import attention_of

ATTENTION = "toolgrove_tree"
IGNORED = -100
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
# These choose their frequencies by the length of the whole input.
_LENGTH_DEPENDENT = ("longrope", "dynamic")


@dataclass(frozen=True, slots=True)
class Example:
    """`tokens[start:]` are supervised. The last token is only a label, and never an input."""

    tokens: np.ndarray
    start: int

    @property
    def labels(self) -> np.ndarray:
        return self.tokens[self.start :]


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """The tree's tokens, depth first, each with its position in its own row.

    They fall into branches of `sizes` tokens each. A branch attends along its path: the places of all tokens
    from the root to its own last. `predictors` are the places that predict the labels, in the examples' order.
    """

    tokens: np.ndarray
    positions: np.ndarray
    sizes: list[int]
    paths: list[np.ndarray]
    predictors: np.ndarray


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def merge(examples: Sequence[Example]) -> Layout:
    """Once sorted, a row shares no more with any earlier row than with the one before it."""
    inputs = [example.tokens[:-1] for example in examples]
    tokens, positions, predictors = [], [], {}
    sizes: list[int] = []
    paths: list[np.ndarray] = []
    previous = path = np.zeros(0, np.int64)
    placed = 0
    for index in sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes()):
        row = inputs[index]
        shared = shared_length(previous, row)
        new = len(row) - shared
        path = np.concatenate([path[:shared], np.arange(placed, placed + new)])
        if paths and shared == len(previous):
            sizes[-1] += new
            paths[-1] = path
        else:
            sizes.append(new)
            paths.append(path)
        tokens.append(row[shared:])
        positions.append(np.arange(shared, len(row)))
        predictors[index] = path[examples[index].start - 1 :]
        previous, placed = row, placed + new
    return Layout(
        tokens=np.concatenate(tokens),
        positions=np.concatenate(positions),
        sizes=sizes,
        paths=paths,
        predictors=np.concatenate([predictors[index] for index in range(len(inputs))]),
    )


@dataclass(slots=True)
class _Tree:
    """What the layers of one pass share. They note in `plain` and `windowed` what the model asked of them."""

    sizes: list[int]
    spans: list[int]
    paths: torch.Tensor
    plain: bool = True
    windowed: bool = False


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    tree: _Tree,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    tree.plain &= attention_mask is None and all(options.get(n) is None for n in ("softcap", "s_aux", "position_bias"))
    tree.windowed |= bool(sliding_window)
    groups = query.shape[1] // key.shape[1]
    # One gather and one split: a slice for each branch would have a gradient of the whole tensor's size.
    keys, values = (t.index_select(2, tree.paths).split(tree.spans, 2) for t in (key, value))
    outputs = []
    for q, k, v in zip(query.split(tree.sizes, 2), keys, values, strict=True):
        size, span = q.shape[2], k.shape[2]
        if sliding_window and span > sliding_window:
            mask = q.new_ones(size, span, dtype=torch.bool).tril(span - size).triu(span - size - sliding_window + 1)
        else:
            mask = causal_lower_right(size, span)
        if groups > 1:
            k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
        outputs.append(scaled_dot_product_attention(q, k, v, mask, dropout, scale=scaling).transpose(1, 2))
    return torch.cat(outputs, 1), None


transformers.AttentionInterface.register(ATTENTION, _attend)


class LabelScorer:
    """`forward` is the model, or the DeepSpeed engine around it. With ZeRO 3, all workers must call in step.

    Models differ in too many ways for a list of names, so merging is tried against the model's own results.
    If it fails, `merges` is false and the rows run as a padded batch.
    """

    def __init__(self, model: Any, forward: Any, device: torch.device, context: int) -> None:
        self._forward, self._device = forward, device
        self.merges = False
        config = model.config.get_text_config()
        layers = set(getattr(config, "layer_types", None) or _PLAIN_LAYERS)
        rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
        if not model.is_backend_compatible() or layers - _PLAIN_LAYERS or rope in _LENGTH_DEPENDENT:
            return
        windowed = "sliding_attention" in layers and (getattr(config, "sliding_window", None) or context) < context
        stem = [(7 * index + 3) % config.vocab_size for index in range(12)]
        probe = [Example(np.array(stem[:6] + tail, np.int32), 4) for tail in (stem[6:], stem[:5:-1], stem[6:9])]
        original, training = attention_of(model), model.training
        forward.eval()
        with torch.no_grad():
            expected = self._of_labels(probe, *self._padded(probe))
            model.set_attn_implementation(ATTENTION)
            logits, rows, tree = self._merged(probe)
            found = self._of_labels(probe, logits, rows)
        forward.train(training)
        tolerance = 1e-4 if model.dtype == torch.float32 else 3e-2
        close = bool((found - expected).norm() <= tolerance * expected.norm())
        self.merges = close and tree.plain and (tree.windowed or not windowed)
        if not self.merges:
            model.set_attn_implementation(original)

    def __call__(self, examples: Sequence[Example]) -> torch.Tensor:
        each = self._of_labels(examples, *self.logits(examples))
        return torch.stack([part.sum() for part in each.split([len(example.labels) for example in examples])])

    def logits(self, examples: Sequence[Example]) -> tuple[torch.Tensor, torch.Tensor]:
        """Rows of logits, and for each label in order the row that predicts it. Labels after one prefix share a row."""
        return self._merged(examples)[:2] if self.merges else self._padded(examples)

    def _of_labels(self, examples: Sequence[Example], logits: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        labels = self._tensor(np.concatenate([example.labels for example in examples]))
        return logits.float().log_softmax(1)[rows, labels]

    def _merged(self, examples: Sequence[Example]) -> tuple[torch.Tensor, torch.Tensor, _Tree]:
        layout = merge(examples)
        predictors, rows = np.unique(layout.predictors, return_inverse=True)
        tree = _Tree(layout.sizes, [len(path) for path in layout.paths], self._tensor(np.concatenate(layout.paths)))
        logits = self._forward(
            input_ids=self._tensor(layout.tokens)[None],
            position_ids=self._tensor(layout.positions)[None],
            logits_to_keep=self._tensor(predictors),
            use_cache=False,
            tree=tree,
        ).logits[0]
        return logits, self._tensor(rows), tree

    def _padded(self, examples: Sequence[Example]) -> tuple[torch.Tensor, torch.Tensor]:
        """Padding follows every real token, so a causal model needs no mask for it."""
        tokens, labels = map(self._tensor, pad(examples))
        logits = self._forward(input_ids=tokens[:, :-1], use_cache=False).logits[labels[:, 1:] != IGNORED]
        return logits, torch.arange(len(logits), device=self._device)

    def _tensor(self, numbers: np.ndarray) -> torch.Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=self._device)


def pad(examples: Sequence[Example], length: int = 0, padding: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Tokens and labels as Hugging Face takes them. Labels go by place, since padding may be the end token."""
    shape = (len(examples), max(length, *(len(example.tokens) for example in examples)))
    tokens, labels = np.full(shape, padding), np.full(shape, IGNORED)
    for row, example in enumerate(examples):
        tokens[row, : len(example.tokens)] = example.tokens
        labels[row, example.start : len(example.tokens)] = example.labels
    return tokens, labels
