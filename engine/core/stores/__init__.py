"""What holds a folder's files: a disk or an object store. Both raise `OSError`, and write only whole files."""

from typing import NamedTuple


class Entry(NamedTuple):
    base_name: str
    is_file: bool
    size: int = 0
    mtime_ns: int = 0
