"""A run's settings, and its plan: those settings with every reference resolved, as plain data for a worker."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import InstanceOf, field_validator

from engine.core.errors import InputError, prefixed, validated
from engine.core.options import FILES, SEARCH, TASKS, Options, PathText, free, option
from engine.core.plugins import Reference, require_plugin
from engine.execution import ExecutionSettings
from engine.formats.pack import Pack, load_pack
from engine.models.checkpoint import read_card
from engine.models.plan import CHAT, ModelPlan, plan_model
from engine.models.settings import ModelSettings
from engine.retrieval.lookup import Corpus
from engine.retrieval.settings import RetrievalSettings
from engine.search.guides import CHECK, JUDGE, LOGPROB
from engine.search.rules import Budget, Rules
from engine.search.strategies import METHOD_FORMS, BestFirst, Chains, Strategy, find_strategy, strategy_for
from engine.tasks.suite import BUILT_IN, MAX_CASES, Scorer, Suite, find_suite, load_suite, suite_pack
from engine.toolbench.schemas import read_samples
from engine.tools.listing import Listing
from engine.tools.python import portable
from engine.tools.settings import Overrides, ToolSettings

# ToolBench's limits suit its short prompts. A model that was trained on tools gets more room.
_OWN_DEFAULTS = {"single_chain_max_step": 24, "max_observation_length": 8192}
_TOOLBENCH_TEMPERATURE = 0.5
#: Ends the method's name in every file of a run whose search saw the task's own check.
SEES_CHECK = "+check"


class SuiteSettings(Options):
    task: str | InstanceOf[Suite] | None = free(TASKS, f"a suite to run: {', '.join(BUILT_IN)}, or file.py:name")
    task_split: Literal["train", "test"] = option(TASKS, "test has tools or values that train lacks", "test")
    task_cases: int | None = free(TASKS, "how many cases to draw (default: the suite's size)", ge=1, le=MAX_CASES)
    task_seed: int = option(TASKS, "the seed of the cases", 0)


class SearchSettings(Options):
    method: str = option(SEARCH, f"{METHOD_FORMS} or file.py:name; DFS_woFilter is DFSDT", "CoT@1")
    guide: str | None = free(
        SEARCH,
        "what BestFirst goes by: logprob (default for a local model), judge, check (for making data) or file.py:name",
    )
    guide_model: PathText | None = free(SEARCH, "a YAML file of the judge's settings (default: the run's model)")
    single_chain_max_step: int = option(
        SEARCH, "depth limit: a thought counts 1, a call 2; twice the default in its own protocol", 12, ge=1, le=200
    )
    max_turn_steps: int | None = option(SEARCH, "replies on one path in one turn of the user's", ge=1)
    max_query_count: int = option(SEARCH, "model calls for one query", 200, ge=1, le=100_000)
    max_tool_calls: int | None = option(SEARCH, "tool calls for one query", ge=0)
    max_total_tokens: int | None = option(SEARCH, "prompt and reply tokens for one query", ge=1)
    max_seconds: float | None = option(SEARCH, "time for one query", gt=0)
    check_arguments: bool = option(SEARCH, "refuse a call that does not fit its tool's schema", True)
    logprobs: bool = option(SEARCH, "keep a local model's token ids and log-probabilities in the trajectories", False)

    @field_validator("method")
    @classmethod
    def _known_method(cls, method: str) -> str:
        find_strategy(method)
        return method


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
    user_model: PathText | None = free(TASKS, "a YAML file of the model that plays the user (default: the run's model)")

    @property
    def sees_check(self) -> bool:
        """Whether the search is guided by what scores it."""
        guide, scorer = (name and os.path.basename(name) for name in (self.guide, self.scorer))
        return guide is not None and guide in (CHECK, scorer)

    @property
    def method_name(self) -> str:
        """The method as file names hold it. A strategy of the user's goes by the name of its class."""
        return self.method.rpartition(":")[2] + (SEES_CHECK if self.sees_check else "")


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """A command that needs only the tools leaves `model` as a stand-in that has the prompt pack.

    `simulator` is the model that plays tools, if that is not the run's own. `samples` show it their replies' shapes.
    `user_model` and `guide_model` are likewise None for the run's own. `guide` is a built-in one's name, or code.
    """

    settings: Settings
    model: ModelPlan
    tools: tuple[Any, ...] = ()
    listings: dict[str, Listing] = field(default_factory=dict)
    suite: Reference | Suite | None = None
    #: Whether the user's queries take the place of the suite's cases.
    own_queries: bool = False
    #: The kinds of remote source of which every tool is the suite's.
    suite_sources: tuple[str, ...] = ()
    strategy: Reference | None = None
    scorer: Reference | None = None
    guide: Reference | str | None = None
    simulator: ModelPlan | None = None
    user_model: ModelPlan | None = None
    guide_model: ModelPlan | None = None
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
    def suite_scorer(self) -> Scorer | None:
        """It was written for the suite's own cases, and scores no others."""
        return load_suite(self.suite).scorer if self.suite and not self.own_queries else None

    @property
    def overrides(self) -> Overrides:
        return Overrides(self.settings.effects)

    def secrets(self) -> list[str]:
        listed = [secret for listing in self.listings.values() for secret in listing.secrets]
        parts = (self.settings, self.model, self.simulator, self.user_model, self.guide_model)
        return listed + [key for part in parts if part for key in part.secrets()]

    def with_model(self, plan: Callable[..., ModelPlan] = plan_model) -> "Plan":
        """Add the model, and the defaults that depend on its protocol. `plan_prompts` stands in where none runs."""
        settings = self.settings
        coached = self.suite and not settings.prompt_pack and load_suite(self.suite).coached
        model = plan(settings, self.pack, load_pack() if coached else None)
        if settings.logprobs and model.remote:
            raise InputError("--logprobs needs a local model: an endpoint does not give its token ids")
        roomier = {name: value for name, value in _OWN_DEFAULTS.items() if name not in settings.model_fields_set}
        guide = self.guide
        if not guide and not self.strategy and isinstance(self.new_strategy(), BestFirst):
            guide = LOGPROB if model.checkpoint and not settings.guide_model else JUDGE
        if guide == LOGPROB and model.remote:
            raise InputError("--guide logprob needs a local model; use --guide judge")
        if settings.guide_model and guide != JUDGE:
            raise InputError("--guide_model needs --guide judge")
        return replace(
            self,
            model=model,
            settings=settings.model_copy(update=roomier if model.pack.own else {}),
            guide=guide,
            user_model=_model_in(settings.user_model),
            guide_model=_model_in(settings.guide_model),
        )

    def with_simulator(self, corpus: Corpus | None, query_file: str | None = None) -> "Plan":
        """The corpus, or else the query file, gives the shapes of the APIs' replies."""
        settings = self.settings
        if not settings.simulate:
            if settings.simulator:
                raise InputError("--simulator needs --simulate")
            return self
        simulator = _model_in(settings.simulator)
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
                steps=settings.max_turn_steps,
                model_calls=None if self.compat and isinstance(strategy, Chains) else settings.max_query_count,
                tool_calls=settings.max_tool_calls,
                tokens=settings.max_total_tokens,
                seconds=settings.max_seconds,
            ),
            temperature=_TOOLBENCH_TEMPERATURE if upstream else settings.temperature,
            max_tokens=model.max_tokens,
            reasoning=settings.reasoning,
            reasoning_tokens=settings.max_reasoning_tokens,
            logprobs=settings.logprobs or self.guide == LOGPROB,
            check_arguments=settings.check_arguments,
            seed=settings.seed,
            max_observation=settings.max_observation_length,
            max_parallel_calls=settings.max_parallel_calls,
            text_is_answer=in_text if settings.text_is_answer is None else settings.text_is_answer,
            dead_ends=getattr(strategy, "dead_ends", True),
            compat=self.compat,
        )


