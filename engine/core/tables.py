"""Read and write tables as separated text, and write them as Parquet."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from engine.core.errors import InputError
from engine.core.files import read_text

MAX_CELL = 64 << 20
_FORMULA = ("=", "+", "-", "@")
_SEPARATORS = (",", "\t", ";")
_TITLE_LINES = 20
_WHOLE = re.compile(r"\A(\d+)\.0+\Z")


def write_sheet(header: Sequence[str], rows: Iterable[Iterable[object]], separator: str = ",") -> bytes:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front. None is an empty cell."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA) or cell.startswith(("\t", "\r")))
        return f"'{cell}" if risky else cell

    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(map(inert, row) for row in (header, *rows))
    return text.getvalue().encode(errors="replace")


def write_csv(header: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    """The file has a byte order mark, without which Excel would read it in the system's code page."""
    return codecs.BOM_UTF8 + write_sheet(header, (map(row.get, header) for row in rows))


def write_parquet(columns: Mapping[str, str], rows: Sequence[Mapping[str, object]], marker: str, version: int) -> bytes:
    """`columns` has the name of each column's Arrow type. The `marker` goes into the schema's metadata."""
    import pyarrow as pa
    import pyarrow.parquet

    schema = pa.schema({name: pa.type_for_alias(kind) for name, kind in columns.items()}, {marker: str(version)})
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows, schema), sink)
    return sink.getvalue().to_pybytes()


def read_sheet(path: str | Path, *keys: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row that is not blank: its place, for messages, and its cells by column name in snake case.

    The header is the first line with a column named as one of `keys`, which also shows the separator.
    """
    lines = io.StringIO(read_text(path)).readlines()
    start, separator, header = _header(path, lines, keys)
    csv.field_size_limit(MAX_CELL)
    reader = csv.reader(lines[start:], delimiter=separator, strict=True)
    try:
        for row in reader:
            place = f"{path}: line {start + reader.line_num}"
            cells = list(map(plain_cell, row))
            if any(cells[len(header) :]):
                raise InputError(f"{place}: it has {len(cells)} cells, and the header has {len(header)}")
            if any(cells) and list(map(_name, cells)) != header:
                yield place, {name: cells[i] if i < len(cells) else "" for i, name in enumerate(header) if name}
    except csv.Error as error:
        raise InputError(f"{path}: line {start + reader.line_num}: not valid CSV: {error}") from None


def plain_cell(cell: str) -> str:
    """Less its outer spaces, and the `.0` that a data frame gives a whole number."""
    return _WHOLE.sub(r"\1", cell.strip())


def _name(cell: str) -> str:
    return "_".join(cell.replace('"', "").lower().split())


def _header(path: str | Path, lines: list[str], keys: Sequence[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_TITLE_LINES], 1):
        for separator in _SEPARATORS:
            names = list(map(_name, line.split(separator)))
            if len(names) > 1 and any(key.lower() in names for key in keys):
                if twice := next((name for name in names if name and names.count(name) > 1), None):
                    raise InputError(f"{path}: line {number}: there are two columns named {twice}")
                return number, separator, names
    raise InputError(f"{path}: expected a header line with the column {' or '.join(keys)}")
