"""Fine-tune an encoder with in-batch and mined negatives. One worker's share of the work, without Ray."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers

from engine.core.errors import InputError
from engine.core.terminal import Note
from engine.retrieval.documents import Document, render
from engine.retrieval.encoder import Encoder, prompt_of, readable
from engine.retrieval.examples import Batch, Data, Examples
from engine.retrieval.index import VectorIndex
from engine.retrieval.metrics import compare, ndcg
from engine.retrieval.settings import MARKER, MARKER_VERSION, RetrieverTraining

_SCALE = 20.0
_MAX_WARMUP = 500
_LENGTH_GROUP = 16
_TOP = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class Rank:
    """`wrap` makes a module share its gradients with the other workers'."""

    rank: int = 0
    count: int = 1
    threads: int | None = None
    wrap: Callable[[Any], Any] = lambda module: module


class ContrastiveLoss(torch.nn.Module):
    """Multiple-negatives ranking loss, in which a question's other relevant documents do not compete.

    With `mixed`, the encoder multiplies in bfloat16. The weights and the loss stay in float32.
    """

    def __init__(self, model: Any, *, mixed: bool = False) -> None:
        super().__init__()
        self.model = model
        self._mixed = mixed

    def forward(self, batch: Batch) -> torch.Tensor:
        questions, documents = self._embed(batch.questions, "query"), self._embed(batch.documents, "document")
        logits = _SCALE * questions[batch.rows] @ documents.T
        logits = logits.masked_fill(torch.tensor(batch.hidden, device=logits.device), -math.inf)
        return torch.nn.functional.cross_entropy(logits, torch.tensor(batch.targets, device=logits.device))

    def _embed(self, texts: list[str], task: str) -> torch.Tensor:
        """On a CPU, texts of like length go together: padding would be half of the work."""
        order = sorted(range(len(texts)), key=lambda place: len(texts[place]))
        size = _LENGTH_GROUP if self.model.device.type == "cpu" else len(texts)
        vectors = []
        for start in range(0, len(order), size):
            group = [readable(texts[place]) for place in order[start : start + size]]
            features = self.model.preprocess(group, prompt=prompt_of(self.model, task), task=task)
            placed = {k: v.to(self.model.device) if torch.is_tensor(v) else v for k, v in features.items()}
            with torch.autocast(self.model.device.type, torch.bfloat16, enabled=self._mixed):
                vectors.append(self.model(placed, task=task)["sentence_embedding"])
        return torch.nn.functional.normalize(torch.cat(vectors)[torch.tensor(order).argsort()].float(), dim=1)


