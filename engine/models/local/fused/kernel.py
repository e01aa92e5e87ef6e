"""Build `decoder.c` for this machine's processor, and lay out its structs and its memory."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from ctypes import POINTER, c_double, c_long, c_void_p
from pathlib import Path

import numpy as np

from engine.models.checkpoint import cache_folder
from engine.models.local.memory import huge_zeros

_FOLDER = Path(__file__).parent
_FLAGS = ("-O2", "-ftree-vectorize", "-march=native", "-ffp-contract=fast", "-fwrapv", "-fopenmp", "-fPIC")
_BUILD_SECONDS = 300
_BLOCK_BYTES = 64 << 20
_CACHE_LINE = 64


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "panels units bias"), *_fields(c_long, "format inputs outputs"), ("gain", c_double))


class Layer(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "attention_norm query_norm key_norm mlp_norm"),
        *_fields(Matrix, "qkv out gate_up down"),
    )


class Model(ctypes.Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        *_fields(c_void_p, "norm frequencies pool"),
        ("head", Matrix),
        *_fields(c_long, "depth width heads shared_heads head_size cache_format hidden_stride wide_stride"),
        *_fields(c_double, "epsilon attention_scale rotation_gain"),
    )


class Step(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "spans last_spans pages wanted hidden logits turns wide partial inputs units excess"),
        *_fields(c_long, "span_count last_span_count rows wanted_count threads"),
        ("taken", c_void_p),
    )


_SIGNATURES = {
    "weight_format": (c_long, c_long, c_long),
    "matrix_bytes": (c_long, POINTER(Matrix)),
    "sheet_bytes": (c_long, POINTER(Model)),
    "cache_format": (c_long, c_long),
    "pack": (None, POINTER(Matrix), c_void_p, c_long, c_long, c_long),
    "forward": (None, POINTER(Model), POINTER(Step)),
}


@functools.cache
def load_kernel() -> ctypes.CDLL:
    """Raises NotImplementedError where there is no C compiler with OpenMP.

    A build is kept under a digest of the source and of the compiler's macros, which name its version and the
    processor's instructions. Nodes of different kinds can therefore share one home folder.
    """
    try:
        digest = hashlib.sha256(ascii(_FLAGS).encode() + _compile("-dM", "-E", "-x", "c", os.devnull))
        for source in sorted(_FOLDER.glob("*.[ch]")):
            digest.update(source.read_bytes())
        kernel = _built(cache_folder("kernels") / f"{digest.hexdigest()[:24]}.so")
    except (OSError, subprocess.SubprocessError) as error:
        raise NotImplementedError("no C compiler with OpenMP could build the CPU kernel") from error
    for name, (result, *arguments) in _SIGNATURES.items():
        getattr(kernel, name).restype, getattr(kernel, name).argtypes = result, arguments
    return kernel


def _built(kept: Path) -> ctypes.CDLL:
    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory(prefix="toolgrove-") as folder:
        _compile("-shared", str(_FOLDER / "decoder.c"), "-o", str(library := Path(folder, kept.name)), "-lm")
        # A home that cannot be written to only costs the next start another build.
        with suppress(OSError):
            kept.parent.mkdir(parents=True, exist_ok=True)
            (partial := kept.with_suffix(f".{library.parent.name}")).write_bytes(library.read_bytes())
            partial.replace(kept)
        return ctypes.CDLL(str(library))


def _compile(*arguments: str) -> bytes:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *arguments]
    return subprocess.run(command, check=True, capture_output=True, timeout=_BUILD_SECONDS).stdout


class Arena:
    """Keeps blocks of memory side by side, for as long as it lives."""

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []
        self._free = np.empty(0, np.uint8)

    def take(self, size: int) -> np.ndarray:
        if size > len(self._free):
            self._free = huge_zeros(max(size, _BLOCK_BYTES))
            self._blocks.append(self._free)
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return taken

    def hold(self, values: np.ndarray | None) -> int | None:
        """The address of a copy in float32."""
        if values is None:
            return None
        (copy := self.take(4 * len(values)).view(np.float32))[:] = values
        return copy.ctypes.data
