"""A model that computes in float32 while its weights stay in the bfloat16 of its files.

The CPU kernel packs its own copy of the weights. A float32 copy on the way would take most of the start-up, and
twice the memory.
"""

import json
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

#: So many rows of a matrix are widened at a time.
ROWS = 512


class _Linear(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = torch.cat([x @ rows.float().T for rows in self.weight.split(ROWS)], -1)
        return y if self.bias is None else y + self.bias


class _Embedding(nn.Embedding):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return super().forward(tokens).float()


_KINDS: dict[type, type] = {nn.Linear: _Linear, nn.Embedding: _Embedding}


def stored_in_bfloat16(path: str) -> bool:
    """Whether every weight is. A configuration's `dtype` may say otherwise than the files."""
    try:
        names = [SAFE_WEIGHTS_NAME]
        if not _file(path, SAFE_WEIGHTS_NAME):
            names = json.loads(Path(_file(path, SAFE_WEIGHTS_INDEX_NAME)).read_bytes())["weight_map"].values()
        for name in set(names):
            with safetensors.safe_open(_file(path, name), "pt") as file:
                if {file.get_slice(key).get_dtype() for key in file.keys()} != {"BF16"}:  # noqa: SIM118
                    return False
    except (OSError, ValueError, KeyError, safetensors.SafetensorError):
        return False
    return True


def _file(path: str, name: str) -> str:
    try:
        return cached_file(path, name) or ""
    except OSError:
        return ""


def widen(model: Any) -> None:
    for layer in model.modules():
        layer.__class__ = _KINDS.get(type(layer), type(layer))


def is_widened(model: Any) -> bool:
    return isinstance(model.get_input_embeddings(), _Embedding)


def make_plain(model: Any) -> None:
    """Turn a widened model into an ordinary one in float32. Any other is left as it is."""
    if is_widened(model):
        for layer in model.float().modules():
            layer.__class__ = type(layer).__base__ if type(layer) in _KINDS.values() else type(layer)
