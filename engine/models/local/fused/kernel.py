"""Build `decoder.c` for this machine's processor, and describe its structs."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from ctypes import POINTER, c_double, c_long, c_void_p
from pathlib import Path

_SOURCE = Path(__file__).with_name("decoder.c")
_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fwrapv", "-fopenmp", "-shared", "-fPIC")
_BUILD_SECONDS = 120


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


class Step(ctypes.Structure):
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
