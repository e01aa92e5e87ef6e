"""The files of ToolBench's retriever: `corpus.tsv`, and queries with their relevant APIs."""

import csv
import io
import json
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from engine.core.errors import InputError, validated
from engine.core.files import read_records, read_text
from engine.core.literals import encodable
from engine.core.tables import plain_cell
from engine.toolbench.queries import Query, Record, parse_queries
from engine.toolbench.subsets import read_test_ids

CORPUS_FILE = "corpus.tsv"
CORPUS_HEADER = ["docid", "document_content"]
#: An entry of `api_list` as it was written, keys that Toolgrove does not use included.
RawEntry = dict[str, Any]
#: A tool's name and an API's.
Label = tuple[str, str]


def document_text(entry: RawEntry) -> str:
    """The text that ToolBench trains its retriever on."""
    names = (str(entry.get(key) or "") for key in ("category_name", "tool_name", "api_name", "api_description"))
    slots = {
        "required_params": "required_parameters",
        "optional_params": "optional_parameters",
        "return_schema": "template_response",
    }
    return ", ".join([*names, *(f"{label}: {json.dumps(entry.get(key, ''))}" for label, key in slots.items())])


def read_rows(path: str | Path, columns: int) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and the cells of each row of a tab-separated file, less blank rows and empty last cells."""
    return ((place, _counted(cells, columns, place)) for place, cells in _rows(path))


def _counted(cells: list[str], columns: int, place: str) -> list[str]:
    if len(cells) != columns:
        raise InputError(f"{place}: expected {columns} cells with tabs between them, not {len(cells)}")
    return cells


def _rows(path: str | Path) -> Iterator[tuple[str, list[str]]]:
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    reader = csv.reader(io.StringIO(text), delimiter="\t", strict=True)
    try:
        for row in reader:
            cells = list(map(plain_cell, row))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield f"{path}: line {reader.line_num}", cells
    except csv.Error as error:
        raise InputError(
            f"{path}: line {reader.line_num}: {error}; the file may be cut off or wrongly quoted"
        ) from None


def read_corpus_tsv(path: str | Path) -> Iterator[tuple[str, str, Any]]:
    """Yield the place, the id and the entry of each row. A row that repeats an earlier one is passed over.

    Under a header, the two columns may stand in any order and among others, such as a data frame's index.
    """
    seen: set[tuple[str, str]] = set()
    header = CORPUS_HEADER
    for place, cells in _rows(path):
        if set(CORPUS_HEADER) <= set(names := [cell.lower().replace(" ", "_") for cell in cells]):
            header = names
            continue
        row = dict(zip(header, cells, strict=False))
        if len(cells) > len(header) or not row.keys() >= set(CORPUS_HEADER):
            _counted(cells, len(header), place)
        docid, content = (row[name] for name in CORPUS_HEADER)
        if (docid, content) in seen:
            continue
        seen.add((docid, content))
        try:
            yield place, docid, json.loads(content)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place}: document_content is not valid JSON: {error}") from None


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
