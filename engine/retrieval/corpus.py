"""Gather the documents of any tool sources into one corpus."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from engine.core.errors import InputError
from engine.core.files import read_records
from engine.core.task import Binding
from engine.retrieval.documents import Document
from engine.retrieval.store import Note
from engine.toolbench.corpus import CORPUS_FILE, read_corpus_tsv
from engine.toolbench.tool_files import ToolDirectory

MAX_DOCUMENTS = 5_000_000

_MODULE_AND_NAME = re.compile(r"[\w.]+:\w+|.*\.py(:\w+)?")
_CONFIG_KEYS = {"openapi": {"openapi", "swagger", "openapiServers"}, "mcp": {"mcpServers", "servers"}}
_MAX_CONFIG_BYTES = 128 << 20


def kind_of(source: str) -> str:
    """`tools`, `openapi` or `mcp`, the setting that takes this source; or `corpus`, for what `read_corpus` reads."""
    if "://" in source:
        raise InputError("--corpus takes files and folders; give a URL with --openapi or --mcp")
    path = Path(source)
    if _MODULE_AND_NAME.fullmatch(source) and not path.is_dir():
        return "tools"
    if path.suffix.lower() in (".yaml", ".yml"):
        return "openapi"
    if path.suffix.lower() == ".json" and path.is_file() and path.stat().st_size <= _MAX_CONFIG_BYTES:
        first = next(read_records(path), None)
        if isinstance(first, dict) and "api_list" not in first:
            return next((kind for kind, keys in _CONFIG_KEYS.items() if not keys.isdisjoint(first)), "corpus")
    return "corpus"


def read_corpus(paths: Sequence[str], bindings: Iterable[Binding], note: Note) -> list[Document]:
    """One document for each category, tool and API, in that order, whatever the order of the sources."""
    documents = [Document.of_binding(binding) for binding in bindings]
    found = {path: merged((Document.parse(raw, at) for at, raw in _entries(Path(path))), note) for path in paths}
    documents += (document for own in found.values() for document in own)
    if not documents:
        raise InputError(f"{', '.join(paths) or '--retrieve'}: the corpus is empty: there is no API to search")
    if empty := [path for path, own in found.items() if not own]:
        note(f"{', '.join(empty)}: no API is documented there")
    return merged(documents, note)


def merged(documents: Iterable[Document], note: Note) -> list[Document]:
    """Of documents with the same names the first is kept, unless it is a bare reference."""
    kept: dict[tuple[str, str, str], Document] = {}
    differing: dict[tuple[str, str, str], None] = {}
    for document in documents:
        first = kept.setdefault(document.key, document)
        if not _described(first):
            kept[document.key] = document
        elif _described(document) and document.api != first.api:
            differing[document.key] = None
        if len(kept) > MAX_DOCUMENTS:
            raise InputError(f"the corpus is over the limit of {MAX_DOCUMENTS:,} APIs")
    if differing:
        example = " / ".join(next(iter(differing)))[:200]
        note(f"{len(differing)} API(s) are listed again with other docs, and the first is used; one is {example}")
    return [kept[key] for key in sorted(kept)]


def _described(document: Document) -> bool:
    return document.api.documented or document.api.api_description is not None


def _entries(path: Path) -> Iterator[tuple[str, Any]]:
    if path.is_dir():
        yield from _folder_entries(path)
    elif path.suffix.lower() in (".tsv", ".tab", ".txt"):
        yield from ((place, raw) for place, _, raw in read_corpus_tsv(path))
    else:
        for number, record in enumerate(read_records(path), 1):
            yield from _record_entries(record, path, f"{path}: entry {number}")


def _folder_entries(folder: Path) -> Iterator[tuple[str, Any]]:
    """A training folder; or query files, and the category folders of a tool directory."""
    if (folder / CORPUS_FILE).is_file():
        yield from _entries(folder / CORPUS_FILE)
        return
    for file in sorted(folder.glob("[!.]*")):
        if file.suffix.lower() in (".json", ".jsonl"):
            yield from _entries(file)
    yield from ((str(folder), entry.model_dump()) for entry in ToolDirectory(str(folder)).entries())


def _record_entries(record: Any, path: Path, place: str) -> Iterator[tuple[str, Any]]:
    """A record is a query, or one entry of an `api_list`."""
    if isinstance(record, dict) and "query" in record:
        if not isinstance(listed := record.get("api_list") or [], list):
            raise InputError(f"{place}: api_list must be a list")
        yield from ((f"{place}: API {number}", raw) for number, raw in enumerate(listed, 1))
    elif isinstance(record, dict) and "api_list" in record:
        raise InputError(f"{path}: for tool files, give the tool directory: the folder that holds their category")
    else:
        yield place, record
