"""A run's settings, and its plan: those settings with every reference resolved, as plain data for a worker."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import InstanceOf, field_validator

from engine.core.errors import InputError, prefixed
from engine.core.options import FILES, SEARCH, TASKS, Options, PathText, free, option
from engine.core.plugins import Reference, require_plugin
from engine.execution import ExecutionSettings
from engine.formats.pack import Pack, load_pack
from engine.models.plan import CHAT, ModelPlan, plan_model
from engine.models.settings import ModelSettings
from engine.retrieval.lookup import Corpus
from engine.retrieval.settings import RetrievalSettings
from engine.search.rules import Budget, Rules
from engine.search.strategies import Chains, Strategy, find_strategy, strategy_for
from engine.tasks.suite import BUILT_IN, MAX_CASES, Suite, find_suite, load_suite, suite_pack
from engine.toolbench.schemas import read_samples
from engine.tools.listing import Listing
from engine.tools.python import portable
from engine.tools.settings import Overrides, ToolSettings

# ToolBench's limits suit its short prompts. A model that was trained on tools gets more room.
_OWN_DEFAULTS = {"single_chain_max_step": 24, "max_observation_length": 8192}
_TOOLBENCH_TEMPERATURE = 0.5


class SuiteSettings(Options):
    task: str | InstanceOf[Suite] | None = free(TASKS, f"a suite to run: {', '.join(BUILT_IN)}, or file.py:name")
    task_split: Literal["train", "test"] = option(TASKS, "test has tools or values that train lacks", "test")
    task_cases: int | None = free(TASKS, "how many cases to draw (default: the suite's size)", ge=1, le=MAX_CASES)
    task_seed: int = option(TASKS, "the seed of the cases", 0)


class SearchSettings(Options):
    method: str = option(SEARCH, "CoT@<n>, DFS_woFilter_w<k> (DFSDT), DFS_w<k> (ranked) or file.py:name", "CoT@1")
    single_chain_max_step: int = option(
        SEARCH, "depth limit: a thought counts 1, a call 2; twice the default in its own protocol", 12, ge=1, le=200
    )
    max_query_count: int = option(SEARCH, "model calls for one query", 200, ge=1, le=100_000)
    max_tool_calls: int | None = option(SEARCH, "tool calls for one query", ge=0)
    max_total_tokens: int | None = option(SEARCH, "prompt and reply tokens for one query", ge=1)
    max_seconds: float | None = option(SEARCH, "time for one query", gt=0)
    logprobs: bool = option(SEARCH, "keep a local model's token ids and log-probabilities in the trajectories", False)

    @field_validator("method")
    @classmethod
    def _known_method(cls, method: str) -> str:
        find_strategy(method)
        return method

    @property
    def method_name(self) -> str:
        """The method as file names hold it. A strategy of the user's goes by the name of its class."""
        return self.method.rpartition(":")[2]