def _model_in(file: str | None) -> ModelPlan | None:
    if not file:
        return None
    settings = Settings.load({}, file)
    with prefixed(file):
        return plan_model(settings)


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
        with prefixed("--task"):
            own = Settings.stated({**loaded.settings, "openapi": loaded.openapi, "mcp": loaded.mcp})
            defaults = validated(Settings, own).given()
        changed |= {name: value for name, value in defaults.items() if name not in settings.model_fields_set}
        changed |= {name: [*defaults.get(name, ()), *getattr(settings, name)] for name in ("openapi", "mcp")}
        if loaded.live and (settings.replay or settings.simulate):
            raise InputError("--task: its state is on a live service, which --replay and --simulate never call")
        if not settings.prompt_pack:
            pack = suite_pack(loaded, pack)
        elif not (pack.system or loaded.coached) and read_card(os.path.dirname(settings.prompt_pack)):
            # The pack of a model that was trained on other tasks must not hide this suite's rules.
            pack = suite_pack(replace(loaded, examples=()), pack)
    tools = [Reference.parse(tool) if isinstance(tool, str) else tool for tool in settings.tools]
    return Plan(
        settings=settings.model_copy(update=changed),
        model=ModelPlan(settings=settings.part(ModelSettings), pack=pack),
        tools=tuple(portable(tools, Overrides(settings.effects))),
        suite=suite,
        suite_sources=tuple(name for name in ("openapi", "mcp") if suite and not getattr(settings, name)),
        strategy=find_strategy(settings.method),
        guide=_guide(settings),
        scorer=require_plugin("scorers", settings.scorer) if settings.scorer else None,
    )


def _guide(settings: Settings) -> Reference | str | None:
    if not (guide := settings.guide):
        return None
    if not (find_strategy(settings.method) or isinstance(strategy_for(settings.method), BestFirst)):
        raise InputError("--guide needs --method BestFirst_w<k>, or a strategy of your own")
    return guide if guide in (LOGPROB, JUDGE, CHECK) else require_plugin("scorers", guide, (LOGPROB, JUDGE, CHECK))


def _sort_corpus(settings: Settings) -> Settings:
    """Move the Python, OpenAPI and MCP sources of `corpus` to their own settings, and leave it the files."""
    from engine.retrieval.documents import kind_of

    sources = {"corpus": [], "tools": [*settings.tools], "openapi": [*settings.openapi], "mcp": [*settings.mcp]}
    for source in filter(None, (settings.corpus_tsv_path, *settings.corpus)):
        if source not in (own := sources[kind_of(source)]):
            own.append(source)
    return settings.model_copy(update={**sources, "corpus_tsv_path": None, "retrieve": True})
