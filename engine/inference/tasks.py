"""Turn queries and a suite's cases into tasks: find every tool that each names, and give the tools unique names."""

import difflib
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from engine.core.chat import read_schemas
from engine.core.errors import InputError, ToolgroveError, one_line, prefixed
from engine.core.task import Task
from engine.core.tools import CALLER, FINISH, Binding, Effect, ToolSpec
from engine.core.trajectory import Node
from engine.inference.plan import Plan, Settings
from engine.inference.sources import CASE_SOURCE, named_bindings, plan_tools
from engine.tasks.scoring import read_state
from engine.tasks.suite import Case, Suite, load_suite
from engine.toolbench.queries import ApiEntry, Query, ToolDirectory, check_id, identifier, read_queries, standardize
from engine.toolbench.schemas import bind_api, overview
from engine.tools import python
from engine.tools.function import invoke
from engine.tools.tool import close_tool
from engine.tools.toolbox import Toolbox
from engine.tools.toolset import Instance, Toolset, is_tool

_NAMES_SHOWN = 8
_PLAYED = "schema"
_FINISH = {FINISH: None}


def resolve_tasks(queries: Iterable[Query], plan: Plan, source: str) -> list[Task]:
    """`source` names the query file in messages."""
    resolver, tasks = Resolver(plan), []
    for query in queries:
        with prefixed(f"{source}: query {query.query_id}"):
            tasks.append(resolver.task(query))
    return tasks


def unknown_tool(name: str, names: Collection[str]) -> str:
    close = names if len(names) <= _NAMES_SHOWN else difflib.get_close_matches(name, names, _NAMES_SHOWN, 0)
    return f"no tool is named {name}; the sources give {', '.join(close) or 'none'}" + ", …" * (len(close) < len(names))


def chosen_tools(
    wanted: Iterable[str | dict[str, Any] | ToolSpec],
    named: Mapping[str, Binding],
    plan: Plan,
    known: dict[str, Binding],
) -> list[Binding]:
    """A name picks one of the `named` tools. A schema describes the tool of its name anew, or one that nothing runs.

    In a replay or a simulation, such a tool gets its replies as any remote one does. `known` keeps one copy of each.
    """
    found: dict[str, Binding] = {}
    for number, each in enumerate(wanted, 1):
        if isinstance(each, str):
            if each not in named:
                raise InputError(unknown_tool(each, named))
            found[each] = named[each]
            continue
        try:
            spec = each if isinstance(each, ToolSpec) else read_schemas([each])[0]
        except ValueError as error:
            raise InputError(f"tools: {str(error).replace('function 1:', f'function {number}:')}") from None
        if spec.name in found:
            raise InputError(f"tools: two of them are named {spec.name}")
        if tool := named.get(spec.name):
            binding = replace(tool, spec=replace(spec, effect=tool.spec.effect))
        else:
            binding = Binding(replace(spec, effect=Effect.READ), _PLAYED if plan.offline else CALLER, (spec.name,))
        found[spec.name] = known.setdefault(repr(binding), binding)
    return list(found.values())


def _checked(task: Task, *, retrieved: bool = False) -> Task:
    """A task whose tools are `retrieved` does not have them yet."""
    conversation, names = task.conversation, [binding.spec.name for binding in task.bindings]
    if unknown := conversation.withheld.difference(names):
        raise InputError(f"turns: {unknown_tool(min(unknown), names)}")
    if not retrieved and (unknown := {call.name for call in task.expected_calls or ()}.difference(names)):
        raise InputError(f"expected_calls: {unknown_tool(min(unknown), names)}")
    if conversation.goes_on and (unrun := [each.spec.name for each in task.bindings if each.source == CALLER]):
        raise InputError(
            f"nothing can run {unrun[0]}, so the conversation cannot go on; give its tool, or use --simulate"
        )
    return task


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
        wanted = self._named if query.tools is None and not query.api_list else query.tools or ()
        bindings = {b.spec.name: b for b in chosen_tools(wanted, self._named, self._plan, self._known)}
        listed = {(e.category_name, e.tool_name, e.api_name): e for e in query.api_list or ()}
        entries = [self._directory.document(e) if self._directory else e for e in listed.values()]
        for entry in entries:
            binding = self.bind(entry, bindings, self.function_for(entry))
            bindings[binding.spec.name] = binding
        if not bindings and query.tools is None:
            raise InputError("it has no api_list, and no --tools are given, nor a --corpus to retrieve from")
        text = self._intern(overview(entries, compat=self._plan.compat))
        task = Task(
            query.query_id,
            query.query,
            tuple(bindings.values()),
            text,
            query.expected,
            exact=query.exact,
            conversation=query.conversation(),
            setup=query.setup or {},
            expected_calls=query.expected_calls,
        )
        return _checked(task, retrieved=self._plan.settings.open_domain)

    def everything(self, entries: Iterable[ApiEntry]) -> list[Binding]:
        """Every tool that has a name of its own, and then these APIs."""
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


