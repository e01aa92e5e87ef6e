"""What `tools serve` needs to build its service, as plain data."""

from dataclasses import dataclass, replace

from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.core.model import Model
from engine.inference.plan import Plan, Settings, plan_run
from engine.models.loading import build_model
from engine.models.plan import check_url
from engine.toolbench.schemas import read_samples
from engine.toolbench.service import ToolService
from engine.toolbench.virtual import ApiDocs, VirtualService
from engine.tools.recording import Recording
from engine.tools.replay import Replies, Simulator


@dataclass(frozen=True, slots=True, kw_only=True)
class VirtualPlan:
    plan: Plan
    recording: Recording
    docs: ApiDocs
    upstream: str | None
    saves: bool

    def build(self, model: Model | None = None) -> VirtualService:
        """`model` is the simulator's, if that is deployed elsewhere."""
        settings = self.plan.settings
        model = model or (build_model(self.plan.model) if settings.simulate else None)
        replies = Replies(
            replay=self.recording,
            record=self.recording if self.saves else None,
            simulator=Simulator(model, seed=settings.seed, samples=self.plan.samples) if model else None,
            secrets=self.plan.secrets(),
        )
        key = settings.toolbench_key.get_secret_value() if settings.toolbench_key else ""
        upstream = None
        if self.upstream:
            upstream = ToolService(
                self.upstream, key, strip="truncate", compat=False, max_bytes=settings.max_reply_bytes
            )
        return VirtualService(
            replies, self.docs, simulates=bool(model), upstream=upstream, timeout=settings.tool_timeout
        )


def plan_virtual(
    settings: Settings, location: str, query_files: list[str], upstream: str | None, saves: bool
) -> VirtualPlan:
    """Raises `InputError`."""
    plan = replace(plan_run(settings), samples=read_samples(query_files))
    if settings.simulate and not (query_files or settings.tool_root_dir):
        raise InputError("--simulate needs the APIs' docs: give --queries, or --tool_root_dir")
    if upstream:
        check_url(upstream, "--upstream")
    docs, recording = ApiDocs(plan.pack, query_files, plan.settings.tool_root_dir), Recording(Folder(location))
    plan = plan.with_model() if settings.simulate else plan
    recording.open(create=saves and bool(settings.simulate or upstream))
    return VirtualPlan(plan=plan, recording=recording, docs=docs, upstream=upstream, saves=saves)
