"""Give a loaded model another version of its weights, in the memory that it has."""

from typing import Any

import torch

from engine.core.folder import Folder
from engine.core.model import Weights
from engine.models.checkpoint import base_model
from engine.models.local.loading import load_weights
from engine.models.local.widened import make_plain


class LiveWeights:
    """No tensor moves, so CUDA graphs stay valid. An adapter is merged into a copy of the first weights, kept in host
    memory: taking the last adapter out again would leave its rounding behind.
    """

    def __init__(self, model: Any) -> None:
        make_plain(model)
        self.model = model
        self._own = {name: parameter.data for name, parameter in model.named_parameters()}
        self._first: dict[str, torch.Tensor] = {}

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        with Folder(weights.location).reading(weights.subfolder) as folder:
            source = self._merged(folder) if base_model(folder) else self._whole(folder)
            for name, parameter in source.named_parameters():
                if parameter.data_ptr() != self._own[name].data_ptr():
                    parameter.data = self._own[name].copy_(parameter)

    def _whole(self, folder: str) -> Any:
        return load_weights(folder, type(self.model.config).from_pretrained(folder), dtype=self.model.dtype)

    def _merged(self, folder: str) -> Any:
        import peft

        for name, tensor in self._own.items():
            if name in self._first:
                tensor.copy_(self._first[name])
            else:
                self._first[name] = tensor.to("cpu", copy=True)
        return peft.PeftModel.from_pretrained(self.model, folder).merge_and_unload().eval()
