"""Offer what a retriever finds: before a search, and when the model asks for more on its way."""

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from engine.core.task import Binding, Task
from engine.core.tools import FINISH, Change, Code, Effect, Environment, Observation, ToolSpec
from engine.retrieval.lookup import Hit, Lookup, Retriever
from engine.toolbench.names import unique
from engine.toolbench.schemas import overview

FIND_TOOLS = "find_tools"
_DESCRIPTION = "Look for more functions, if none of the others fits. Those that are found can be called in later steps."
_PARAMETERS = {
    "type": "object",
    "properties": {"need": {"type": "string", "description": "What the function should do, in a few words."}},
    "required": ["need"],
}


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


class Finder:
    """An `Environment` with one more tool, which adds tools to it. They stay for the rest of the search.

    `add` makes a binding callable in `environment`. A lookup does not go through `environment`, so a search that is
    fed its journal looks again, and gets its tools back.
    """

    def __init__(
        self,
        environment: Environment,
        bindings: Sequence[Binding],
        add: Callable[[Binding], None],
        retriever: Retriever,
        *,
        top_k: int,
        lookups: int,
    ) -> None:
        self._environment = environment
        self._bindings = list(bindings)
        self._add = add
        self._retriever = retriever
        self._top_k = top_k
        self._lookups = lookups
        self._name = unique(FIND_TOOLS, {binding.spec.name for binding in bindings})
        self._in_order = asyncio.Lock()
        self.tools = [*environment.tools, ToolSpec(self._name, _DESCRIPTION, _PARAMETERS, Effect.READ)]

    async def call(self, name: str, arguments: dict[str, Any], after: Sequence[Change] = ()) -> Observation:
        if name != self._name:
            return await self._environment.call(name, arguments, after)
        need = arguments.get("need")
        if not (isinstance(need, str) and need.strip()):
            return Observation.failure("need must say what the function should do.", Code.BAD_INPUT)
        async with self._in_order:
            return await self._find(need)

    async def _find(self, need: str) -> Observation:
        if not self._lookups:
            return Observation.failure("No lookup is left. Use the functions that are offered.", Code.BAD_INPUT)
        self._lookups -= 1
        hits = await self._retriever.retrieve(Lookup(need, self._top_k + len(self._bindings)))
        found = list(_new_bindings(hits, self._bindings, {FINISH, self._name}))[: self._top_k]
        for binding in found:
            self._add(binding)
            self._bindings.append(binding)
            self.tools.append(binding.spec)
        names = [binding.spec.name for binding in found]
        return Observation(json.dumps({"error": "", "response": {"new_functions": names}}, ensure_ascii=False))
