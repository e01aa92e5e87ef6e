"""Everything that is read and checked before the first rollout, and which tasks each step gets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from engine.core.errors import InputError
from engine.core.plugins import digest_all
from engine.core.task import Task
from engine.core.tools import derive_seed
from engine.evaluation.judges import JudgePlan, plan_judge
from engine.evaluation.settings import EvaluationSettings
from engine.execution import DEFAULT_IN_FLIGHT, Work
from engine.inference.job import Job, Queries, check_job
from engine.inference.plan import Plan, Settings
from engine.inference.run_folder import RunFolder
from engine.inference.sources import unresettable
from engine.models.plan import ModelPlan
from engine.models.servers.vllm import adapter_rank
from engine.reinforcement.output import RlFolder
from engine.reinforcement.rollouts import Grower
from engine.reinforcement.settings import EVAL_CASES, FULL_RATE, SUITE_CASES, RlSettings
from engine.tasks.suite import load_suite
from engine.training.plan import LearnerPlan, fitted_to, plan_card, reconciled

_JUDGES = ("judge_model", "judge_path", "evaluator")
#: The part of a GPU that the trainer uses too, for the model's cache and for that of a judge or a user.
SHARED_GPU, _HELPER_GPU = 0.4, 0.1


@dataclass(frozen=True, slots=True, kw_only=True)
class RlPlan(LearnerPlan):
    """`job` is the search that validation runs, as `infer` would. It has the `train` tasks and those `held_out`."""

    settings: RlSettings
    output: RlFolder
    job: Job
    train: list[Task]
    held_out: list[Task]
    judge: JudgePlan | None

    def tasks_of(self, step: int) -> list[Task]:
        """They depend on the seed and the step alone, and no task comes twice in a step."""
        size = min(self.settings.tasks_per_step, len(self.train))
        epoch, place = divmod(step - 1, len(self.train) // size)
        order = _order(len(self.train), self.settings.seed, epoch)
        return [self.train[index] for index in order[place * size :][:size]]

    def work(self, *, gpu_share: float = 1, replicas: int | None = None) -> Work:
        """Its workers take an `Order`."""
        settings, plan = self.settings, self.job.plan
        running = {
            "num_thread": settings.num_thread or max(settings.tasks_per_step, DEFAULT_IN_FLIGHT),
            "num_replicas": replicas,
        }
        job = replace(self.job, plan=replace(plan, settings=plan.settings.model_copy(update=running)))
        return replace(
            job.work(RunFolder(self.output.location)),
            worker=partial(Grower, plan, settings.rollouts, settings.temperature, settings.forks or 0, self.judge),
            model=replace(plan.model, live=True, gpu_share=gpu_share),
            secrets=self.secrets(),
        )

    def describe(self) -> str:
        """A suite's `draw` may take no notice of the split."""
        plan, tested = self.job.plan, set()
        if plan.suite and plan.settings.task_split == "train":
            suite = load_suite(plan.suite)
            tested = {repr((case.question, case.setup)) for case in suite.drawn(suite.size, "test", 0)}
        both = sum(repr((task.query, task.case and task.case.setup)) in tested for task in self.train)
        also = f". {both:,} are test cases too, so a score on the test split would be too high" if both else ""
        return f"{len(self.train):,} tasks to train on and {len(self.held_out):,} to validate on{also}"

    def secrets(self) -> list[str]:
        return self.job.plan.secrets() + (self.judge.model.secrets() if self.judge and self.judge.model else [])


@lru_cache(1)
def _order(count: int, *seed: object) -> np.ndarray:
    return np.random.default_rng(derive_seed("order", *seed)).permutation(count)


