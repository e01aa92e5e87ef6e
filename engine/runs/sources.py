"""Turn a plan into tool sources: list them on the driver, and build them where the searches run."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.core.loops import run_to_end
from engine.core.secrets import without_keys
from engine.core.task import Binding
from engine.runs.plan import Plan, check_url
from engine.toolbench import schemas
from engine.toolbench.direct import DirectApis
from engine.toolbench.service import ToolService
from engine.tools import python
from engine.tools.listing import Listing
from engine.tools.recording.store import Recording
from engine.tools.toolbox import Source

OPENAPI, MCP = "openapi", "mcp"


def list_sources(plan: Plan) -> Plan:
    """Add the tools of OpenAPI services and MCP servers. With `replay` they come from the recording."""
    replay = open_recording(plan.settings.replay)
    listings: dict[str, Listing] = {}
    taken = {binding.spec.name for binding in _python_bindings(plan)} if _references(plan) else set()
    for source, references in _references(plan).items():
        if replay:
            listings[source] = Listing(tuple(replay.tools(source, references)), _unreachable, ())
        else:
            listings[source] = _list(source, references, taken)
        taken |= {binding.spec.name for binding in listings[source].bindings}
    return replace(plan, listings=listings)


def _references(plan: Plan) -> dict[str, list[str]]:
    given = {OPENAPI: plan.settings.openapi, MCP: plan.settings.mcp}
    return {source: references for source, references in given.items() if references}


def _list(source: str, references: Sequence[str], taken: Iterable[str]) -> Listing:
    """The MCP SDK takes a second to import."""
    if source == MCP:
        from engine.tools.mcp.listing import list_mcp

        return list_mcp(references, taken)
    from engine.tools.openapi.listing import list_openapi

    return list_openapi(references, taken)


def _unreachable(max_bytes: int) -> Source:
    raise InputError("--replay makes no live call")


def named_bindings(plan: Plan) -> list[Binding]:
    """The tools that a query can ask for by name: Python, OpenAPI and MCP."""
    overrides = plan.overrides
    listed = [overrides.remote(binding) for listing in plan.listings.values() for binding in listing.bindings]
    return [*_python_bindings(plan), *listed]


def _python_bindings(plan: Plan) -> list[Binding]:
    tools = build_python_tools(plan)
    run_to_end(tools.aclose())
    return tools.bindings


def open_recording(location: str | None) -> Recording | None:
    if not location:
        return None
    recording = Recording(Folder(location))
    recording.open()
    return recording


def tool_servers(plan: Plan) -> dict[str, str]:
    """Where each server is that the run may really call, without its keys."""
    if plan.offline:
        return {}
    places = {f"{source} {name}": at for source, each in plan.listings.items() for name, at in each.places.items()}
    url = None if plan.direct else plan.settings.service_url
    return places | ({"the tool service": without_keys(url).rstrip("/")} if url else {})


def start_recording(plan: Plan) -> None:
    """Make the folder of `record`, and keep the listed tools there, so that a replay needs no server."""
    if plan.settings.record:
        recording = Recording(Folder(plan.settings.record))
        recording.open(create=True)
        for name, place in tool_servers(plan).items():
            recording.check_server(name, place, moved="tool_servers" in plan.settings.unchanged)
        for source, references in _references(plan).items():
            recording.save_tools(source, references, plan.listings[source].bindings)


def build_python_tools(plan: Plan) -> python.PythonTools:
    return python.PythonTools(plan.tools, plan.overrides)


def build_direct_apis(plan: Plan) -> DirectApis:
    settings = plan.settings
    if not settings.tool_root_dir:
        raise InputError("--use_rapidapi_key and --api_customization need --tool_root_dir, for each tool's api.py")
    keyed = settings.use_rapidapi_key and not settings.api_customization
    if keyed and not settings.rapidapi_key:
        raise InputError("--use_rapidapi_key needs --rapidapi_key or RAPIDAPI_KEY")
    return DirectApis(
        settings.tool_root_dir,
        rapidapi_key=settings.rapidapi_key.get_secret_value() if keyed and settings.rapidapi_key else None,
        compression=settings.observ_compress_method,
        schema_root=settings.response_schema_dir,
        compat=plan.compat,
    )


class Unserved(InputError):
    """No source is set up for a tool."""


def source_checker(plan: Plan) -> Callable[[Binding], None]:
    """Check the settings of the ToolBench routes. The result raises `InputError` for a tool that nothing can run."""
    settings = plan.settings
    direct = build_direct_apis(plan) if plan.direct and not plan.offline else None
    if direct and settings.observ_compress_method != "truncate" and not settings.response_schema_dir:
        raise InputError(f"--observ_compress_method {settings.observ_compress_method} needs --response_schema_dir")
    if settings.response_schema_dir and not os.path.isdir(settings.response_schema_dir):
        raise InputError(f"{settings.response_schema_dir}: no such folder")
    if settings.service_url:
        check_url(settings.service_url, "SERVICE_URL")

    def check(binding: Binding) -> None:
        if binding.source != schemas.SOURCE or plan.offline:
            return
        if direct:
            direct.find(binding.address)
        elif not settings.service_url:
            raise Unserved(f"nothing can run {binding.spec.name}; set SERVICE_URL to a tool service, or use --simulate")

    return check


def build_sources(plan: Plan) -> dict[str, Source]:
    """Those that are really called: none in a replay, and only Python tools in a simulation."""
    settings = plan.settings
    sources: dict[str, Source] = {} if settings.replay else {python.SOURCE: build_python_tools(plan)}
    if plan.offline:
        return sources
    sources |= {name: listing.build(max_bytes=settings.max_reply_bytes) for name, listing in plan.listings.items()}
    if plan.direct:
        sources[schemas.SOURCE] = build_direct_apis(plan)
    elif settings.service_url:
        key = settings.toolbench_key.get_secret_value() if settings.toolbench_key else ""
        sources[schemas.SOURCE] = ToolService(
            settings.service_url,
            key,
            strip=settings.observ_compress_method,
            compat=plan.compat,
            max_bytes=settings.max_reply_bytes,
        )
    return sources