def _has_bfloat16(gpu: bool) -> bool:
    """Where it is only emulated, it is slower than float32."""
    if gpu:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class Training:
    """Only the worker of rank 0 validates, saves and reports."""

    def __init__(self, recipe: RetrieverTraining, data: Data, worker: Rank, note: Note) -> None:
        torch.manual_seed(recipe.seed + worker.rank)
        self._recipe, self._data, self._worker, self._note = recipe, data, worker, note
        self._encoder = Encoder(recipe.model_name, recipe.device, worker.threads, trainable=True)
        model = self._encoder.model.float()
        positions = getattr(model.transformers_model.config, "max_position_embeddings", recipe.max_seq_length)
        if recipe.max_seq_length > positions:
            raise InputError(f"--max_seq_length: {recipe.model_name} reads at most {positions} tokens")
        model.max_seq_length = recipe.max_seq_length
        self._texts = [render(document, recipe.document_text) for document in data.documents]
        self._examples = Examples(data.train, data.documents, self._texts)
        self._steps = math.ceil(len(self._examples.pairs) / (recipe.train_batch_size * worker.count))
        self._loss = worker.wrap(ContrastiveLoss(model, mixed=_has_bfloat16(self._encoder.on_gpu)))
        groups = [
            {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
            {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, lr=recipe.learning_rate, fused=True)
        total = self._steps * recipe.num_epochs
        warmup = min(total // 10, _MAX_WARMUP) if recipe.warmup_steps is None else recipe.warmup_steps
        self._schedule = transformers.get_linear_schedule_with_warmup(self._optimizer, warmup, total)
        if warmup >= total and worker.rank == 0:
            note(f"the warm-up of {warmup} steps outlasts the {total} steps of training")

    def run(self, folder: str) -> dict[str, Any] | None:
        """Leave the model with the best validation NDCG@5 in `folder`. The test queries choose nothing."""
        if self._worker.rank:
            for epoch in range(1, self._recipe.num_epochs + 1):
                self._epoch(epoch)
            return None
        validation, before = self._evaluate()
        epochs: list[dict[str, Any]] = [{"epoch": 0, "loss": None, "validation_ndcg@5": validation}]
        self._note(f"{len(self._examples.pairs):,} pairs; validation NDCG@5 is {validation:.1f} at the start")
        best, after = 0, before
        for epoch in range(1, self._recipe.num_epochs + 1):
            loss = self._epoch(epoch)
            validation, rankings = self._evaluate()
            epochs.append({"epoch": epoch, "loss": round(loss, 4), "validation_ndcg@5": validation})
            self._note(f"epoch {epoch}: loss {loss:.3f}, validation NDCG@5 {validation:.1f}")
            if not best or validation > epochs[best]["validation_ndcg@5"]:
                best, after = epoch, rankings
                self._encoder.model.save(folder, create_model_card=False)
        report = {
            "toolgrove_retriever": MARKER_VERSION,
            "document_text": self._recipe.document_text,
            "recipe": self._recipe.model_dump(exclude={"data_path", "output_path"}),
            "epochs": epochs,
            "best_epoch": best,
            "subsets": self._compared({"trained": after, "start": before}),
        }
        Path(folder, MARKER).write_text(json.dumps(report, indent=1), encoding="utf-8")
        return report

    def _epoch(self, epoch: int) -> float:
        recipe, worker, examples, encoder = self._recipe, self._worker, self._examples, self._encoder
        mined = []
        if recipe.hard_negatives:
            vectors = encoder.questions(examples.questions), encoder.documents(examples.texts)
            mined = examples.mine(*vectors, gpu=encoder.on_gpu)
        count, seed = self._steps * worker.count, recipe.seed * 10_001 + epoch
        batches = examples.batches(recipe.train_batch_size, count, mined, recipe.hard_negatives, seed)
        self._loss.train()
        losses = []
        for batch in islice(batches, worker.rank, None, worker.count):
            loss = self._loss(batch)
            loss.backward()
            if not torch.nn.utils.clip_grad_norm_(self._loss.parameters(), 1.0).isfinite():
                raise InputError(f"training diverged in epoch {epoch}; lower --learning_rate")
            self._optimizer.step()
            self._schedule.step()
            self._optimizer.zero_grad()
            losses.append(loss.item())
        return fmean(losses)

    def _evaluate(self) -> tuple[float, list[list[Document]]]:
        """Validation NDCG@5 and the test queries' rankings, by cosine alone over the whole corpus."""
        data, encoder = self._data, self._encoder
        index = VectorIndex(encoder.documents(self._texts), exact=True, gpu=encoder.on_gpu)
        nearest = index.nearest(encoder.questions([query.question for query in (*data.validation, *data.test)]), _TOP)
        found = [[data.documents[place] for place in row] for row in nearest]
        pairs = zip(data.validation, found, strict=False)
        score = fmean(ndcg([document.label for document in ranked], query.relevant, _TOP) for query, ranked in pairs)
        return round(100 * score, 2), found[len(data.validation) :]

    def _compared(self, rankings: dict[str, list[list[Document]]]) -> dict[str, Any]:
        """`unseen_tools` holds the test queries that need no tool of a training or validation query."""
        data = self._data
        seen = {tool for query in (*data.train, *data.validation) for tool, _ in query.relevant}
        unseen = [at for at, query in enumerate(data.test) if seen.isdisjoint(tool for tool, _ in query.relevant)]
        subsets = {"test": list(range(len(data.test))), "unseen_tools": unseen}
        return {name: compare(data.test, rankings, places, _TOP) for name, places in subsets.items() if places}
