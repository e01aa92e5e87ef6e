"""Queries with their relevant APIs: from query files, and from the folder that ToolBench trains a retriever on."""

import csv
import io
import json
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from engine.core.errors import InputError, validated
from engine.core.files import read_records
from engine.core.literals import encodable
from engine.toolbench.corpus import CORPUS_FILE, CORPUS_HEADER, read_rows
from engine.toolbench.queries import Query, Record, parse_queries
from engine.toolbench.subsets import read_test_ids

#: A tool's name and an API's.
Label = tuple[str, str]


@dataclass(frozen=True, slots=True)
class Labelled:
    subset: str
    id: str
    question: str
    relevant: frozenset[Label]


class _Relevant(Record):
    labels: list[Label] = Field(alias="relevant APIs", min_length=1)


def read_labelled(path: str, subset: str) -> list[Labelled]:
    return [Labelled(subset, query.query_id, query.query, labels) for _, query, labels in _read(path)]


def _read(path: str) -> Iterable[tuple[dict[str, Any], Query, frozenset[Label]]]:
    records = list(read_records(path))
    for query, record in zip(parse_queries(iter(records), path), records, strict=True):
        yield record, query, frozenset(validated(_Relevant, record, f"{path}: query {query.query_id}").labels)


def read_split(folder: str, split: str, labels: Mapping[str, Label]) -> list[Labelled]:
    """The queries of `train` or `test` that have a relevant API. `labels` is keyed by the ids of `corpus.tsv`."""
    questions: dict[str, str] = {}
    for place, (qid, text) in read_rows(Path(folder, f"{split}.query.txt"), 2):
        if questions.setdefault(qid, text) != text:
            raise InputError(f"{place}: query {qid[:80]} had another text before")
    relevant: dict[str, set[Label]] = {}
    for place, (qid, _, docid, grade) in read_rows(Path(folder, f"qrels.{split}.tsv"), 4):
        if qid not in questions:
            raise InputError(f"{place}: {split}.query.txt has no query {qid[:80]}")
        if docid not in labels:
            raise InputError(f"{place}: {CORPUS_FILE} has no document {docid[:80]}")
        if not grade.isdecimal():
            raise InputError(f"{place}: the relevance must be a whole number, not {grade[:80]!r}")
        if grade.strip("0"):
            relevant.setdefault(qid, set()).add(labels[docid])
    if unjudged := [qid for qid in questions if qid not in relevant]:
        raise InputError(f"{folder}: qrels.{split}.tsv names no relevant API for query {unjudged[0][:80]}")
    return [Labelled(split, qid, text, frozenset(relevant[qid])) for qid, text in questions.items()]


def training_files(query_files: Sequence[str], index_files: Sequence[str]) -> tuple[dict[str, str], dict[str, int]]:
    """The text of each file of a training folder, and some counts. Queries that an index file lists are the test set.

    `unlisted` counts the relevant APIs that a query's own `api_list` lacks, which give no pair.
    """
    test_ids = {key for path in index_files for key in read_test_ids(path)}
    splits: dict[str, list[tuple[dict[str, Any], Query, frozenset[Label]]]] = {"train": [], "test": []}
    for path in query_files:
        for entry in _read(path):
            splits["test" if entry[1].query_id in test_ids else "train"].append(entry)
    for split, side in (("train", "outside"), ("test", "in")):
        if not splits[split]:
            raise InputError(
                f"{', '.join(index_files)}: no query's id is {side} the index, so the {split} set is empty"
            )

    docids: dict[str, int] = {}
    qids: dict[str, int] = {}
    corpus: list[Sequence[object]] = [CORPUS_HEADER]
    files, counts = {}, {"unlisted": 0}
    for split, entries in splits.items():
        pairs = []
        for record, query, labels in entries:
            listed = [(api.tool_name, api.api_name) for api in query.api_list or ()]
            counts["unlisted"] += len(labels.difference(listed))
            for label, raw in zip(listed, record.get("api_list") or (), strict=True):
                content = json.dumps(raw, ensure_ascii=False)
                corpus.append((docids.setdefault(content, len(docids) + 1), content))
                if label in labels:
                    pairs.append((qids.setdefault(query.query, len(qids) + 1), query.query, docids[content]))
        random.Random(0).shuffle(pairs)
        files[f"{split}.json"] = encodable(json.dumps([record for record, _, _ in entries], ensure_ascii=False))
        files[f"{split}.query.txt"] = _table((qid, text) for qid, text, _ in pairs)
        files[f"qrels.{split}.tsv"] = _table((qid, 0, docid, 1) for qid, _, docid in pairs)
        counts |= {f"{split}_queries": len(entries), f"{split}_pairs": len(pairs)}
    return files | {CORPUS_FILE: _table(corpus)}, counts | {"documents": len(docids)}


def _table(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows)
    return encodable(text.getvalue())
