"""What the searches of one process share in order to call tools."""

from collections.abc import Iterable

from engine.core.model import Model, close
from engine.core.secrets import LONG_SECRET
from engine.core.task import Binding, Task
from engine.core.tools import Effect
from engine.runs import cases
from engine.runs.assembly import build_model
from engine.runs.plan import Plan
from engine.runs.sources import build_sources, open_recording
from engine.tools.rates import Pacer, RateLimits
from engine.tools.recording.replies import Replies
from engine.tools.sharing import SharedReads
from engine.tools.simulation import Simulator
from engine.tools.toolbox import Copied, Source, Toolbox


class Equipment:
    """`model` plays the tools in a simulation, unless the plan names another."""

    def __init__(self, plan: Plan, model: Model | None = None, pacer: Pacer | None = None) -> None:
        settings = self._settings = plan.settings
        self.sources = build_sources(plan)
        # A model's placeholder key, such as `none`, must not blank that word out of what the tools say.
        of_model = {key for credential in plan.credentials for key in credential.secrets()}
        of_model |= {settings.openai_key.get_secret_value()} if settings.openai_key else set()
        self._secrets = [key for key in plan.secrets() if len(key) >= LONG_SECRET or key not in of_model]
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
                secrets=self._secrets,
            )

    def toolbox(self, task: Task, case: cases.CaseTools | None = None) -> Toolbox:
        """The caller closes it."""
        sources: dict[str, Source | Copied] = dict(self.sources)
        if case and not self._settings.replay:
            sources[cases.SOURCE] = case
        return Toolbox(
            task.bindings,
            sources,
            timeout=self._settings.tool_timeout,
            max_bytes=self._settings.max_reply_bytes,
            secrets=self._secrets,
            rates=self._rates,
            reads=self._reads,
            tape=self._replies.tape(f"{task.id}\n{task.query}") if self._replies else None,
            setting=[repr(task.case.setup)] if task.case else (),
        )

    def irreversible(self, bindings: Iterable[Binding]) -> set[str]:
        """The names of the tools whose calls really happen, and cannot be undone."""
        live = set() if self._settings.replay else {*self.sources, cases.SOURCE}
        return {b.spec.name for b in bindings if b.spec.effect == Effect.IRREVERSIBLE and b.source in live}

    async def aclose(self) -> None:
        for resource in (*self.sources.values(), self._own_model):
            await close(resource)