def suite_tasks(plan: Plan, beside: Sequence[Binding] = ()) -> list[Task]:
    """Each case is offered the tools of its environment and those `beside` them, or those of them that it names."""
    assert plan.suite
    settings, suite = plan.settings, load_suite(plan.suite)
    drawing = settings.task_split, settings.task_seed
    count = settings.task_cases and min(settings.task_cases, settings.limit or settings.task_cases)
    cases = [suite.ask(settings.question, *drawing)] if settings.question else suite.cases(count, *drawing)
    known: dict[str, Binding] = {}
    tasks = []
    for case in cases[: settings.limit]:
        tools = _case_tools(suite, case, plan, beside, known)
        with prefixed(f"--task: case {case.id}"):
            try:
                check_id(case.id)
            except ValueError as error:
                raise InputError(str(error)) from None
            task = Task(case.id, case.question, tools, case=case, conversation=case.dialogue().conversation())
            tasks.append(_in_suite(task, suite, plan, known))
    return tasks


def tasks_in_suite(queries: Iterable[Query], plan: Plan, source: str) -> list[Task]:
    """Each query becomes a case of the suite. One without a `setup` takes that of the suite's first case."""
    assert plan.suite
    suite, beside, tasks = load_suite(plan.suite), named_bindings(plan), []
    (first,) = suite.cases(1, plan.settings.task_split, plan.settings.task_seed)
    known: dict[str, Binding] = {}
    for query in queries:
        with prefixed(f"{source}: query {query.query_id}"):
            if query.api_list:
                raise InputError("it has an api_list, and with --task a query has the suite's tools")
            setup = first.setup if query.setup is None else query.setup
            case = Case(
                query.query, query.expected, setup=setup, id=query.query_id, exact=query.exact, tools=query.tools
            )
            task = Task(
                case.id,
                case.question,
                _case_tools(suite, case, plan, beside, known),
                case=case,
                exact=case.exact,
                conversation=query.conversation(),
                expected_calls=query.expected_calls,
            )
            tasks.append(_in_suite(task, suite, plan, known))
    return tasks


def _case_tools(
    suite: Suite, case: Case, plan: Plan, beside: Sequence[Binding], known: dict[str, Binding]
) -> tuple[Binding, ...]:
    instance = Instance(_environment(suite, case))
    own = [known.setdefault(repr(binding), binding) for binding in instance.bindings(CASE_SOURCE, plan.overrides)]
    for tool in filter(is_tool, instance.items):
        close_tool(tool)
    if twice := instance.actions.keys() & {binding.spec.name for binding in beside}:
        raise InputError(f"--task: the suite and another source both offer {min(twice)}")
    return (*own, *beside)


def _in_suite(task: Task, suite: Suite, plan: Plan, known: dict[str, Binding]) -> Task:
    """With only the tools that its case names, and the service that those use."""
    tools = task.bindings
    if task.case.tools is not None:
        tools = tuple(chosen_tools(task.case.tools, {each.spec.name: each for each in tools}, plan, known))
    return _checked(replace(task, bindings=tools, service=suite.service_of(task.case, (each.spec for each in tools))))


def _environment(suite: Suite, case: Case) -> list[Any]:
    if not suite.environment:
        return []
    try:
        made = suite.environment(case)
    except ToolgroveError:
        raise
    except Exception as error:
        raise InputError(f"--task: making the environment of case {case.id} failed: {one_line(error)}") from None
    return list(made) if isinstance(made, list | tuple) else [made]


class CaseTools:
    """The source of one case's tools. They are all one toolset, so the toolbox makes every call itself."""

    def __init__(self, suite: Suite, task: Task) -> None:
        effects = {binding.spec.name: binding.spec.effect for binding in task.bindings if binding.source == CASE_SOURCE}
        self._toolset = Toolset(partial(_environment, suite, task.case), effects)

    def toolset(self, address: tuple[str, ...]) -> Toolset:
        return self._toolset

    def host(self, address: tuple[str, ...]) -> str:
        return address[0]

    async def final_state(self, toolbox: Toolbox, node: Node) -> Any:
        """What the environment's `read_state` gives after the path to `node`."""
        instance = await toolbox.instance(self._toolset, node.state(), CASE_SOURCE)
        return await invoke(read_state, {"environment": instance.items[0]}) if instance.items else None


def list_tools(settings: Settings) -> tuple[Plan, list[Binding]]:
    """Python, OpenAPI and MCP tools, ToolBench APIs, and those of a suite's first case, each under a unique name.

    The APIs are those that the query file lists, or without one the whole tool directory. The plan can call them.
    """
    plan = plan_tools(settings.model_copy(update={"limit": 1}))
    bindings = Resolver(plan).everything(_apis(plan.settings))
    return plan, list(suite_tasks(plan, bindings)[0].bindings) if plan.suite else bindings


def _apis(settings: Settings) -> list[ApiEntry]:
    directory = ToolDirectory(settings.tool_root_dir) if settings.tool_root_dir else None
    if not settings.input_query_file:
        return list(directory.entries()) if directory else []
    entries = (entry for query in read_queries(settings.input_query_file) for entry in query.api_list or ())
    distinct = {(entry.category_name, entry.tool_name, entry.api_name): entry for entry in entries}
    return [directory.document(entry) if directory else entry for entry in distinct.values()]
