"""The agent behind the routes: it finds a question's tools and searches, as an episode does, and stores nothing."""

import time
from dataclasses import dataclass, replace

from engine.core.errors import InputError
from engine.core.finish import final_answer
from engine.core.model import Model
from engine.core.task import Task, derive_seed
from engine.core.tools import FINISH, GIVE_ANSWER, Environment, ToolSpec
from engine.formats.pack import Example, ExampleStep, Pack
from engine.retrieval.lookup import Lookup, Retriever
from engine.runs.assembly import build_rules
from engine.runs.cases import CaseTools
from engine.runs.equipment import Equipment
from engine.runs.finding import Finder, offered
from engine.search.budget import Counts
from engine.search.expand import Search
from engine.search.observer import Observer
from engine.search.rules import Rules
from engine.search.strategies import Outcome, solve, strategy_for
from engine.tasks.registry import load_suite
from engine.tools.rates import Pacer
from engine.web.metrics import Metrics
from engine.web.plan import ServicePlan
from engine.web.questions import METHODS, Question, check_method

#: A follow-up such as "and tomorrow?" names no tool, so retrieval also reads so many earlier questions.
_TURNS_RETRIEVED_FOR = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Offer:
    """A question made ready to search. `scores` has the retrieved tools, by name."""

    task: Task
    method: str
    top_k: int
    pack: Pack
    rules: Rules
    scores: dict[str, float]

    @property
    def tools(self) -> list[ToolSpec]:
        return list(self.pack.offer([binding.spec for binding in self.task.bindings], dead_ends=self.rules.dead_ends))


@dataclass(frozen=True, slots=True)
class Result:
    outcome: Outcome
    answer: str | None
    counts: Counts
    seconds: float


class Agent:
    def __init__(
        self, planned: ServicePlan, model: Model, retriever: Retriever | None, pacer: Pacer, metrics: Metrics
    ) -> None:
        plan = self._plan = planned.plan
        self.retriever = retriever
        self.top_k = plan.settings.retrieved_api_nums
        self.methods = list(dict.fromkeys([plan.settings.method, *METHODS]))
        self.examples = [planned.template.query] if plan.suite else []
        self._template = planned.template
        self._model = model
        self._metrics = metrics
        self._tools = Equipment(plan, model, pacer)
        self._suite = load_suite(plan.suite) if plan.suite else None
        self._rules = build_rules(plan)

    def check(self, question: Question) -> None:
        """Raises `InputError` for what goes past a limit."""
        if question.method not in (None, *self.methods):
            check_method(str(question.method))
        if (question.max_depth or 0) > self._rules.budget.depth:
            raise InputError(f"max_depth: this service allows at most {self._rules.budget.depth}")

    async def offer(self, question: Question, max_tokens: int | None = None) -> Offer:
        """The id comes from the first question, so a conversation keeps to one replica and its cache."""
        asked = [*(turn.text for turn in question.history), question.text]
        task = replace(self._template, id=str(derive_seed(asked[0])), query=question.text)
        top_k, scores = question.top_k or self.top_k, {}
        if self.retriever:
            text = "\n".join(asked[::-1][: 1 + _TURNS_RETRIEVED_FOR])
            hits = await self.retriever.retrieve(Lookup(text, top_k))
            task = offered(task, hits, compat=self._plan.compat)
            found = {hit.document.binding.address: hit.score for hit in hits[::-1] if hit.document.binding}
            scores = {binding.spec.name: found[binding.address] for binding in task.bindings}
        own, settings = self._rules, self._plan.settings
        method, pack = question.method or settings.method, _pack_for(question, self._plan.pack)
        rules = replace(
            own,
            dead_ends=strategy_for(method).dead_ends,
            budget=replace(
                own.budget, depth=question.max_depth or own.budget.depth, model_calls=settings.max_query_count
            ),
            max_tokens=min(max_tokens or own.max_tokens, own.max_tokens),
            **question.model_dump(include={"seed", "temperature"}, exclude_none=True),
        )
        return Offer(task=task, method=method, top_k=top_k, pack=pack, rules=rules, scores=scores)

    async def solve(self, offer: Offer, observer: Observer) -> Result:
        started, stop = time.monotonic(), "cancelled"
        toolbox = self._tools.toolbox(offer.task, CaseTools(self._suite, offer.task) if self._suite else None)
        environment: Environment = toolbox
        if self.retriever and (lookups := self._plan.settings.tool_lookups):
            limits = {"top_k": offer.top_k, "lookups": lookups}
            environment = Finder(toolbox, offer.task.bindings, toolbox.add, self.retriever, **limits)
        search = Search(offer.task, self._model, environment, offer.pack, offer.rules, observer)
        try:
            outcome = await solve(search, strategy_for(offer.method))
            stop = outcome.stop
        except Exception:
            stop = "failed"
            raise
        finally:
            seconds = time.monotonic() - started
            self._metrics.searched(stop, search.meter.counts, seconds)
            await toolbox.aclose()
        reply = outcome.answer.reply if outcome.answer else None
        return Result(outcome, final_answer(reply.calls[-1]) if reply else None, search.meter.counts, seconds)

    async def aclose(self) -> None:
        await self._tools.aclose()


def _pack_for(question: Question, pack: Pack) -> Pack:
    """Earlier turns become worked examples: every format can show those, and they are the first to go on overflow."""
    answers = ({"return_type": GIVE_ANSWER, "final_answer": turn.answer} for turn in question.history)
    earlier = [
        Example(query=turn.text, steps=[ExampleStep(name=FINISH, arguments=dict(answer))])
        for turn, answer in zip(question.history, answers, strict=True)
    ]
    system = "\n".join(filter(None, [pack.system, question.instructions.replace("$", "$$")]))
    return pack.model_copy(update={"system": system, "examples": [*pack.examples, *earlier]})
