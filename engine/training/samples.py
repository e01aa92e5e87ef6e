"""Samples: the rows of one tree, tokenised and kept together so that they can be merged.

Tables hold only numbers and bytes. As Arrow structs, one row's fields would appear in every other's.
"""

import functools
import hashlib
import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import numpy as np
import pyarrow as pa

from engine.core.errors import InputError
from engine.core.tools import derive_seed
from engine.data.rows import read_pairs, read_rows
from engine.formats.base import FormatOptions
from engine.formats.native import Native
from engine.formats.pack import load_pack
from engine.models.tokenizer import Tokenizer
from engine.training.scoring import Example, shared_length

_HERMES_END = "<|im_end|>"
TREES_PER_BLOCK = 512
#: A tree with more rows is tokenised in parts. Many conversations can begin alike, and so be one tree.
_ROWS_AT_ONCE = 1024
#: A prompt with its reply, or with the chosen and the rejected one.
Entry = tuple[str, tuple[str, ...]]
_NUMBERS = ("tree", "rows", "labels", "tokens", "unmerged", "dropped")
_SCHEMA = pa.schema([*((name, pa.int64()) for name in _NUMBERS), ("examples", pa.large_binary())])


class Encoder:
    def __init__(self, path: str, format: str) -> None:
        self.tokenizer = Tokenizer(path)
        ending = self.tokenizer.added_tokens.get(_HERMES_END) if format == "hermes" else None
        self._end = self.tokenizer.hf.eos_token_id if ending is None else ending
        if self._end is None:
            raise InputError(f"{path}: the tokenizer has no end token, so a reply could never end")
        if not self.tokenizer.hf.is_fast:
            raise InputError(f"{path}: the tokenizer gives no offsets; add its tokenizer.json")
        self._format = format

    @functools.cached_property
    def _native(self) -> Native:
        return Native(load_pack(), FormatOptions(template=self.tokenizer))

    def _ended(self, reply: str) -> tuple[str, int]:
        """The reply up to its end token, and that token. A chat template may have one of its own."""
        ending = self._native.ending(reply) if self._format == "native" else ""
        if (token := self.tokenizer.added_tokens.get(marker := ending.lstrip())) is None:
            return reply, self._end
        return reply + ending.removesuffix(marker), token

    def encode(self, prompt: str, replies: Sequence[str]) -> list[Example]:
        """The prompt has the tokens that inference gives it. Each reply and the end token follow, supervised.

        Tokenised as one text, the prompt's last space could split differently from what a served model sees.
        Tokenised alone, a reply could gain a leading space. So the reply's tokens come from the whole text, by offset.
        """
        head = self.tokenizer.encode(prompt)
        examples = []
        for reply, last in map(self._ended, replies):
            whole = self.tokenizer.hf(prompt + reply, add_special_tokens=False, return_offsets_mapping=True)
            spans = zip(whole["input_ids"], whole["offset_mapping"], strict=True)
            tail = [(token, begin) for token, (begin, end) in spans if end > len(prompt)]
            if tail and tail[0][1] < len(prompt):
                labels = self.tokenizer.hf.encode(reply, add_special_tokens=False)
            else:
                labels = [token for token, _ in tail]
            examples.append(Example(np.array([*head, *labels, last], np.int32), len(head)))
        return examples


_encoder = functools.lru_cache(1)(lambda path, format, identity: Encoder(path, format))


@dataclass(frozen=True, slots=True, kw_only=True)
class Tokenising:
    """Turns a block of `read_blocks` into samples. `identity` tells apart models that had the same path."""

    path: str
    identity: str
    format: str
    limit: int

    @property
    def encoder(self) -> Encoder:
        return _encoder(self.path, self.format, self.identity)

    def table(self, block: pa.Table) -> pa.Table:
        samples: list[dict[str, Any]] = []
        for tree, texts in zip(block["tree"].to_pylist(), block["texts"].to_pylist(), strict=True):
            rows = [self.encoder.encode(*entry) for entry in pickle.loads(zlib.decompress(texts))]
            fitting = [row for row in rows if all(len(example.tokens) <= self.limit for example in row)]
            if dropped := len(rows) - len(fitting):
                samples.append(dict.fromkeys(_NUMBERS, 0) | {"dropped": dropped})
            samples += [{"tree": tree, "dropped": 0, **sample} for sample in _samples(fitting, self.limit)]
        return pa.Table.from_pylist(samples, _SCHEMA)


