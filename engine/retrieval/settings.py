"""The settings of a retriever and of its training, and the checks on its models that need no torch."""

import hashlib
import os
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from engine.core.errors import InputError
from engine.core.files import read_object
from engine.core.options import RETRIEVAL, Device, Options, PathText, RaySettings, Texts, described, free, option
from engine.models.checkpoint import fingerprint, on_disk, placed
from engine.models.plan import ModelPlan

DEFAULT_MODEL = "ibm-granite/granite-embedding-small-english-r2"
SMALL_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
#: Training leaves this file beside the weights.
MARKER, MARKER_VERSION = "toolgrove_retriever.json", 1

Style = Literal["plain", "toolbench"]
Ranking = Literal["hybrid", "dense"]

# Raised whenever the same model would give a text another vector, or a resumed run would rank in another way.
_REVISION = 2
_MODULE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "*/config.json")


class IndexSettings(Options):
    """These decide how APIs are embedded and ranked."""

    corpus: Texts = free(RETRIEVAL, "retrieve from corpus.tsv, a tool directory, query files or a tool source", [])
    retrieval_model_path: PathText | None = free(RETRIEVAL, f"a sentence-transformers model (default: {DEFAULT_MODEL})")
    document_text: Style | None = free(RETRIEVAL, "what that model embeds (default: what it was trained on)")
    ranking: Ranking | None = free(RETRIEVAL, "dense is the cosine alone (default: hybrid, or dense with --compat)")
    reranker: PathText | None = free(RETRIEVAL, "a cross-encoder that reorders the best hits")
    query_writer: PathText | None = free(RETRIEVAL, "a model, or a YAML file of one, to write likely queries for APIs")
    index_dir: PathText | None = free(RETRIEVAL, "saved indexes: a path or a URI (default: ~/.cache/toolgrove/indexes)")


class RetrievalSettings(IndexSettings):
    """With a corpus a run is open-domain: a retriever chooses each query's tools."""

    corpus_tsv_path: PathText | None = free(RETRIEVAL, "the same as --corpus")
    retrieve: bool = free(RETRIEVAL, "retrieve from --tools, --openapi and --mcp, with no --corpus", False)
    retrieved_api_nums: int = option(RETRIEVAL, "APIs that a lookup gives", 5, ge=1, le=1024)
    excluded_tools: Texts = free(RETRIEVAL, "tools that are never offered: tool or Category/tool", [])
    tool_lookups: int = option(RETRIEVAL, "times that the model may look for more tools in one query", 0, ge=0, le=64)
    lexical_weight: float = option(RETRIEVAL, "scales the evidence of words in a hybrid ranking", 1, ge=0, le=100)
    dense_weight: float = option(RETRIEVAL, "scales that of the embeddings", 1, ge=0, le=100)

    @property
    def open_domain(self) -> bool:
        return bool(self.retrieve or self.corpus or self.corpus_tsv_path)


class RetrieverTraining(RaySettings):
    data_path: str = described("a folder with corpus.tsv, the queries and the qrels", ...)
    output_path: str = described("a new or empty folder for the best model: a path or a URI", ...)
    model_name: str = described("the model to start from; a bare one is mean-pooled", SMALL_MODEL, aliases=["encoder"])
    num_epochs: int = described("passes over the pairs", 5, ge=1, le=10_000)
    train_batch_size: int = described("pairs in one step, on each worker", 32, ge=1, le=8192)
    learning_rate: float = described("AdamW's peak rate", 2e-5, gt=0, le=1)
    warmup_steps: int | None = described("steps to the peak (default: a tenth, at most 500)", ge=0)
    max_seq_length: int = described("tokens of a text that the model reads", 256, ge=8, le=32_768)
    hard_negatives: int = described("for each pair, mined anew before each epoch", 1, ge=0, le=20)
    validation_share: float = described("of the training queries; at most 2,000", 0.1, gt=0, lt=1)
    document_text: Style = described("toolbench gives a model for ToolBench's own code", "plain")
    seed: int = described("for the split, the order and dropout", 0, ge=0, lt=2**31)
    device: Device = described("auto takes GPUs if there are any", "auto")
    num_workers: int | None = described("(default: one for each GPU, or 1)", ge=1, le=4096)


@dataclass(frozen=True, slots=True, kw_only=True)
class RetrieverPlan:
    """`model_identity` changes whenever the model's vectors would. The `writer` writes likely queries for each API."""

    model: str
    model_identity: str
    style: Style = "plain"
    ranking: Ranking = "hybrid"
    lexical_weight: float = 1
    dense_weight: float = 1
    reranker: str | None = None
    writer: ModelPlan | None = None
    device: str = "auto"

    @property
    def identity(self) -> str:
        """Changes whenever the index's vectors would."""
        from engine.retrieval.likely_queries import writer_key

        return f"{self.model_identity} + {writer_key(self.writer)}" if self.writer else self.model_identity


def plan_retriever(settings: IndexSettings, device: str = "auto") -> RetrieverPlan:
    """Raises `InputError` if a model does not exist."""
    from engine.retrieval.likely_queries import plan_writer

    model, reranker = placed(settings.retrieval_model_path or DEFAULT_MODEL), settings.reranker
    identity, copy = f"{fingerprint(model)}-{_REVISION}", on_disk(model)
    if os.path.isdir(copy):
        files = (path.read_bytes() for pattern in _MODULE_FILES for path in sorted(Path(copy).glob(pattern)))
        identity += "-" + hashlib.sha256(b"\0".join(files)).hexdigest()[:8]
    if reranker:
        fingerprint(reranker := placed(reranker))
    return RetrieverPlan(
        model=model,
        model_identity=identity,
        style=settings.document_text or _trained_on(copy),
        ranking=settings.ranking or "hybrid",
        reranker=reranker,
        writer=plan_writer(settings.query_writer, device) if settings.query_writer else None,
        device=device,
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
