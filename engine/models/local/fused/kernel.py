"""Build `decoder.c` for this machine's processor, and lay out its structs and its tensors.

A step reads hundreds of megabytes once each, so small pages would miss the TLB.
"""

import ctypes
import functools
import math
import mmap
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from ctypes import POINTER, c_double, c_long, c_void_p
from pathlib import Path

import torch
from torch.nn.functional import pad

_SOURCE = Path(__file__).with_name("decoder.c")
_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fwrapv", "-fopenmp", "-shared", "-fPIC")
_BUILD_SECONDS = 120
_BLOCK_BYTES = 64 << 20
_CACHE_LINE = 64


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "panels scale bias"), *_fields(c_long, "format inputs outputs"), ("gain", c_double))


class Layer(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "attention_norm query_norm key_norm mlp_norm"),
        *_fields(Matrix, "qkv out gate_up down"),
    )


class Model(ctypes.Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        ("norm", c_void_p),
        ("head", Matrix),
        *_fields(c_long, "depth width heads shared_heads head_size cache_format"),
        *_fields(c_double, "epsilon attention_scale"),
    )


class DecoderStep(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "spans wanted cos sin hidden normed wide partial levels units logits"),
        *_fields(c_long, "span_count rows wanted_count threads"),
    )


@functools.cache
def load_kernel() -> ctypes.CDLL:
    """Raises NotImplementedError where there is no C compiler with OpenMP.

    It is built at every start, in about a second: a stored build could reach a node with another processor.
    """
    with tempfile.TemporaryDirectory(prefix="toolgrove-") as folder:
        library = os.path.join(folder, "decoder.so")
        command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, str(_SOURCE), "-o", library, "-lm"]
        try:
            subprocess.run(command, check=True, capture_output=True, timeout=_BUILD_SECONDS)
            return ctypes.CDLL(library)
        except (OSError, subprocess.SubprocessError) as error:
            raise NotImplementedError("no C compiler with OpenMP could build the CPU kernel") from error


def huge_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Only Linux takes the advice, and only if it was built to.
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(*shape)


class Arena:
    """Keeps copies of tensors side by side, for as long as it lives."""

    def __init__(self) -> None:
        self._blocks: list[torch.Tensor] = []
        self._free = torch.empty(0, dtype=torch.uint8)

    def hold(self, tensor: torch.Tensor | None) -> int | None:
        """The address of a contiguous copy."""
        if tensor is None:
            return None
        size = tensor.nbytes
        if size > len(self._free):
            self._free = huge_empty([max(size, _BLOCK_BYTES)], torch.uint8)
            self._blocks.append(self._free)
        copy = self._free[:size].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        self._free = self._free[size + -size % _CACHE_LINE :]
        return copy.data_ptr()


def pack(weight: torch.Tensor, lanes: int, *, int8: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the panels, and for int8 the scale of each output. Outputs are padded to whole panels.

    Without `int8` no weight changes: they are stored in 16 bits only if every one fits. In the narrow
    formats, the values that one lane needs lie side by side in one 32-bit word.
    """
    weight = pad(weight, (0, 0, 0, -len(weight) % (2 * lanes)))
    inputs = weight.shape[1]
    if int8:
        scale = weight.abs().amax(1).clamp_min(1e-20) / 127
        levels = (weight / scale[:, None]).round().to(torch.int8)
        return levels.view(-1, 2, lanes, inputs // 2, 2).permute(0, 3, 2, 4, 1), scale
    narrow = weight.bfloat16()
    if torch.equal(narrow.float(), weight):
        return narrow.view(-1, 2, lanes, inputs).permute(0, 3, 2, 1), None
    return weight.view(-1, 2 * lanes, inputs).transpose(1, 2), None


def interleave(gate: torch.Tensor, up: torch.Tensor, lanes: int) -> torch.Tensor:
    """Make each panel half gate and half value, so that the activation needs no pass of its own."""
    return torch.stack([gate.unflatten(0, (-1, lanes)), up.unflatten(0, (-1, lanes))], 1).flatten(0, 2)
