"""The settings of an open-domain run, in which a retriever chooses each query's tools."""

from engine.retrieval.options import DEFAULT_MODEL, Ranking, Style
from engine.runs.options import RETRIEVAL, PathText, free, option
from engine.runs.tool_settings import Texts, ToolSettings


class RetrievalSettings(ToolSettings):
    corpus: Texts = free(RETRIEVAL, "retrieve from corpus.tsv, a tool directory, query files or a tool source", [])
    corpus_tsv_path: PathText | None = free(RETRIEVAL, "the same as --corpus")
    retrieve: bool = free(RETRIEVAL, "retrieve from --tools, --openapi and --mcp, with no --corpus", False)
    retrieved_api_nums: int = option(RETRIEVAL, "APIs that a lookup gives", 5, ge=1, le=1024)
    excluded_tools: Texts = free(RETRIEVAL, "tools that are never offered: tool or Category/tool", [])
    tool_lookups: int = option(RETRIEVAL, "times that the model may look for more tools in one query", 0, ge=0, le=64)
    retrieval_model_path: PathText | None = free(RETRIEVAL, f"a sentence-transformers model (default: {DEFAULT_MODEL})")
    document_text: Style | None = free(RETRIEVAL, "what that model embeds (default: what it was trained on)")
    ranking: Ranking | None = free(RETRIEVAL, "dense is the cosine alone (default: hybrid, or dense with --compat)")
    lexical_weight: float = option(RETRIEVAL, "scales the evidence of words in a hybrid ranking", 1, ge=0, le=100)
    dense_weight: float = option(RETRIEVAL, "scales that of the embeddings", 1, ge=0, le=100)
    reranker: PathText | None = free(RETRIEVAL, "a cross-encoder that reorders the best hits")
    index_dir: PathText | None = free(RETRIEVAL, "saved indexes: a path or a URI (default: ~/.cache/toolgrove/indexes)")

    @property
    def open_domain(self) -> bool:
        return bool(self.retrieve or self.corpus or self.corpus_tsv_path)
