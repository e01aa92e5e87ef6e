"""The models of a retriever, through sentence-transformers: an encoder, and a cross-encoder that reranks."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import sentence_transformers
import torch
import transformers

from engine.core.errors import InputError, one_line
from engine.core.literals import encodable
from engine.models.checkpoint import on_disk
from engine.models.local.linear import speed_up_linears

# No model reads further, and a tokenizer would still work through all of it.
_MAX_CHARACTERS = 32_768
# A model with a long context would take many seconds over a question that holds a whole file.
_MAX_QUESTION = 2048
_SHORT, _LONG = 128, 2048
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class Encoder:
    """Gives unit vectors, one row for each text."""

    def __init__(self, path: str, device: str = "auto", threads: int | None = None, *, trainable: bool = False) -> None:
        if threads:
            torch.set_num_threads(threads)
        self.model = _load(sentence_transformers.SentenceTransformer, path, device)
        if not trainable:
            speed_up_linears(self.model)
        self.on_gpu: bool = self.model.device.type == "cuda"
        self._batch_size = 256 if self.on_gpu else 32

    def questions(self, texts: Sequence[str]) -> np.ndarray:
        return self._encode(self.model.encode_query, "query", [text[:_MAX_QUESTION] for text in texts])

    def documents(self, texts: Sequence[str]) -> np.ndarray:
        return self._encode(self.model.encode_document, "document", texts)

    def _encode(self, method: Any, task: str, texts: Sequence[str]) -> np.ndarray:
        """Only texts of like length share a batch, since each is padded to the longest."""
        sizes = np.array([(len(text) // _SHORT).bit_length() for text in texts])
        groups = [np.flatnonzero(sizes == size).tolist() for size in np.unique(sizes)]
        encode = partial(method, prompt=prompt_of(self.model, task), normalize_embeddings=True, show_progress_bar=False)
        encoded = [self._in_batches(encode, [readable(texts[at]) for at in group]) for group in groups]
        vectors = np.concatenate(encoded)[np.concatenate(groups).argsort()]
        if not np.isfinite(vectors).all():
            raise InputError("the retrieval model gives vectors that are not numbers; its weights are damaged")
        return np.asarray(vectors, np.float32)

    def _in_batches(self, encode: Any, texts: list[str]) -> np.ndarray:
        """Long texts go fewer at a time, since attention's memory grows with the square of their length."""
        return encode(texts, batch_size=max(self._batch_size >> (len(texts[0]) // _LONG).bit_length(), 1))


class Reranker:
    def __init__(self, path: str, device: str = "auto") -> None:
        self._model = _load(sentence_transformers.CrossEncoder, path, device)
        if self._model.num_labels != 1:
            raise InputError(f"{path}: a reranker must give one score for a pair, not {self._model.num_labels}")
        speed_up_linears(self._model)

    def logits(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        texts = [(readable(question), readable(document)) for question, document in pairs]
        return self._model.predict(texts, activation_fn=torch.nn.Identity(), show_progress_bar=False)


def prompt_of(model: Any, task: str) -> str | None:
    """The text that the model wants before a `query` or a `document`.

    sentence-transformers gives every model empty prompts of those names, which hide a `passage` or a default prompt.
    """
    default = None if model.default_prompt_name == "query" else model.default_prompt_name
    return next(filter(None, map(model.prompts.get, (*_PROMPT_NAMES[task], default))), None)


def readable(text: str) -> str:
    return encodable(text[:_MAX_CHARACTERS])


def _load(kind: Any, path: str, device: str) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: this process sees no GPU")
    try:
        model = kind(on_disk(path), device="cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")
    except Exception as error:
        raise InputError(f"{path}: cannot be loaded: {one_line(error)}") from None
    # Most CPUs only emulate the 16 bits that some checkpoints ask for.
    return model.float() if model.device.type == "cpu" else model
