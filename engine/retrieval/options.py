"""What a retriever is made of, as plain data; and the checks on its models that need no torch."""

import hashlib
import os
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from engine.core.errors import InputError
from engine.core.files import read_object
from engine.core.mirror import on_disk, placed
from engine.models.checkpoint import fingerprint

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
#: Training leaves this file beside the weights.
MARKER, MARKER_VERSION = "toolgrove_retriever.json", 1

Style = Literal["plain", "toolbench"]
Ranking = Literal["hybrid", "dense"]

_MODULE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "*/config.json")


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """`identity` changes whenever the model's vectors would."""

    model: str
    identity: str
    style: Style = "plain"
    ranking: Ranking = "hybrid"
    lexical_weight: float = 1
    dense_weight: float = 1
    reranker: str | None = None
    device: str = "auto"


def resolve_options(
    model: str | None = None,
    *,
    style: Style | None = None,
    ranking: Ranking | None = None,
    reranker: str | None = None,
    device: str = "auto",
) -> Options:
    """Raises `InputError` if a model does not exist."""
    model = placed(model or DEFAULT_MODEL)
    identity, copy = fingerprint(model), on_disk(model)
    if os.path.isdir(copy):
        files = (path.read_bytes() for pattern in _MODULE_FILES for path in sorted(Path(copy).glob(pattern)))
        identity += "-" + hashlib.sha256(b"\0".join(files)).hexdigest()[:8]
    if reranker:
        fingerprint(reranker := placed(reranker))
    style = style or _trained_on(copy)
    return Options(
        model=model, identity=identity, style=style, ranking=ranking or "hybrid", reranker=reranker, device=device
    )


def _trained_on(model: str) -> Style:
    """A folder without our marker is taken to come from ToolBench's training, as is a hub model named after it."""
    if not os.path.isdir(model):
        return "toolbench" if "toolbench" in model.lower() else "plain"
    if not (path := Path(model, MARKER)).exists():
        return "toolbench"
    marker = read_object(path)
    if marker.get("toolgrove_retriever") != MARKER_VERSION or marker.get("document_text") not in typing.get_args(Style):
        raise InputError(f"{path}: this version of Toolgrove did not write it; choose the text with --document_text")
    return marker["document_text"]
