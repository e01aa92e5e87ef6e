"""The agent behind the routes: what a request may ask of it, and all that is settled before the service listens."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from engine.core.chat import MAX_QUERY_CHARACTERS
from engine.core.errors import InputError
from engine.core.model import Call, Message, assistant
from engine.core.task import MAX_TURNS, Conversation, Task
from engine.core.tools import Binding, derive_seed
from engine.core.trajectory import Trajectory
from engine.execution import Services
from engine.formats.pack import Pack
from engine.inference.episode import Agent, Episode
from engine.inference.open_domain import plan_corpus
from engine.inference.plan import Plan, Settings
from engine.inference.sources import named_bindings, plan_tools, start_recording
from engine.inference.tasks import suite_tasks
from engine.models.plan import model_name
from engine.retrieval.lookup import Corpus
from engine.search.expand import Observer
from engine.search.strategies import BestFirst, DepthFirst, strategy_for
from engine.web.metrics import Metrics
from engine.web.options import ServeOptions

MAX_TEXT = 32_000
MAX_TOP_K = 50
MAX_WIDTH = 8
MAX_ATTEMPTS = 16
MAX_STEPS = 200
MAX_LISTED = 200
METHODS = ("DFS_woFilter_w2", "DFS_woFilter_w3", "DFS_w2", "CoT@1", "CoT@3")
Text = Annotated[str, Field(min_length=1, max_length=MAX_TEXT, pattern=r"\S")]
TopK = Annotated[int, Field(ge=1, le=MAX_TOP_K)]
Seed = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)]
#: Without a limit, a search would wait for ever on a model that does not come back.
MAX_SECONDS = 600.0
#: A follow-up such as "and tomorrow?" names no tool, so retrieval also reads so many earlier questions.
_TURNS_RETRIEVED_FOR = 2


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class PastCall(Strict):
    """As in a step of the tree."""

    name: str = Field(min_length=1, max_length=MAX_TEXT)
    arguments: str = Field("{}", max_length=MAX_QUERY_CHARACTERS)
    observation: str = Field(max_length=MAX_QUERY_CHARACTERS)


class PastTurn(Strict):
    text: Text
    steps: tuple[PastCall, ...] = Field((), max_length=MAX_STEPS, description="The calls that led to the answer")
    answer: str = Field(max_length=MAX_QUERY_CHARACTERS)


class Choices(Strict):
    """Whatever is left out is as the service was started."""

    top_k: TopK | None = Field(None, description="How many tools to retrieve")
    method: str | None = Field(
        None,
        max_length=64,
        description=f"CoT@<n> or Vote@<n>, n up to {MAX_ATTEMPTS}; DFS_woFilter_w<k> or DFS_w<k>, k up to {MAX_WIDTH}",
        examples=list(METHODS),
    )
    max_depth: int | None = Field(None, ge=1, description="At most the service's own; a thought counts 1, a call 2")
    seed: Seed | None = None
    temperature: float | None = Field(None, ge=0, le=2)


class Question(Choices):
    text: Text = Field(description="The task", examples=["How much is a ladder?"])
    history: tuple[PastTurn, ...] = Field((), max_length=MAX_TURNS, description="Earlier turns, oldest first")
    instructions: str = Field("", max_length=MAX_TEXT, description="Added to the system text")


def check_method(method: str) -> None:
    try:
        strategy = strategy_for(method)
    except ValueError:
        strategy = None
    if isinstance(strategy, BestFirst | None) or (
        strategy.width > MAX_WIDTH if isinstance(strategy, DepthFirst) else strategy.attempts > MAX_ATTEMPTS
    ):
        raise InputError(
            f"method: expected CoT@<n> or Vote@<n> with n from 1 to {MAX_ATTEMPTS}, "
            f"or DFS_woFilter_w<k> or DFS_w<k> with k from 1 to {MAX_WIDTH}"
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class ServicePlan:
    """`template` holds the tools that every question gets, and a suite's first case.

    `listed` are the first of the `tool_count` tools that are offered, or retrieved from.
    """

    plan: Plan
    options: ServeOptions
    model_name: str
    template: Task
    listed: tuple[Binding, ...]
    tool_count: int


def plan_service(settings: Settings, options: ServeOptions) -> tuple[ServicePlan, Corpus | None]:
    """The corpus is for the retriever alone. Raises `InputError`."""
    changed = {"limit": 1, "question": None, "max_seconds": settings.max_seconds or MAX_SECONDS}
    if settings.sees_check:
        raise InputError("a served question has no check for --guide to see")
    plan = plan_tools(settings.model_copy(update=changed))
    corpus = plan_corpus(plan)
    named = [] if corpus else named_bindings(plan)
    template = suite_tasks(plan, named)[0] if plan.suite else Task("", "", tuple(named))
    if settings.tool_root_dir and not corpus:
        raise InputError("--tool_root_dir is too much to offer at once; name it with --corpus too")
    bindings = (corpus or template).bindings
    plan.overrides.check(binding.spec.name for binding in bindings)
    plan = plan.with_model().with_simulator(corpus)
    start_recording(plan)
    name = options.model_name or model_name(plan.model)
    listed, total = tuple(bindings[:MAX_LISTED]), len(bindings)
    return ServicePlan(
        plan=plan, options=options, model_name=name, template=template, listed=listed, tool_count=total
    ), corpus


class ServedAgent(Agent):
    """Makes each question an episode, which is neither stored nor scored."""

    def __init__(self, planned: ServicePlan, services: Services, metrics: Metrics) -> None:
        super().__init__(planned.plan, services)
        self.top_k = self.plan.settings.retrieved_api_nums
        self.methods = list(dict.fromkeys([self.plan.settings.method_name, *METHODS]))
        self.examples = planned.options.sample_questions or ([planned.template.query] if self.suite else [])
        self.listed, self.tool_count = planned.listed, planned.tool_count
        self._template, self._metrics = planned.template, metrics

    def check(self, question: Question) -> None:
        """Raises `InputError` for what goes past a limit."""
        if question.method not in (None, *self.methods):
            check_method(str(question.method))
        if (question.max_depth or 0) > self.rules.budget.depth:
            raise InputError(f"max_depth: this service allows at most {self.rules.budget.depth}")

    async def begin(self, question: Question, max_tokens: int | None = None) -> Episode:
        """The task's id comes from the first question, so a conversation keeps to one replica and its cache."""
        asked, own = [*(turn.text for turn in question.history), question.text], self.rules
        system = "\n".join(filter(None, (self._template.conversation.system, question.instructions)))
        conversation = Conversation(system, tuple(_messages_in(question.history, self.plan.pack)))
        task = replace(self._template, id=str(derive_seed(asked[0])), query=question.text, conversation=conversation)
        episode = self.episode(task)
        if question.method and question.method != episode.method:
            episode.method, episode.strategy = question.method, strategy_for(question.method)
        episode.top_k = question.top_k or self.top_k
        depth, model_calls = question.max_depth or own.budget.depth, self.plan.settings.max_query_count
        episode.rules = replace(
            own,
            dead_ends=getattr(episode.strategy, "dead_ends", True),
            budget=replace(own.budget, depth=depth, model_calls=model_calls),
            max_tokens=min(max_tokens or own.max_tokens, own.max_tokens),
            **question.model_dump(include={"seed", "temperature"}, exclude_none=True),
        )
        await episode.retrieve("\n".join(asked[::-1][: 1 + _TURNS_RETRIEVED_FOR]))
        return episode

    async def run(self, episode: Episode, observer: Observer | None = None) -> Trajectory:
        started, stop = time.monotonic(), "cancelled"
        try:
            trajectory = await episode.run(observer, scored=False)
            stop = str(trajectory.stop)
            return trajectory
        except Exception:
            stop = "failed"
            raise
        finally:
            self._metrics.searched(stop, episode.meter.counts, time.monotonic() - started)


def _messages_in(history: Sequence[PastTurn], pack: Pack) -> Iterator[Message]:
    numbers = count(1)
    for turn in history:
        yield Message("user", turn.text)
        for step in turn.steps:
            yield assistant(None, call := Call(step.name, step.arguments, f"call{next(numbers):05}"))
            yield Message("tool", pack.result(step.observation), answers=call)
        yield assistant(turn.answer)