def read_blocks(path: str, kind: str) -> Iterator[pa.Table]:
    """The file's trees, as they stream by."""
    entries: Iterator[tuple[str, Entry]]
    if kind == "pairs":
        entries = ((pair.tree, (pair.prompt, (pair.chosen, pair.rejected))) for pair in read_pairs(path))
    else:
        entries = ((row.tree, (row.prompt, (row.reply,))) for row in read_rows(path))
    trees = (
        {"tree": _number(tree), "texts": _packed([entry for _, entry in part])}
        for tree, group in groupby(entries, lambda found: found[0])
        for part in _batches(group, _ROWS_AT_ONCE)
    )
    return map(pa.Table.from_pylist, _batches(trees, TREES_PER_BLOCK))


def _batches(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(items, size)), [])


def _samples(rows: Iterable[list[Example]], limit: int) -> Iterator[dict[str, object]]:
    """A tree is cut where its merged tokens would pass `limit`, so a sample needs no more memory than a full row."""
    held: list[Example] = []
    count = tokens = 0

    def added(row: list[Example]) -> int:
        pairs = zip([held[-1] if held else None, *row], row, strict=False)
        return sum(len(new.tokens) - (shared_length(old.tokens, new.tokens) if old else 0) for old, new in pairs)

    def sample() -> dict[str, object]:
        return {
            "rows": count,
            "labels": sum(len(example.labels) for example in held),
            "tokens": tokens,
            "unmerged": sum(len(example.tokens) for example in held),
            "examples": _packed(held),
        }

    for row in rows:
        if held and tokens + added(row) > limit:
            yield sample()
            held, count, tokens = [], 0, 0
        count, tokens = count + 1, tokens + added(row)
        held += row
    if held:
        yield sample()


def _packed(value: object) -> bytes:
    return zlib.compress(pickle.dumps(value), 1)


def _number(tree: str) -> int:
    return int.from_bytes(hashlib.sha256(tree.encode(errors="backslashreplace")).digest()[:7])


class Samples:
    """Any sample by its index, without a copy of the tables. Of pairs, the examples alternate chosen and rejected."""

    def __init__(self, tables: Sequence[pa.Table]) -> None:
        table = pa.concat_tables(tables) if tables else _SCHEMA.empty_table()
        self._examples = table["examples"]
        self.trees, self.rows, self.labels, self.tokens, self.unmerged, dropped = (
            table[name].to_numpy() for name in _NUMBERS
        )
        self.dropped = int(dropped.sum())

    def examples(self, indices: Iterable[int]) -> list[Example]:
        return [e for index in indices for e in pickle.loads(zlib.decompress(self._examples[int(index)].as_py()))]


@dataclass(frozen=True, slots=True)
class TrainingData:
    """`train` and `validation` are indices of `samples`."""

    samples: Samples
    train: np.ndarray
    validation: np.ndarray

    @classmethod
    def split(cls, train: list[pa.Table], validation: list[pa.Table], *, fraction: float, seed: int) -> "TrainingData":
        """Without validation tables, whole trees are held out: a tree's rows contain one another."""
        samples = Samples([*train, *validation])
        kept = np.flatnonzero(samples.rows)
        if validation:
            held_out = kept >= sum(map(len, train))
        else:
            trees = np.random.default_rng(derive_seed("split", seed)).permutation(np.unique(samples.trees[kept]))
            held_out = np.isin(samples.trees[kept], trees[: int(fraction * len(trees))])
        return cls(samples, kept[~held_out], kept[held_out])

    def counts(self) -> dict[str, int]:
        samples, train = self.samples, self.train
        return {
            "rows": int(samples.rows[train].sum()),
            "validation_rows": int(samples.rows[self.validation].sum()),
            "dropped_rows": samples.dropped,
            "supervised_tokens": int(samples.labels[train].sum()),
            "tokens": int(samples.unmerged[train].sum()),
            "merged_tokens": int(samples.tokens[train].sum()),
        }
