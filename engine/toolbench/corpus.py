"""API documents as ToolBench keeps them for its retriever: `corpus.tsv`, and the text of a document."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.core.errors import InputError
from engine.core.files import read_text
from engine.toolbench.sheets import plain_cell

CORPUS_FILE = "corpus.tsv"
CORPUS_HEADER = ["docid", "document_content"]

#: An entry of `api_list` as it was written, keys that Toolgrove does not use included.
RawEntry = dict[str, Any]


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
