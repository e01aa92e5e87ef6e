"""The training file: JSON Lines, with a header and then rows or preference pairs. ToolLLaMA's array is read too."""

import datetime
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from engine.core.errors import InputError, validated
from engine.core.literals import encodable
from engine.core.tables import stream_rows
from engine.formats.pack import Pack, load_pack
from engine.toolbench.conversations import is_toolllama, split_conversation
from engine.toolbench.wording import import_wording

VERSION = 1
_MARK = "toolgrove_rows"


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)


class Header(_Entry):
    """What made the texts, and so what a model trained on them must be served with.

    `pack` is None only for a ToolLLaMA array whose wording cannot be read out of it. `template` is a digest of
    the chat template that the xlam and native formats wrote with.
    """

    kind: Literal["rows", "pairs"]
    format: str
    pack: Pack | None
    today: datetime.date | None = None
    template: str | None = None

    def line(self) -> str:
        return json.dumps({_MARK: VERSION, **self.model_dump(mode="json")}, ensure_ascii=False)


class Row(_Entry):
    """The loss covers `reply` and the end token that the trainer adds. Rows of one `tree` share prefixes."""

    id: str
    tree: str
    prompt: str = Field(min_length=1)
    reply: str


class Pair(_Entry):
    """Two replies to one prompt. Neither holds the end token."""

    id: str
    tree: str
    prompt: str = Field(min_length=1)
    chosen: str
    rejected: str


_E = TypeVar("_E", bound=_Entry)


def digest(*texts: str) -> str:
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:16]


def file_lines(header: Header, entries: Iterable[Row | Pair]) -> Iterator[str]:
    yield f"{encodable(header.line())}\n"
    yield from (f"{entry.model_dump_json()}\n" for entry in entries)


def is_rendered(path: str) -> bool:
    """Whether a file holds prompts as text, as ours and ToolLLaMA's do, and not conversations."""
    first = next(stream_rows(path), None)
    return isinstance(first, dict) and (_MARK in first or {"tree", "prompt"} <= first.keys() or is_toolllama(first))


def read_header(path: str) -> Header:
    """Raises `InputError`, as every reader here does."""
    first = next(stream_rows(path), None)
    if isinstance(first, dict) and _MARK in first:
        return _header(first, f"{path}: entry 1")
    if not (isinstance(first, dict) and "conversations" in first):
        raise InputError(f"{path}: expected a file of `toolgrove preprocess`, or ToolLLaMA's {{id, conversations}}")
    pack = None
    with suppress(InputError, ValidationError):
        pack = Pack.model_validate(load_pack().model_dump() | import_wording(path))
    return Header(kind="rows", format="toolllama", pack=pack)


def read_rows(path: str) -> Iterator[Row]:
    return _read(path, Row)


def read_pairs(path: str) -> Iterator[Pair]:
    return _read(path, Pair)


def _read(path: str, kind: type[_E]) -> Iterator[_E]:
    """Files that were joined end to end are read as one, if their headers are equal."""
    wanted, header, count = "rows" if kind is Row else "pairs", None, 0
    for number, record in enumerate(stream_rows(path), 1):
        place = f"{path}: entry {number}"
        if not isinstance(record, dict):
            raise InputError(f"{place}: expected a JSON object")
        if _MARK in record:
            found = _header(record, place)
            if number > 1 and found != header:
                raise InputError(f"{place}: this header's kind, format or prompt pack differs from the first entry's")
            if found.kind != wanted:
                raise InputError(f"{path}: it holds {found.kind}, and {wanted} are needed (see `preprocess --pairs`)")
            header = found
            continue
        yield validated(kind, record if header else _from_upstream(record, number, place, wanted), place)
        count += 1
    if not count:
        raise InputError(f"{path}: the file holds no {wanted}")


def _from_upstream(record: dict[str, Any], number: int, place: str, wanted: str) -> dict[str, Any]:
    if "conversations" not in record:
        raise InputError(f"{place}: expected the header that `toolgrove preprocess` writes, or `conversations`")
    if wanted != "rows":
        raise InputError(f"{place}: ToolLLaMA's file holds no pairs; make them with `toolgrove preprocess --pairs`")
    try:
        opening, prompt, reply = split_conversation(record["conversations"])
    except ValueError as error:
        raise InputError(f"{place}: {error}") from None
    return {"id": record.get("id") or number, "tree": digest(opening), "prompt": prompt, "reply": reply}


def _header(record: dict[str, Any], place: str) -> Header:
    if record[_MARK] not in (VERSION, str(VERSION)):
        raise InputError(f"{place}: version {str(record[_MARK])[:20]} is unknown; this release reads {VERSION}")
    return validated(Header, record, place)
