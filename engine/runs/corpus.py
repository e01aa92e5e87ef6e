"""The corpus of an open-domain run: every API that a retriever may offer, checked and bound on the driver."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.core.errors import InputError
from engine.core.task import Binding
from engine.core.terminal import note
from engine.retrieval.documents import Document
from engine.retrieval.lookup import ToolNames
from engine.retrieval.options import Options, resolve_options
from engine.runs.plan import Plan
from engine.runs.retrieval_settings import RetrievalSettings
from engine.runs.sources import named_bindings, source_checker
from engine.runs.tasks import Resolver
from engine.runs.tool_settings import ToolSettings
from engine.toolbench import schemas
from engine.toolbench.templates import address_of, sample_of
from engine.toolbench.tool_files import ToolDirectory

if TYPE_CHECKING:
    from engine.retrieval.index import Index
    from engine.retrieval.store import Embed


@dataclass(frozen=True, slots=True)
class Corpus:
    """Each document has its binding."""

    documents: Sequence[Document]
    options: Options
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


def plan_corpus(plan: Plan) -> Corpus | None:
    """None unless the run is open-domain. `plan` has had its sources listed."""
    settings = plan.settings
    if not settings.open_domain:
        for name in RetrievalSettings.model_fields.keys() - ToolSettings.model_fields.keys() - {"index_dir"}:
            if getattr(settings, name) != RetrievalSettings.model_fields[name].default:
                raise InputError(f"--{name} needs --corpus: the APIs to retrieve from")
        return None
    if plan.suite:
        raise InputError("--task brings its own tools; leave out --corpus")
    from engine.retrieval.corpus import read_corpus

    documents = read_corpus(settings.corpus, named_bindings(plan), note)
    excluded = set(ToolNames(documents).places(settings.excluded_tools))
    documents = _bound(documents, excluded, plan)
    options = resolve_options(
        settings.retrieval_model_path,
        style=settings.document_text,
        ranking=settings.ranking or ("dense" if plan.compat else None),
        reranker=settings.reranker,
        device=settings.device,
    )
    options = replace(options, lexical_weight=settings.lexical_weight, dense_weight=settings.dense_weight)
    return Corpus(documents, options, settings.index_dir)


def _bound(documents: Sequence[Document], excluded: set[int], plan: Plan) -> list[Document]:
    """Those that can be offered. As in ToolBench, a tool directory limits them to the tools that have a file there."""
    root = plan.settings.tool_root_dir
    directory = ToolDirectory(root) if root else None
    resolver, check = Resolver(plan), source_checker(plan)
    apis, serving, lacking = [], set(), []
    for place, document in enumerate(documents):
        if document.binding:
            continue
        entry = directory.document(document.api) if directory else document.api
        function = resolver.function_for(entry, by_api_name=False)
        serving.add(function and (function.source, function.address))
        if place in excluded:
            continue
        if not (function or (entry.documented and (not directory or _has_files(directory.file_of(entry), plan)))):
            lacking.append(document)
            continue
        binding = resolver.bind(entry, {}, function)
        # Checking a direct call would run every api.py of the directory.
        if binding.source == schemas.SOURCE and not plan.direct:
            check(binding)
        apis.append(replace(document, binding=binding, listed=entry))
    if lacking:
        cause = f"no docs, or lack their tool's files in {root}" if root else "no docs, and no --tool_root_dir is given"
        note(f"{len(lacking):,} API(s) are left out, which have {cause}; one is {' / '.join(lacking[0].key)[:200]}")
    own = [
        document
        for place, document in enumerate(documents)
        if document.binding
        and place not in excluded
        and (document.binding.source, document.binding.address) not in serving
    ]
    if not (apis or own):
        raise InputError("no API of the corpus is left to offer")
    return [*apis, *own]


def _has_files(tool_file: Path, plan: Plan) -> bool:
    return tool_file.is_file() and (plan.offline or not plan.direct or (tool_file.with_suffix("") / "api.py").is_file())
