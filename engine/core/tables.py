"""Read and write tables as separated text and as Parquet."""

import codecs
import csv
import datetime
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from engine.core.errors import InputError, one_line
from engine.core.files import read_text, stream_records
from engine.core.literals import dump, encodable

MAX_CELL = 64 << 20
_FORMULA = ("=", "+", "-", "@")
_SEPARATORS = (",", "\t", ";")
_TITLE_LINES = 20
_PARQUET, _ROWS_AT_ONCE = b"PAR1", 256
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


def write_lists(stream: BinaryIO, columns: Sequence[str], rows: Iterator[Mapping[str, Sequence[Any]]]) -> None:
    """Write Parquet whose cells are lists of JSON values. As structs, each would get the keys of all the others."""
    import pyarrow as pa
    import pyarrow.parquet

    texts, schema = (pa.schema(dict.fromkeys(columns, pa.list_(kind))) for kind in (pa.string(), pa.json_()))
    with pyarrow.parquet.ParquetWriter(stream, schema) as writer:
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            cells = [{name: [encodable(dump(item)) for item in row[name]] for name in columns} for row in batch]
            writer.write_table(pa.Table.from_pylist(cells, texts).cast(schema))


def stream_rows(path: str) -> Iterator[Any]:
    """The records of a JSON, JSON Lines or Parquet file as JSON data, with few of them in memory at a time."""
    try:
        with open(path, "rb") as stream:
            parquet = stream.read(len(_PARQUET)) == _PARQUET
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return _parquet_rows(path) if parquet else stream_records(path)


def _parquet_rows(path: str) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet

    def plain(value: Any, kind: Any) -> Any:
        """A struct has a null for each key that only other rows have, so its nulls are left out."""
        if value is None:
            return None
        if isinstance(kind, pa.JsonType):
            return json.loads(value)
        if isinstance(kind, pa.StructType):
            return {f.name: plain(item, f.type) for f in kind if (item := value[f.name]) is not None}
        if isinstance(kind, pa.MapType):
            return {str(key): plain(item, kind.item_type) for key, item in value}
        if isinstance(value, list):
            return [plain(item, kind.value_type) for item in value]
        # Arrow's JSON reader makes a timestamp of any text that looks like a date.
        if isinstance(value, datetime.datetime):
            return value.isoformat().removesuffix("T00:00:00")
        return value if isinstance(value, str | int | float) else str(value)

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE):
                row = pa.struct(batch.schema)
                yield from (plain(record, row) for record in batch.to_pylist())
    except (OSError, ValueError, RecursionError, pa.ArrowException) as error:
        raise InputError(f"{path}: not valid Parquet: {one_line(error)}") from None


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