class Settings(ExecutionSettings, RetrievalSettings, ToolSettings, ModelSettings, SearchSettings, SuiteSettings):
    input_query_file: PathText | None = free(FILES, "queries, as JSON or JSON Lines")
    output_answer_file: PathText | None = free(FILES, "the run's folder: a path, or a URI such as s3://…")
    limit: int | None = free(FILES, "run only the first so many queries", ge=1)
    overwrite: bool = free(FILES, "delete the folder's earlier results instead of resuming", False)
    forget_calls: bool = free(
        FILES, "with --overwrite, also delete the journal: its irreversible calls are made again", False
    )
    question: str | None = free(TASKS, "run this one question, with the tools or in the suite's environment")
    scorer: str | None = free(TASKS, "a scorer of your own, which overrules what is expected: file.py:name")


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """A command that needs only the tools leaves `model` as a stand-in that has the prompt pack.

    `simulator` is the model that plays tools, if that is not the run's own. `samples` show it their replies' shapes.
    """

    settings: Settings
    model: ModelPlan
    tools: tuple[Any, ...] = ()
    listings: dict[str, Listing] = field(default_factory=dict)
    suite: Reference | Suite | None = None
    strategy: Reference | None = None
    scorer: Reference | None = None
    simulator: ModelPlan | None = None
    samples: dict[tuple[str, ...], Any] = field(default_factory=dict)

    @property
    def pack(self) -> Pack:
        return self.model.pack

    @property
    def compat(self) -> bool:
        return self.settings.compat == "toolbench"

    @property
    def direct(self) -> bool:
        """Whether APIs are called through their `api.py` and not through a service."""
        return self.settings.use_rapidapi_key or self.settings.api_customization

    @property
    def offline(self) -> bool:
        """Whether no call leaves this process."""
        return bool(self.settings.replay or self.settings.simulate)

    @property
    def overrides(self) -> Overrides:
        return Overrides(self.settings.effects)

    def secrets(self) -> list[str]:
        listed = [secret for listing in self.listings.values() for secret in listing.secrets]
        return listed + [key for part in (self.settings, self.model, self.simulator) if part for key in part.secrets()]

    def with_model(self, plan: Callable[..., ModelPlan] = plan_model) -> "Plan":
        """Add the model, and the defaults that depend on its protocol. `plan_prompts` stands in where none runs."""
        settings = self.settings
        coached = self.suite and not settings.prompt_pack and load_suite(self.suite).coached
        model = plan(settings, self.pack, load_pack() if coached else None)
        if settings.logprobs and model.remote:
            raise InputError("--logprobs needs a local model: an endpoint does not give its token ids")
        roomier = {name: value for name, value in _OWN_DEFAULTS.items() if name not in settings.model_fields_set}
        return replace(self, model=model, settings=settings.model_copy(update=roomier if model.pack.own else {}))

    def with_simulator(self, corpus: Corpus | None, query_file: str | None = None) -> "Plan":
        """The corpus, or else the query file, gives the shapes of the APIs' replies."""
        settings = self.settings
        if not settings.simulate:
            if settings.simulator:
                raise InputError("--simulator needs --simulate")
            return self
        own = Settings.load({}, settings.simulator) if settings.simulator else None
        with prefixed(settings.simulator):
            simulator = plan_model(own) if own else None
        samples = corpus.samples() if corpus else read_samples([query_file] if query_file else [])
        return replace(self, simulator=simulator, samples=samples)

    def new_strategy(self) -> Strategy:
        return self.strategy.make("explore") if self.strategy else strategy_for(self.settings.method)

    def rules(self) -> Rules:
        settings, model, strategy = self.settings, self.model, self.new_strategy()
        upstream = self.compat and model.format and settings.temperature is None
        in_text = self.pack.own or (model.trained_on_tools and model.backbone != CHAT)
        return Rules(
            budget=Budget(
                depth=settings.single_chain_max_step,
                model_calls=None if self.compat and isinstance(strategy, Chains) else settings.max_query_count,
                tool_calls=settings.max_tool_calls,
                tokens=settings.max_total_tokens,
                seconds=settings.max_seconds,
            ),
            temperature=_TOOLBENCH_TEMPERATURE if upstream else settings.temperature,
            max_tokens=model.max_tokens,
            reasoning=settings.reasoning,
            reasoning_tokens=settings.max_reasoning_tokens,
            logprobs=settings.logprobs,
            seed=settings.seed,
            max_observation=settings.max_observation_length,
            max_parallel_calls=settings.max_parallel_calls,
            text_is_answer=in_text if settings.text_is_answer is None else settings.text_is_answer,
            dead_ends=getattr(strategy, "dead_ends", True),
            compat=self.compat,
        )


def plan_run(settings: Settings) -> Plan:
    """Load the user's code and the prompt pack. No server is asked for its tools yet, and no model is named."""
    if settings.open_domain:
        settings = _sort_corpus(settings)
    changed: dict[str, Any] = {
        name: os.path.abspath(os.path.expanduser(value))
        for name in ("tool_root_dir", "response_schema_dir", "record", "replay")
        if (value := getattr(settings, name)) and "://" not in value
    }
    pack = load_pack(settings.prompt_pack)
    suite = find_suite(settings.task) if isinstance(settings.task, str) else settings.task
    if suite:
        loaded = load_suite(suite)
        changed |= {name: value for name, value in loaded.settings.items() if name not in settings.model_fields_set}
        pack = pack if settings.prompt_pack else suite_pack(loaded, pack)
    tools = [Reference.parse(tool) if isinstance(tool, str) else tool for tool in settings.tools]
    return Plan(
        settings=settings.model_copy(update=changed),
        model=ModelPlan(settings=settings.part(ModelSettings), pack=pack),
        tools=tuple(portable(tools, Overrides(settings.effects))),
        suite=suite,
        strategy=find_strategy(settings.method),
        scorer=require_plugin("scorers", settings.scorer) if settings.scorer else None,
    )


def _sort_corpus(settings: Settings) -> Settings:
    """Move the Python, OpenAPI and MCP sources of `corpus` to their own settings, and leave it the files."""
    from engine.retrieval.documents import kind_of

    sources = {"corpus": [], "tools": [*settings.tools], "openapi": [*settings.openapi], "mcp": [*settings.mcp]}
    for source in filter(None, (settings.corpus_tsv_path, *settings.corpus)):
        if source not in (own := sources[kind_of(source)]):
            own.append(source)
    return settings.model_copy(update={**sources, "corpus_tsv_path": None, "retrieve": True})
