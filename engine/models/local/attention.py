"""Attention over pages: by torch's variable-length kernel, or by gathering where that kernel cannot serve.

Both take queries as `[tokens, heads, width]`, and a layer's pool as `[slots, shared heads, width]`, where a slot
has a token's key and then its value.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from engine.models.local.layout import PAGE_TOKENS, Layout, Shape, lay_out, upload
from engine.models.local.runner import Feed, State

# On Hopper and later torch prefers cuDNN, which builds a plan for each new length. This holds for every runner.
torch.backends.cuda.enable_cudnn_sdp(False)

# On a GPU, sequences that add few tokens are gathered together, up to so many cached tokens at once.
_FEW_TOKENS, _GATHERED_TOKENS = 16, 1 << 17


@dataclass(frozen=True, slots=True)
class Heads:
    """One layer's attention. With a `window`, a token sees so many tokens, itself included."""

    queries: int
    shared: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    scale: float | None
    window: int | None

    @property
    def slot(self) -> tuple[int, int]:
        return self.shared, self.key_width + self.value_width


Attention = Callable[[torch.Tensor, torch.Tensor, Heads], torch.Tensor]


class PagedAttention:
    """One kernel for all the sequences. It aligns the last query of each with its last key."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def __call__(self, query: torch.Tensor, pool: torch.Tensor, heads: Heads) -> torch.Tensor:
        layout, shape = self._layout, self._layout.shape
        keys, values = pool.view(-1, PAGE_TOKENS, *heads.slot).split([heads.key_width, heads.value_width], 3)
        # A lone query needs no mask, and only without one does the kernel read a group's keys once for all its heads.
        whole = (-1, -1) if shape.max_q == 1 else (-1, 0)
        output = varlen_attn(
            query.contiguous(),
            keys,
            values,
            layout.query_starts,
            layout.key_starts,
            shape.max_q,
            shape.max_k,
            scale=heads.scale,
            window_size=(heads.window - 1, 0) if heads.window else whole,
            enable_gqa=True,
            seqused_k=layout.lengths,
            block_table=layout.table,
            # Left to choose, the kernel may split the keys, and over pages it then leaves rows unwritten.
            num_splits=1,
        )
        assert isinstance(output, torch.Tensor)
        return output


@dataclass(frozen=True, slots=True)
class _Gather:
    rows: torch.Tensor
    slots: torch.Tensor
    mask: torch.Tensor | None


class GatheredAttention:
    """Copies out the keys of each group of sequences, and attends over them as a batch, padded at the front.

    Only slots that have been written are read, since a mask does not hide a NaN.
    """

    def __init__(self, layout: Layout, groups: Sequence[Shape]) -> None:
        self._layout, self._groups = layout, groups
        self._plans: dict[Heads, list[_Gather]] = {}

    def __call__(self, query: torch.Tensor, pool: torch.Tensor, heads: Heads) -> torch.Tensor:
        if heads not in self._plans:
            self._plans[heads] = list(self._plan(heads))
        # Padding reads and writes one more row.
        query = torch.cat([query, query[:1]]).unflatten(1, (heads.shared, -1))
        output = query.new_empty(*query.shape[:3], heads.value_width)
        for group, gather in zip(self._groups, self._plans[heads], strict=True):
            held = pool.index_select(0, gather.slots).view(group.sequences, -1, *heads.slot).transpose(1, 2)
            keys, values = held.split([heads.key_width, heads.value_width], 3)
            # The query heads of a group go in as extra rows, so their keys are read once and never repeated.
            rows = query[gather.rows].transpose(1, 2).flatten(2, 3)
            result = scaled_dot_product_attention(rows, keys, values, gather.mask, scale=heads.scale)
            output[gather.rows] = result.unflatten(2, (group.max_q, -1)).transpose(1, 2)
        return output[:-1].flatten(1, 2)

    def _plan(self, heads: Heads) -> Iterable[_Gather]:
        layout, first = self._layout, 0
        for group in self._groups:
            own, first = slice(first, first + group.sequences), first + group.sequences
            span = min(group.max_k, heads.window + group.max_q - 1) if heads.window else group.max_k
            # Both count back from the end of a sequence.
            queries, keys = (torch.arange(-count, 0, device=layout.table.device) for count in (group.max_q, span))
            rows = layout.query_starts[1:][own, None] + queries
            rows = rows.masked_fill(rows < layout.query_starts[own, None], layout.shape.tokens)
            places = layout.lengths[own, None] + keys
            real = places.clamp(min=0)
            slots = layout.table[own].gather(1, real // PAGE_TOKENS).long() * PAGE_TOKENS + real % PAGE_TOKENS
            mask = None
            # A lone query sees all that is gathered, unless the step has been padded to a bucket.
            if group.sequences > 1 or group.max_q > 1 or group is layout.shape:
                queries = queries[:, None].expand(-1, heads.queries // heads.shared).reshape(-1, 1)
                hidden = (keys > queries) | (places < 0)[:, None, None]
                if heads.window:
                    hidden |= keys <= queries - heads.window
                mask = torch.zeros_like(hidden, dtype=heads.dtype).masked_fill_(hidden, -torch.inf)
            yield _Gather(rows, slots.flatten(), mask)


def in_groups(feeds: Sequence[Feed], *, together: bool) -> list[Shape]:
    """A GPU gains more from fewer operations than it loses to padding. A CPU does not."""
    groups: list[Shape] = []
    for feed in feeds:
        new = Shape.of([feed])
        if together and groups:
            last = groups[-1]
            sequences, max_q, max_k = last.sequences + 1, max(last.max_q, new.max_q), max(last.max_k, new.max_k)
            if max_q <= _FEW_TOKENS and sequences * max_k <= _GATHERED_TOKENS:
                groups[-1] = Shape(last.tokens + new.tokens, last.logits + new.logits, sequences, max_q, max_k)
                continue
        groups.append(new)
    return groups


def has_paged_kernel() -> bool:
    return "block_table" in inspect.signature(varlen_attn).parameters


def kernel_fault(layers: Iterable[Heads], device: torch.device) -> str | None:
    """Why the kernel cannot serve these layers, if so. Its rules vary with the GPU and the build, so it is tried."""
    if not has_paged_kernel():
        return f"torch {torch.__version__} has no attention over pages"
    random = torch.Generator().manual_seed(0)
    states = State([2, 0], PAGE_TOKENS + 9), State([1], 4), State([3, 4], PAGE_TOKENS - 2)
    for heads in set(layers):
        pool = torch.randn(5 * PAGE_TOKENS, *heads.slot, generator=random).to(device, heads.dtype)
        for counts in ((1, 1, 1), (3, 1, 70)):
            feeds = [Feed(state, [0] * count, 0) for state, count in zip(states, counts, strict=True)]
            shape = Shape.of(feeds)
            layout = Layout(upload(lay_out(feeds, shape, 0), device), shape)
            query = torch.randn(shape.tokens, heads.queries, heads.key_width, generator=random).to(pool)
            expected = GatheredAttention(layout, in_groups(feeds, together=False))(query, pool, heads).float()
            try:
                found = PagedAttention(layout)(query, pool, heads).float()
            except (RuntimeError, TypeError, ValueError) as error:
                return first_sentence(error)
            if not (found - expected).norm() <= 0.03 * expected.norm():
                return "torch's attention over pages gave a wrong result"
    return None


def first_sentence(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__
