"""Store a call accuracy run: the summary with every reply as JSON, and one row a reply as CSV and Parquet."""

import codecs
import json

from engine.core.folder import Folder
from engine.core.literals import dump, encodable
from engine.evaluation.calls.results import FORMAT_VERSION, CallResults
from engine.toolbench.sheets import write_sheet


def write_results(folder: Folder, results: CallResults) -> None:
    import pyarrow
    import pyarrow.parquet

    replies = [{"model": name, **reply.data()} for name, listed in results.replies.items() for reply in listed]
    folder.write("calls.json", json.dumps(results.summary() | {"replies": replies}, indent=1).encode())
    rows = [{key: _cell(value) for key, value in reply.items()} for reply in replies]
    folder.write("calls.csv", codecs.BOM_UTF8 + write_sheet(list(rows[0]), [list(row.values()) for row in rows]))
    columns = [(key, pyarrow.int64() if key == "tokens" else pyarrow.string()) for key in rows[0]]
    schema = pyarrow.schema(columns, metadata={"toolgrove_calls": str(FORMAT_VERSION)})
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), sink)
    folder.write("calls.parquet", sink.getvalue().to_pybytes())


def _cell(value: object) -> object:
    value = dump(value) if isinstance(value, list) else value
    return encodable(value) if isinstance(value, str) else value
