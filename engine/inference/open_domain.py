"""An open-domain run: the corpus of APIs that a retriever may offer, before a search and when the model asks."""

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine.core.errors import InputError
from engine.core.task import Task
from engine.core.terminal import note
from engine.core.tools import FINISH, Binding, Change, Code, Effect, Environment, Observation, ToolSpec
from engine.inference.plan import Plan
from engine.inference.sources import named_bindings, source_checker
from engine.inference.tasks import Resolver
from engine.retrieval.documents import Document
from engine.retrieval.lookup import Corpus, Hit, Lookup, Retriever, ToolNames
from engine.retrieval.settings import IndexSettings, RetrievalSettings, plan_retriever
from engine.toolbench import schemas
from engine.toolbench.queries import ToolDirectory, unique
from engine.toolbench.schemas import overview

FIND_TOOLS = "find_tools"
_DESCRIPTION = "Look for more functions, if none of the others fits. Those that are found can be called in later steps."
_PARAMETERS = {
    "type": "object",
    "properties": {"need": {"type": "string", "description": "What the function should do, in a few words."}},
    "required": ["need"],
}


def plan_corpus(plan: Plan) -> Corpus | None:
    """None unless the run is open-domain. `plan` has had its sources listed."""
    settings = plan.settings
    if not settings.open_domain:
        for name in RetrievalSettings.model_fields.keys() - {"index_dir"}:
            if getattr(settings, name) != RetrievalSettings.model_fields[name].default:
                raise InputError(f"--{settings.names_of(name)[0]} needs --corpus: the APIs to retrieve from")
        return None
    if plan.suite:
        raise InputError("--task brings its own tools; leave out --corpus")
    from engine.retrieval.documents import read_corpus

    documents = read_corpus(settings.corpus, named_bindings(plan), note)
    excluded = set(ToolNames(documents).places(settings.excluded_tools))
    documents = _bound(documents, excluded, plan)
    ranking = settings.ranking or ("dense" if plan.compat else None)
    options = plan_retriever(settings.part(IndexSettings, ranking=ranking), settings.device)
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


def offered(task: Task, hits: Sequence[Hit], *, compat: bool) -> Task:
    """The task with the tools of `hits` after its own."""
    bindings = (*task.bindings, *_new_bindings(hits, task.bindings, {FINISH}))
    entries = (hit.document.listed for hit in hits if hit.document.listed)
    return replace(task, bindings=bindings, overview=overview(entries, compat=compat))


def _new_bindings(hits: Sequence[Hit], known: Sequence[Binding], reserved: Iterable[str]) -> Iterator[Binding]:
    """Those that are not known yet, each under a name of its own."""
    places = {(binding.source, binding.address) for binding in known}
    names = {*reserved, *(binding.spec.name for binding in known)}
    for hit in hits:
        binding = hit.document.binding
        if binding and (binding.source, binding.address) not in places:
            places.add((binding.source, binding.address))
            names.add(name := unique(binding.spec.name, names))
            yield replace(binding, spec=replace(binding.spec, name=name))


@dataclass(eq=False)
class ToolLookup:
    """An `Environment` with one more tool, which adds tools to it. They stay for the rest of the search.

    `add` makes a binding callable in `environment`. A lookup does not go through `environment`, so a search that is
    fed its journal looks again, and gets its tools back.
    """

    environment: Environment
    bindings: list[Binding]
    add: Callable[[Binding], None]
    retriever: Retriever
    top_k: int
    lookups: int

    def __post_init__(self) -> None:
        self._name = unique(FIND_TOOLS, {binding.spec.name for binding in self.bindings})
        self._in_order = asyncio.Lock()
        self.tools = [*self.environment.tools, ToolSpec(self._name, _DESCRIPTION, _PARAMETERS, Effect.READ)]

    async def call(self, name: str, arguments: dict[str, Any], after: Sequence[Change] = ()) -> Observation:
        if name != self._name:
            return await self.environment.call(name, arguments, after)
        need = arguments.get("need")
        if not (isinstance(need, str) and need.strip()):
            return Observation.failure("need must say what the function should do.", Code.BAD_INPUT)
        async with self._in_order:
            return await self._find(need)

    async def _find(self, need: str) -> Observation:
        if not self.lookups:
            return Observation.failure("No lookup is left. Use the functions that are offered.", Code.BAD_INPUT)
        self.lookups -= 1
        hits = await self.retriever.retrieve(Lookup(need, self.top_k + len(self.bindings)))
        found = list(_new_bindings(hits, self.bindings, {FINISH, self._name}))[: self.top_k]
        for binding in found:
            self.add(binding)
            self.bindings.append(binding)
            self.tools.append(binding.spec)
        names = [binding.spec.name for binding in found]
        return Observation(json.dumps({"error": "", "response": {"new_functions": names}}, ensure_ascii=False))
