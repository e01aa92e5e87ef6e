"""API documents as ToolBench keeps them for its retriever: `corpus.tsv`, and the text of a document."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.core.errors import InputError
from engine.core.files import read_text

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
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    reader = csv.reader(io.StringIO(text), delimiter="\t", strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            place = f"{path}: line {reader.line_num}"
            if cells and len(cells) != columns:
                raise InputError(f"{place}: expected {columns} cells with tabs between them, not {len(cells)}")
            if cells:
                yield place, cells
    except csv.Error as error:
        raise InputError(
            f"{path}: line {reader.line_num}: {error}; the file may be cut off or wrongly quoted"
        ) from None


def read_corpus_tsv(path: str | Path) -> Iterator[tuple[str, str, Any]]:
    """Yield the place, the id and the entry of each row. A row that repeats an earlier one is passed over."""
    seen: set[tuple[str, str]] = set()
    order = slice(None)
    for place, cells in read_rows(path, 2):
        if sorted(names := [cell.lower() for cell in cells]) == CORPUS_HEADER:
            order = slice(None, None, 1 if names == CORPUS_HEADER else -1)
            continue
        docid, content = cells[order]
        if (docid, content) in seen:
            continue
        seen.add((docid, content))
        try:
            yield place, docid, json.loads(content)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place}: document_content is not valid JSON: {error}") from None
