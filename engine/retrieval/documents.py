"""The APIs as the retriever sees them: gathered from any tool source, and rendered alike for training and search."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.core.errors import InputError, validated
from engine.core.files import read_records
from engine.core.literals import encodable
from engine.core.terminal import Note
from engine.core.tools import Binding
from engine.retrieval.settings import Style
from engine.toolbench.corpus import CORPUS_FILE, RawEntry, document_text, read_corpus_tsv
from engine.toolbench.queries import ApiEntry, Parameter, ToolDirectory

_MAX_RESULT_KEYS = 40
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_JOINERS = re.compile(r"[_/{}\-]+")
_JSON_KEY = re.compile(r'"([^"]{1,80})":')
MAX_DOCUMENTS = 5_000_000
_MODULE_AND_NAME = re.compile(r"[\w.]+:\w+|.*\.py(:\w+)?")
_CONFIG_KEYS = {"openapi": {"openapi", "swagger", "openapiServers"}, "mcp": {"mcpServers", "servers"}}
_SOURCES = ("python", "openapi", "mcp", "own")
_MAX_CONFIG_BYTES = 128 << 20


@dataclass(frozen=True, slots=True)
class Document:
    """`api` is `raw` after checking. `binding` says how to call it; a ToolBench API gets one when a run is planned.

    `listed` is the entry from which the system text describes its tool. A model wrote the `likely_queries`.
    """

    api: ApiEntry
    raw: RawEntry
    binding: Binding | None = None
    listed: ApiEntry | None = None
    likely_queries: tuple[str, ...] = ()

    @classmethod
    def parse(cls, raw: Any, place: str) -> "Document":
        if not isinstance(raw, dict):
            raise InputError(f"{place}: expected an object that documents an API, not {type(raw).__name__}")
        return cls(validated(ApiEntry, raw, place), raw)

    @classmethod
    def of_binding(cls, binding: Binding) -> "Document":
        """The category is the kind of source. The tool is the service or server; a Python function is its own."""
        spec = binding.spec
        parameters: dict[bool, list[RawEntry]] = {True: [], False: []}
        for name, schema in spec.parameters.get("properties", {}).items():
            known = schema if isinstance(schema, dict) else {}
            parameters[name in spec.parameters.get("required", ())].append(
                {
                    "name": name,
                    "type": str(known.get("type", "")),
                    "description": str(known.get("description", "")),
                    "default": known.get("default", known.get("enum", "")),
                }
            )
        raw = {
            "category_name": binding.source,
            "tool_name": binding.address[0],
            "api_name": spec.name,
            "api_description": spec.description,
            "required_parameters": parameters[True],
            "optional_parameters": parameters[False],
        }
        return cls(cls.parse(raw, spec.name).api, raw, binding)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.api.category_name, self.api.tool_name, self.api.api_name

    @property
    def label(self) -> tuple[str, str]:
        """As a query's `relevant APIs` name it."""
        return self.api.tool_name, self.api.api_name

    @property
    def parameters(self) -> list[Parameter]:
        return [*(self.api.required_parameters or ()), *(self.api.optional_parameters or ())]

    def result_keys(self) -> list[str]:
        """The field names of the sample response, which ToolBench holds as JSON or as cut-off JSON text."""
        return list(dict.fromkeys(_keys(self.raw.get("template_response"))))[:_MAX_RESULT_KEYS]


def _keys(sample: Any) -> Iterator[str]:
    if isinstance(sample, str):
        yield from _JSON_KEY.findall(sample)
    waiting = [sample]
    for value in waiting:
        if isinstance(value, dict):
            yield from (key for key in value if key != "_list_length")
            waiting.extend(value.values())
        elif isinstance(value, list):
            waiting.extend(value[:1])


def spaced(name: str) -> str:
    """`/v1/getUser_name` becomes `v1 get User name`."""
    return " ".join(_JOINERS.sub(" ", _HUMP.sub(" ", name)).split())


def render(document: Document, style: Style) -> str:
    """The text that a model embeds."""
    if style == "toolbench":
        return encodable(document_text(document.raw))
    api = document.api
    about = " ".join(((api.api_description or "").strip() or api.tool_description or "").split())
    names = ", ".join(spaced(parameter.name) for parameter in document.parameters)
    # The kind of source says nothing of an API, and a function that is its own tool is named once.
    category = "" if api.category_name in _SOURCES else api.category_name
    owners = ", ".join(spaced(name) for name in (category, api.tool_name) if name and name != api.api_name)
    title = f"{owners}: {spaced(api.api_name)}" if owners else spaced(api.api_name)
    return encodable(f"{title}. {about[:400]} {names[:150]}".strip())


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
