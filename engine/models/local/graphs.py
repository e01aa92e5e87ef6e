"""Replay small steps as CUDA graphs, so that a step costs one launch in place of a thousand.

A graph fixes every size and address. Each bucket therefore has its own array of numbers, and a step is padded to it.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch

from engine.models.local.layout import Shape, lay_out, upload
from engine.models.local.runner import Feed

#: The tokens of a step. Larger steps keep the GPU busy for longer than their launches take.
BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
# A token that goes alone reads all its keys for itself.
_MAX_TOKENS_ALONE = 64


class Graphs:
    """`run` gives the logits of a step, as rows like `like`. Raises RuntimeError if it cannot be captured.

    Without a GPU nothing is captured, and the padded step is simply run again.
    """

    def __init__(
        self,
        run: Callable[[torch.Tensor, Shape], torch.Tensor],
        shapes: Sequence[Shape],
        spare: int,
        like: torch.Tensor,
    ) -> None:
        self._spare = spare
        self._logits = logits = like.new_empty(max(shape.logits for shape in shapes), like.shape[-1])
        self._buckets: dict[Shape, tuple[torch.Tensor, Callable[[], object]]] = {}
        capture = _Capture() if like.is_cuda else None

        def step(numbers: torch.Tensor, shape: Shape) -> None:
            logits[: shape.logits].copy_(run(numbers, shape))

        # The largest goes first, and the others fit in the memory that it has used.
        for shape in sorted(shapes, key=lambda shape: -shape.tokens):
            numbers = upload(lay_out([], shape, spare), like.device)
            replay = partial(step, numbers, shape)
            self._buckets[shape] = numbers, capture(replay) if capture else replay

    def run(self, feeds: Sequence[Feed], needed: Shape) -> torch.Tensor | None:
        """None if no bucket is large enough, or if it would cut a long prompt into sequences of one token."""
        for shape, (numbers, replay) in reversed(self._buckets.items()):
            cuts_prompt = shape.max_q == 1 and needed.max_q > _MAX_TOKENS_ALONE
            if needed.tokens <= shape.tokens and needed.max_k <= shape.max_k and not cuts_prompt:
                upload(lay_out(feeds, shape, self._spare), numbers.device, numbers)
                replay()
                return self._logits[: needed.logits].clone()
        return None


class _Capture:
    """The graphs never run at once and keep nothing between runs, so they share one pool of memory."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, step: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                step()  # Libraries set themselves up in the first run.
                _without_waiting(step)
                with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
                    step()
        finally:
            torch.cuda.synchronize()
        return graph.replay


def _without_waiting(step: Callable[[], None]) -> None:
    """Raise if the step reads from the GPU, as some experts and dynamic RoPE do. A failed capture is harder to undo."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
