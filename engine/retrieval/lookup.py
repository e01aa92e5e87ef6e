"""The `Retriever` protocol: a question goes in, and the best APIs come out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from engine.core.errors import InputError
from engine.core.terminal import note
from engine.core.tools import Binding
from engine.retrieval.documents import Document
from engine.retrieval.settings import RetrieverPlan
from engine.toolbench.queries import category_folder, standardize
from engine.toolbench.schemas import address_of, sample_of

if TYPE_CHECKING:
    from engine.retrieval.index import Embed, Index


@dataclass(frozen=True, slots=True)
class Lookup:
    """An excluded tool is `tool` or `Category/tool`, by its title or its standardised name."""

    question: str
    top_k: int = 5
    excluded_tools: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Hit:
    document: Document
    score: float

    def row(self) -> dict[str, Any]:
        category, tool, api = self.document.key
        return {"category_name": category, "tool_name": tool, "api_name": api, "score": float(f"{self.score:.6g}")}


class Retriever(Protocol):
    async def retrieve(self, lookup: Lookup) -> list[Hit]:
        """Best first. Raises `InputError` for a lookup that cannot be served, and `Outage` if no reply can be had."""
        ...


class ToolNames:
    """Finds the documents of the tools that a user names."""

    def __init__(self, documents: Sequence[Document]) -> None:
        self._places: dict[tuple[str | None, str], list[int]] = {}
        for place, document in enumerate(documents):
            for category in (None, category_folder(document.api.category_name).lower()):
                self._places.setdefault((category, _plain(document.api.tool_name)), []).append(place)

    def places(self, names: Sequence[str]) -> list[int]:
        found: set[int] = set()
        for name in names:
            category, _, tool = name.partition("/")
            places = self._places.get((category_folder(category).lower(), _plain(tool)))
            if not (places := places or self._places.get((None, _plain(name)))):
                raise InputError(f"the excluded tool {name[:80]!r} is not in the corpus")
            found.update(places)
        return sorted(found)


def _plain(tool: str) -> str:
    return standardize(tool) or tool


@dataclass(frozen=True, slots=True)
class Corpus:
    """The APIs that a retriever may offer, each with its binding. `folder` holds the saved indexes."""

    documents: Sequence[Document]
    options: RetrieverPlan
    folder: str | None

    @property
    def bindings(self) -> list[Binding]:
        return [document.binding for document in self.documents if document.binding]

    def samples(self) -> dict[tuple[str, ...], Any]:
        """By address, a value with the shape of each API's reply, for a simulator."""
        shapes = ((address_of(*each.key), sample_of(each.raw.get("template_response"))) for each in self.documents)
        return {address: shape for address, shape in shapes if shape}

    def index(self, embed: "Embed | None" = None) -> "Index":
        from engine.retrieval.index import build_index

        return build_index(self.documents, self.options, self.folder, note, embed)
