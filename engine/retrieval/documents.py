"""One API as the retriever sees it, and the one renderer of its text, for training and for search."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from engine.core.errors import InputError, validated
from engine.core.literals import encodable
from engine.core.task import Binding
from engine.retrieval.options import Style
from engine.toolbench.corpus import RawEntry, document_text
from engine.toolbench.queries import ApiEntry, Parameter

_MAX_RESULT_KEYS = 40
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_JOINERS = re.compile(r"[_/{}\-]+")
_JSON_KEY = re.compile(r'"([^"]{1,80})":')


@dataclass(frozen=True, slots=True)
class Document:
    """`api` is `raw` after checking. `binding` says how to call it; a ToolBench API gets one when a run is planned.

    `listed` is the entry from which the system text describes its tool.
    """

    api: ApiEntry
    raw: RawEntry
    binding: Binding | None = None
    listed: ApiEntry | None = None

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
    title = f"{spaced(api.category_name)}, {spaced(api.tool_name)}: {spaced(api.api_name)}"
    return encodable(f"{title}. {about[:400]} {names[:150]}".strip())
