"""Resolve queries into tasks: find every tool that a query names, and give each a unique name."""

import difflib
from collections import ChainMap
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cache
from typing import Any

from engine.core.errors import InputError
from engine.core.task import Binding, Task
from engine.core.tools import FINISH
from engine.runs.plan import Plan
from engine.runs.sources import named_bindings
from engine.toolbench.names import identifier, standardize
from engine.toolbench.queries import ApiEntry, Query
from engine.toolbench.schemas import bind_api, overview
from engine.toolbench.tool_files import ToolDirectory
from engine.tools import python

_NAMES_SHOWN = 8
_FINISH = {FINISH: None}


def resolve_tasks(queries: Iterable[Query], plan: Plan, source: str) -> list[Task]:
    """`source` names the query file in messages."""
    resolver = Resolver(plan)
    tasks = []
    for query in queries:
        try:
            tasks.append(resolver.task(query))
        except InputError as error:
            raise InputError(f"{source}: query {query.query_id}: {error}") from None
    return tasks


def unknown_tool(name: str, names: Collection[str]) -> str:
    close = names if len(names) <= _NAMES_SHOWN else difflib.get_close_matches(name, names, _NAMES_SHOWN, 0)
    return f"no tool is named {name}; the sources give {', '.join(close) or 'none'}" + ", …" * (len(close) < len(names))


def bind_entries(entries: Iterable[ApiEntry], plan: Plan) -> list[Binding]:
    """Every tool that has a name of its own, and then these APIs."""
    return Resolver(plan).everything(entries)


class Resolver:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        root = plan.settings.tool_root_dir
        self._directory = ToolDirectory(root) if root else None
        self._overrides = plan.overrides
        self._named = {binding.spec.name: binding for binding in named_bindings(plan)}
        self._python = {name: binding for name, binding in self._named.items() if binding.source == python.SOURCE}
        self._known: dict[str, Binding] = {}
        self._intern = cache(lambda text: text)

    def task(self, query: Query) -> Task:
        """A query gets its `api_list` and its `tools`; with neither, it gets every tool that has a name of its own.

        In an open-domain run it gets only its `tools` here, and the rest when its search starts.
        """
        if self._plan.settings.open_domain:
            query = query.model_copy(update={"api_list": None, "tools": query.tools or []})
        bindings: dict[str, Binding] = {}
        for name in self._named if query.tools is None and not query.api_list else query.tools or ():
            if name not in self._named:
                raise InputError(unknown_tool(name, self._named))
            bindings[name] = self._named[name]
        listed = {(e.category_name, e.tool_name, e.api_name): e for e in query.api_list or ()}
        entries = [self._directory.document(e) if self._directory else e for e in listed.values()]
        for entry in entries:
            binding = self.bind(entry, bindings, self.function_for(entry))
            bindings[binding.spec.name] = binding
        if not bindings and query.tools is None:
            raise InputError("it has no api_list, and no --tools are given, nor a --corpus to retrieve from")
        text = self._intern(overview(entries, compat=self._plan.compat))
        return Task(query.query_id, query.query, tuple(bindings.values()), text, query.expected, exact=query.exact)

    def everything(self, entries: Iterable[ApiEntry]) -> list[Binding]:
        bindings = dict(self._named)
        for entry in entries:
            binding = self.bind(entry, bindings, self.function_for(entry))
            if binding.source != python.SOURCE:
                bindings[binding.spec.name] = binding
        return list(bindings.values())

    def function_for(self, entry: ApiEntry, *, by_api_name: bool = True) -> Binding | None:
        """The Python function that serves an API: one named `<api>_for_<tool>`, or else `<api>`."""
        api = identifier(entry.api_name)
        function = self._python.get(f"{api}_for_{standardize(entry.tool_name)}")
        return function or (self._python.get(api) if by_api_name else None)

    def bind(self, entry: ApiEntry, taken: dict[str, Any], function: Binding | None) -> Binding:
        """A `function` that serves the API can document it too."""
        if not entry.documented and function is None:
            where = (
                f"{self._directory.file_of(entry)} does not exist or does not list it"
                if self._directory
                else "no --tool_root_dir is given"
            )
            raise InputError(f"the API {entry.api_name!r} of {entry.tool_name!r} has no inline docs, and {where}")
        binding = bind_api(entry, self._plan.pack, ChainMap(taken, _FINISH), compat=self._plan.compat)
        if function:
            spec = binding.spec if entry.documented else replace(function.spec, name=binding.spec.name)
            binding = replace(function, spec=replace(spec, effect=function.spec.effect), renamed=binding.renamed)
        else:
            binding = self._overrides.remote(binding)
        # Queries share few distinct APIs, so one copy of each keeps a large file small in memory.
        return self._known.setdefault(repr(binding), binding)
