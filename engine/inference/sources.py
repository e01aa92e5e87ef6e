"""Turn a plan into tool sources: list them on the driver, and build them where the searches run."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from engine.core.concurrency import Pacer, run_to_end
from engine.core.errors import LONG_SECRET, InputError, without_keys
from engine.core.folder import Folder
from engine.core.job_folder import JobFolder
from engine.core.model import Model, close
from engine.core.task import Task
from engine.core.tools import Binding, Effect
from engine.inference.plan import Plan, Settings, plan_run
from engine.models.loading import build_model
from engine.models.plan import check_url
from engine.tasks.suite import load_suite
from engine.toolbench import schemas
from engine.toolbench.direct import DirectApis
from engine.toolbench.service import ToolService
from engine.tools import python
from engine.tools.listing import Listing, list_own_sources
from engine.tools.recording import Recording
from engine.tools.replay import Replies, Simulator
from engine.tools.settings import RateLimits
from engine.tools.toolbox import Copied, SharedReads, Source, Toolbox

#: The source of the tools that a suite makes for one case.
CASE_SOURCE = "task"


def plan_tools(settings: Settings) -> Plan:
    """A plan with the tools of every source listed. With `replay` the lists come from the recording."""
    plan, listings = plan_run(settings), {}
    replay = open_recording(plan.settings.replay)
    taken = {binding.spec.name for binding in _python_bindings(plan)} if _references(plan) else set()
    for source, references in _references(plan).items():
        if replay:
            listings[source] = Listing(tuple(replay.tools(source, references)), _unreachable, ())
        else:
            listings[source] = _list(source, references, taken)
        taken |= {binding.spec.name for binding in listings[source].bindings}
    return replace(plan, listings=listings)


def _references(plan: Plan) -> dict[str, list[str]]:
    given = {"openapi": plan.settings.openapi, "mcp": plan.settings.mcp, "own": plan.settings.sources}
    return {source: references for source, references in given.items() if references}


def _list(source: str, references: Sequence[str], taken: Iterable[str]) -> Listing:
    """The MCP SDK takes a second to import, so only a run that needs it does."""
    if source == "mcp":
        from engine.tools.mcp.source import list_mcp

        return list_mcp(references, taken)
    from engine.tools.openapi.listing import list_openapi

    return (list_openapi if source == "openapi" else list_own_sources)(references, taken)


def _unreachable(max_bytes: int) -> Source:
    raise InputError("--replay makes no live call")


def named_bindings(plan: Plan) -> list[Binding]:
    """The tools that a query can ask for by name: Python, OpenAPI and MCP."""
    overrides = plan.overrides
    listed = [overrides.remote(binding) for listing in plan.listings.values() for binding in listing.bindings]
    return [*_python_bindings(plan), *listed]


def _python_bindings(plan: Plan) -> list[Binding]:
    tools = python.PythonTools(plan.tools, plan.overrides)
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
        recording = Recording(JobFolder(plan.settings.record, "--record"))
        recording.open(create=True)
        for name, place in tool_servers(plan).items():
            recording.check_server(name, place, moved="tool_servers" in plan.settings.unchanged)
        for source, references in _references(plan).items():
            recording.save_tools(source, references, plan.listings[source].bindings)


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
        listing = plan.listings.get(binding.source)
        if listing and not plan.offline and binding.address in listing.uncallable:
            raise InputError(listing.uncallable[binding.address])
        if binding.source != schemas.SOURCE or plan.offline:
            return
        if direct:
            direct.find(binding.address)
        elif not settings.service_url:
            raise InputError(
                f"nothing can run {binding.spec.name}; set SERVICE_URL to a tool service, or use --simulate"
            )

    return check


def build_sources(plan: Plan) -> dict[str, Source]:
    return {name: build() for name, build in _live_sources(plan).items()}


def _live_sources(plan: Plan) -> dict[str, Callable[[], Source]]:
    """How to build those that are really called: none in a replay, and only Python tools in a simulation."""
    settings = plan.settings
    sources: dict[str, Callable[[], Source]] = (
        {} if settings.replay else {python.SOURCE: partial(python.PythonTools, plan.tools, plan.overrides)}
    )
    if plan.offline:
        return sources
    sources |= {name: partial(each.build, max_bytes=settings.max_reply_bytes) for name, each in plan.listings.items()}
    if plan.direct:
        sources[schemas.SOURCE] = partial(build_direct_apis, plan)
    elif settings.service_url:
        key = settings.toolbench_key.get_secret_value() if settings.toolbench_key else ""
        sources[schemas.SOURCE] = partial(
            ToolService,
            settings.service_url,
            key,
            strip=settings.observ_compress_method,
            compat=plan.compat,
            max_bytes=settings.max_reply_bytes,
        )
    return sources


def undone_by_suite(plan: Plan, bindings: Iterable[Binding]) -> set[str]:
    """The names of the tools whose calls a suite's set-up undoes, which are the suite's own."""
    sources = {CASE_SOURCE, *plan.suite_sources} if plan.suite and load_suite(plan.suite).set_up else set()
    return {binding.spec.name for binding in bindings if binding.source in sources}


def unresettable(plan: Plan, bindings: Sequence[Binding]) -> set[str]:
    """The names of the tools whose calls really happen, and are undone by nothing."""
    live = set() if plan.settings.replay else {*_live_sources(plan), CASE_SOURCE}
    names = {each.spec.name for each in bindings if each.spec.effect == Effect.IRREVERSIBLE and each.source in live}
    return names - undone_by_suite(plan, bindings)


class ToolRuntime:
    """What the searches of one process share in order to call tools.

    `model` plays the tools in a simulation, unless the plan names another.
    """

    def __init__(self, plan: Plan, model: Model | None = None, pacer: Pacer | None = None) -> None:
        settings = self._settings = plan.settings
        self.sources = build_sources(plan)
        # A model's placeholder key, such as `none`, must not blank that word out of what the tools say.
        of_model = [key for each in (plan.model, plan.user_model, plan.guide_model) if each for key in each.secrets()]
        self.secrets = [key for key in plan.secrets() if len(key) >= LONG_SECRET or key not in of_model]
        self._rates = RateLimits(settings.rate_limit, pacer)
        self._reads = SharedReads()
        self._own_model = build_model(plan.simulator) if plan.simulator else None
        player = (self._own_model or model) if settings.simulate else None
        self._replies = None
        if settings.record or plan.offline:
            self._replies = Replies(
                # A simulation reads what it has recorded, so that each reply is written once.
                replay=open_recording(settings.replay or (settings.record if settings.simulate else None)),
                record=open_recording(settings.record),
                simulator=Simulator(player, seed=settings.seed, samples=plan.samples) if player else None,
                secrets=self.secrets,
            )

    def toolbox(self, task: Task, case: Copied | None = None) -> Toolbox:
        """The caller closes it."""
        sources: dict[str, Source | Copied] = dict(self.sources)
        if case and not self._settings.replay:
            sources[CASE_SOURCE] = case
        return Toolbox(
            task.bindings,
            sources,
            timeout=self._settings.tool_timeout,
            max_bytes=self._settings.max_reply_bytes,
            secrets=self.secrets,
            rates=self._rates,
            reads=self._reads,
            tape=self._replies.tape(f"{task.id}\n{task.query}") if self._replies else None,
            setting=[repr(task.case.setup)] if task.case else (),
        )

    async def aclose(self) -> None:
        for resource in (*self.sources.values(), self._own_model):
            await close(resource)
