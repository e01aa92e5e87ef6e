"""All the tools that some settings give, whatever their source."""

from engine.core.task import Binding
from engine.runs.cases import suite_tasks
from engine.runs.plan import Plan, plan_tools
from engine.runs.settings import Settings
from engine.runs.sources import list_sources
from engine.runs.tasks import bind_entries
from engine.toolbench.queries import ApiEntry, read_queries
from engine.toolbench.tool_files import ToolDirectory


def list_tools(settings: Settings) -> tuple[Plan, list[Binding]]:
    """Python, OpenAPI and MCP tools, ToolBench APIs, and those of a suite's first case, each under a unique name.

    The APIs are those that the query file lists, or without one the whole tool directory. The plan can call them.
    """
    plan = list_sources(plan_tools(settings.model_copy(update={"limit": 1})))
    bindings = bind_entries(_apis(plan.settings), plan)
    return plan, list(suite_tasks(plan, bindings)[0].bindings) if plan.suite else bindings


def _apis(settings: Settings) -> list[ApiEntry]:
    directory = ToolDirectory(settings.tool_root_dir) if settings.tool_root_dir else None
    if not settings.input_query_file:
        return list(directory.entries()) if directory else []
    entries = (entry for query in read_queries(settings.input_query_file) for entry in query.api_list or ())
    distinct = {(entry.category_name, entry.tool_name, entry.api_name): entry for entry in entries}
    return [directory.document(entry) if directory else entry for entry in distinct.values()]
