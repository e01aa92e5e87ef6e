"""The settings of a training run. The flags of `retriever train` are these fields."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from engine.retrieval.options import DEFAULT_MODEL, Style


class Recipe(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    data_path: str = Field(description="a folder with corpus.tsv, the queries and the qrels")
    output_path: str = Field(description="a new or empty folder for the best model: a path or a URI")
    model_name: str = Field(DEFAULT_MODEL, description="the model to start from; a bare encoder is mean-pooled")
    num_epochs: int = Field(5, ge=1, le=10_000, description="passes over the pairs")
    train_batch_size: int = Field(32, ge=1, le=8192, description="pairs in one step, on each worker")
    learning_rate: float = Field(2e-5, gt=0, le=1, description="AdamW's peak rate")
    warmup_steps: int | None = Field(None, ge=0, description="steps to the peak (default: a tenth, at most 500)")
    max_seq_length: int = Field(256, ge=8, le=32_768, description="tokens of a text that the model reads")
    hard_negatives: int = Field(1, ge=0, le=20, description="for each pair, mined anew before each epoch")
    validation_share: float = Field(0.1, gt=0, lt=1, description="of the training queries; at most 2,000")
    document_text: Style = Field("plain", description="toolbench gives a model for ToolBench's own code")
    seed: int = Field(0, ge=0, lt=2**31, description="for the split, the order and dropout")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto takes GPUs if there are any")
    num_workers: int | None = Field(None, ge=1, le=4096, description="(default: one for each GPU, or 1)")
