"""The `Retriever` protocol: a question goes in, and the best APIs come out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from engine.core.errors import InputError
from engine.retrieval.documents import Document
from engine.toolbench.names import category_folder, standardize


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
