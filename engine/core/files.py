"""Read the user's files. Every failure is an `InputError` that names the file, the place and the cause."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from engine.core.errors import InputError
from engine.core.folder import Folder, beside

MAX_DATA_BYTES = 4 << 30
MAX_YAML_BYTES = 1 << 20
MAX_RECORD_CHARACTERS = 1 << 28
_GAP = re.compile(r"[\s\ufeff]+")
_NOT_TEXT = re.compile(r"|~|null|true|false|[-+]?(0|[1-9]\d*)|[-+]?\d*\.\d*(e[-+]\d+)?", re.IGNORECASE)
#: Text is read in chunks. What lies within a token's length of the end of one may go on in the next.
_CHUNK, _TOKEN = 1 << 20, 16


@contextmanager
def local_copy(path: str | Path) -> Iterator[Path]:
    """A path as it is, and for a URI a copy that lasts as long as the block."""
    if "://" not in str(path):
        yield Path(path)
        return
    folder, name = beside(str(path))
    with tempfile.TemporaryDirectory(prefix="toolgrove-") as staged:
        folder.download(name, copy := Path(staged, "file"))
        yield copy


def write_file(location: str, data: bytes) -> None:
    """Write one file at a path or a URI, whole or not at all."""
    if "://" not in location and os.path.exists(location) and not os.path.isfile(location):
        # A device or a pipe, such as /dev/stdout, must not be replaced.
        with Folder(location).errors():
            Path(location).write_bytes(data)
        return
    folder, name = beside(location)
    folder.write(name, data)


def read_text(path: str | Path, limit: int = MAX_DATA_BYTES) -> str:
    """The text of a file at a path or a URI."""
    try:
        with local_copy(path) as file:
            if file.stat().st_size > limit:
                raise InputError(f"{path}: the file is over the limit of {limit >> 20} MiB")
            return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None


def read_records(path: str | Path) -> Iterator[Any]:
    """Yield the items of a JSON array, the lines of a JSON Lines file, or a file's single value."""
    yield from parse_records(read_text(path), path)


def stream_records(path: str) -> Iterator[Any]:
    """The same records from a file of any size, with few of them in memory at a time."""
    try:
        with open(path, encoding="utf-8") as stream:
            yield from parse_records("", path, stream.read)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: it is not UTF-8; save the file as UTF-8") from None


def parse_records(text: str, path: object, read: Callable[[int], str] = lambda size: "") -> Iterator[Any]:
    """`read` gives more of the text, if there is more."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
    position, line, column, in_array, after_item = 0, 0, 0, False, False

    def place_of(index: int) -> tuple[int, int]:
        lines = text.count("\n", 0, index)
        return line + lines, index - text.rfind("\n", 0, index) - 1 + column * (not lines)

    def refuse(cause: str, index: int) -> InputError:
        return InputError(f"{path}: line {place_of(index)[0] + 1}, column {place_of(index)[1] + 1}: {cause}")

    def extended() -> bool:
        """What is still to be read is at least doubled, so that a long record is not parsed often."""
        nonlocal text, position, line, column
        if not (more := read(max(_CHUNK, len(text) - position))):
            return False
        if len(text) - position > MAX_RECORD_CHARACTERS:
            raise refuse(f"the record has over {MAX_RECORD_CHARACTERS:,} characters", position)
        line, column = place_of(position)
        text, position = text[position:] + more, 0
        return True

    while position < len(text) or extended():
        if gap := _GAP.match(text, position):
            position = gap.end()
        elif text[position] == ("]" if in_array else "["):
            position, in_array, after_item = position + 1, not in_array, False
        elif in_array and after_item and text[position] == ",":
            position, after_item = position + 1, False
        else:
            try:
                value, end = decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                if (error.msg.startswith("Unterminated") or len(text) - error.pos < _TOKEN) and extended():
                    continue
                raise refuse(f"not valid JSON: {error.msg.removesuffix(' at')}", error.pos) from None
            except RecursionError:
                raise refuse("the JSON is nested too deeply", position) from None
            except ValueError as error:
                raise refuse(str(error), position) from None
            if len(text) - end >= _TOKEN or not extended():
                position, after_item = end, True
                yield value
    if in_array:
        raise refuse("not valid JSON: the array is not closed", position)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise ValueError(f"the key {key[:80]!r} appears twice in this record, with different values")
    return found


def read_object(path: str | Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    records = list(read_records(path))
    if len(records) != 1 or not isinstance(records[0], dict):
        raise InputError(f"{path}: expected one JSON object")
    return records[0]


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, which YAML resolves silently, and aliases, which can expand without bound."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """`NO`, `12:30`, `01234` and dates stay text, which a setting's own type can still read."""
        if kind is yaml.ScalarNode and not _NOT_TEXT.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.MarkedYAMLError(problem="aliases are not supported", problem_mark=self.get_mark())
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: str | Path) -> dict[str, Any]:
    """Read a YAML mapping. An empty file is an empty mapping."""
    try:
        value = yaml.load(read_text(path, MAX_YAML_BYTES), _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}: line {line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path}: not valid YAML: {error}") from None
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{path}: expected lines of `name: value`")
    return {str(key): item for key, item in (value or {}).items()}