def make_plan(
    settings: RlSettings, queries: Queries | None = None, free: Callable[[Task], bool] | None = None
) -> RlPlan:
    """Raises `InputError`, and writes nothing. A sweep says which tasks are `free`, as it keeps the rest for itself."""
    _check_settings(settings)
    settings, own = reconciled(settings)
    assert settings.output_dir
    output = RlFolder(settings.output_dir)
    job = check_job(_search_settings(settings), queries)
    job, model = replace(job, tasks=list(filter(free, job.tasks))), job.plan.model
    if not job.tasks:
        raise InputError("every task to train on is also in tune_on or test_on; give `rl` others")
    if not (model.checkpoint and model.format):
        raise InputError("--backbone_model: only a Hugging Face model in --model can be trained")
    settings = fitted_to(model.checkpoint, settings, output)
    if not settings.lora and "learning_rate" not in settings.model_fields_set:
        settings = settings.model_copy(update={"learning_rate": FULL_RATE})
    if settings.forks is None:
        settings = settings.model_copy(update={"forks": settings.rollouts // 2})
    rank = model.lora_rank if settings.runtime == "builtin" else _served_rank(settings, model.checkpoint.lora_path)
    named = any(getattr(settings, name) for name in _JUDGES)
    judge = plan_judge(settings.part(EvaluationSettings)) if named else None
    _check_tasks(job, judged=named)
    train, held_out = _split(job.tasks, settings)
    identity: dict[str, Any] = settings.pinned() | job.identity
    identity |= {
        "rollout_temperature": settings.temperature,
        "tasks": f"{len(job.tasks)} ({digest_all(task.id for task in job.tasks)})",
        "judge": judge and judge.identity,
        "deepspeed": digest_all([repr(own)]),
        # A schedule that is laid out over all the steps cannot be made longer.
        "scheduled_steps": settings.max_steps
        if settings.warmup_ratio or "scheduler" in own or not settings.lr_scheduler_type.startswith("constant")
        else None,
    }
    plan = _with_helpers(job)
    # An adapter reaches the model as its first version.
    base = replace(model, checkpoint=replace(model.checkpoint, lora_path=None), lora_rank=rank)
    return RlPlan(
        settings=settings,
        job=replace(job, plan=replace(plan, model=base)),
        train=train,
        held_out=held_out,
        judge=judge and replace(judge, model=_beside(judge.model)),
        checkpoint=model.checkpoint,
        card=plan_card(model.checkpoint, model.format, model.settings.today)[1],
        pack=model.pack,
        own_config=own,
        output=output,
        identity=identity,
    )


def _check_settings(settings: RlSettings) -> None:
    if not (settings.model_path and settings.output_dir):
        raise InputError("--model and --output are needed")
    if (settings.forks or 0) >= settings.rollouts:
        raise InputError("--forks must be fewer than --rollouts, since a fork needs a path to branch off")
    if settings.scorer and any(getattr(settings, name) for name in _JUDGES):
        raise InputError("give either --scorer or a judge")
    if settings.sees_check:
        raise InputError("--guide check would show validation its own answers; choose another guide")


def _with_helpers(job: Job) -> Plan:
    """The starting model plays a user or a tool that has no model named. The trained one would change the tasks."""
    plan, played = job.plan, any(task.conversation.user for task in job.tasks)
    return replace(
        plan,
        user_model=_beside(plan.user_model or (plan.model if played else None)),
        simulator=_beside(plan.simulator or (plan.model if plan.settings.simulate else None)),
        guide_model=_beside(plan.guide_model),
    )


def _beside(model: ModelPlan | None) -> ModelPlan | None:
    return model and replace(model, gpu_share=_HELPER_GPU)


def _served_rank(settings: RlSettings, adapter: str | None) -> int:
    """The rank that a server must make room for. Raises `InputError` for what it would refuse only later."""
    if settings.runtime != "vllm" or not settings.lora:
        raise InputError(f"--runtime {settings.runtime}: new weights reach only builtin, or vllm with --lora")
    rank = adapter_rank(adapter) if adapter else settings.lora_r
    if rank > 512 or settings.lora_bias != "none" or settings.dtype == "float32" or settings.temperature > 2:
        raise InputError("--runtime vllm takes no rank over 512, no temperature over 2, no --lora_bias and no float32")
    return rank


def _search_settings(settings: RlSettings) -> Settings:
    given: dict[str, Any] = settings.given(Settings) | {"task_split": settings.task_split, "seed": settings.seed}
    if settings.task and not (settings.task_cases or settings.input_query_file):
        cases = load_suite(settings.task).drawn(SUITE_CASES, settings.task_split, settings.task_seed)
        given["task_cases"] = len(cases) or 1
    return Settings.model_construct(**{n: v for n, v in given.items() if n not in ("lora", "temperature")})


def _check_tasks(job: Job, *, judged: bool) -> None:
    plan = job.plan
    scored = judged or plan.scorer or plan.suite_scorer
    for task in job.tasks:
        if not (scored or task.expects):
            ways = "`expected`, `expected_calls`, a --scorer or a judge"
            raise InputError(f"nothing gives query {task.id} a reward; add {ways}")
    offered = [*(job.corpus.bindings if job.corpus else ()), *(each for task in job.tasks for each in task.bindings)]
    if names := unresettable(plan, offered):
        raise InputError(
            f"a call of {min(names)} cannot be undone, and every rollout would repeat it; mark it @observation or "
            "@action(irreversible=False), or with --effects, or give its suite a set_up that resets the service"
        )


def _split(tasks: list[Task], settings: RlSettings) -> tuple[list[Task], list[Task]]:
    """By the tasks' seed, so that runs with other seeds are validated on the same tasks."""
    count = min(EVAL_CASES, len(tasks) // 5) if settings.eval_cases is None else settings.eval_cases
    if count >= len(tasks):
        raise InputError(f"--eval_cases {count} leaves none of the {len(tasks)} tasks to train on")
    held = set(_order(len(tasks), "held out", settings.task_seed)[:count].tolist())
    return [t for i, t in enumerate(tasks) if i not in held], [t for i, t in enumerate(tasks) if i in held]
