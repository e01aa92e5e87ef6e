"""What `tools serve` needs to build its service, as plain data."""

from dataclasses import dataclass, replace
from typing import Any

from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.core.model import Model
from engine.runs.assembly import settle
from engine.runs.plan import Plan, check_url, model_fields, plan_tools
from engine.runs.settings import Settings
from engine.toolbench.service import ToolService
from engine.toolbench.templates import read_samples
from engine.toolbench.virtual import ApiDocs, VirtualService
from engine.tools.recording.replies import Replies
from engine.tools.recording.store import Recording
from engine.tools.simulation import Simulator


@dataclass(frozen=True, slots=True, kw_only=True)
class VirtualPlan:
    plan: Plan
    recording: Recording
    docs: ApiDocs
    samples: dict[tuple[str, ...], Any]
    simulates: bool
    upstream: str | None
    saves: bool

    def build(self, model: Model | None) -> VirtualService:
        settings = self.plan.settings
        replies = Replies(
            replay=self.recording,
            record=self.recording if self.saves else None,
            simulator=Simulator(model, seed=settings.seed, samples=self.samples) if model else None,
            secrets=self.plan.secrets(),
        )
        key = settings.toolbench_key.get_secret_value() if settings.toolbench_key else ""
        upstream = None
        if self.upstream:
            upstream = ToolService(
                self.upstream, key, strip="truncate", compat=False, max_bytes=settings.max_reply_bytes
            )
        return VirtualService(
            replies, self.docs, simulates=self.simulates, upstream=upstream, timeout=settings.tool_timeout
        )


def plan_virtual(
    settings: Settings, location: str, query_files: list[str], *, simulates: bool, upstream: str | None, saves: bool
) -> VirtualPlan:
    """Raises `InputError`."""
    plan = plan_tools(settings)
    if simulates and not (query_files or settings.tool_root_dir):
        raise InputError("--simulate needs the APIs' docs: give --queries, or --tool_root_dir")
    if upstream:
        check_url(upstream, "--upstream")
    docs = ApiDocs(plan.pack, query_files, plan.settings.tool_root_dir)
    if simulates:
        plan = settle(replace(plan, **model_fields(settings)))
    recording = Recording(Folder(location))
    recording.open(create=saves and bool(simulates or upstream))
    return VirtualPlan(
        plan=plan,
        recording=recording,
        docs=docs,
        samples=read_samples(query_files),
        simulates=simulates,
        upstream=upstream,
        saves=saves,
    )
