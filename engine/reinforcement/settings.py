"""The settings of `rl`: the tasks, tools and model of `infer`, the learner of `train`, and how the trees are grown."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from engine.core.options import ONE_OR_MANY, RUNNING, TASKS, PathText, free, option
from engine.inference.plan import Settings
from engine.training.settings import LORA, MEMORY, REPORTS, STEPS, LearnerSettings, Schedule

ROLLOUTS, REWARDS = "rollouts", "rewards"
LORA_RATE, FULL_RATE = 1e-4, 2e-6
SUITE_CASES, EVAL_CASES = 1000, 48


class RlSettings(LearnerSettings, Settings):
    UNUSED: ClassVar[Mapping[str, str]] = {
        "output_answer_file": "--output",
        "overwrite": "--overwrite",
        "forget_calls": "--overwrite",
        "question": "--task or --queries",
        "logprobs": "`infer --logprobs`",
        "per_device_train_batch_size": "--pass_tokens",
        "gradient_accumulation_steps": "--tasks_per_step",
        "lora_dropout": "--weight_decay: a step trains on the very policy that was sampled",
    }

    task_split: Literal["train", "test"] = option(TASKS, "test has tools or values that train lacks", "train")
    task_cases: int | None = free(TASKS, f"how many cases to draw (default: up to {SUITE_CASES})", ge=1, le=1_000_000)

    algorithm: Literal["grpo", "expert"] = option(
        ROLLOUTS, "grpo weighs each step by its advantage; expert fine-tunes on a path that passed", "grpo"
    )
    tasks_per_step: int = option(ROLLOUTS, "trees for one update", 6, ge=1, le=65_536)
    rollouts: int = option(ROLLOUTS, "paths in each tree", 8, ge=2, le=1024)
    forks: int | None = option(
        ROLLOUTS, "how many of them branch off an earlier one; 0 is flat GRPO (default: half)", ge=0, le=1024
    )
    temperature: float = option(ROLLOUTS, "for the rollouts; validation decodes as `infer` does", 1.0, ge=0.01, le=5)
    max_staleness: int | None = option(
        ROLLOUTS,
        "updates by which rollouts may lag, so that they overlap with training (default: 1 on separate GPUs, else 0)",
        ge=0,
        le=8,
    )

    judge_model: str | None = free(REWARDS, "reward by this judge's verdict: its name at --base_url")
    judge_path: PathText | None = free(REWARDS, "or by that of a Hugging Face model")
    evaluator: PathText | Callable[..., Any] | None = free(REWARDS, "or of a judging function: file.py:name")
    clip_low: float = option(REWARDS, "a token's ratio is pushed down to 1 less this", 0.2, gt=0, le=1)
    clip_high: float = option(REWARDS, "and up to 1 plus this", 0.28, gt=0)
    kl_beta: float = option(REWARDS, "the weight of the KL divergence from the starting model", 0, ge=0)

    lora_path: PathText | None = free(LORA, "a PEFT adapter to train further")
    lora_r: int = option(LORA, "the rank", 16, ge=1, le=4096)
    lora_alpha: int = option(LORA, "the scale, over the rank", 32, ge=1)
    lora_target_modules: Annotated[list[str], ONE_OR_MANY] = option(
        LORA, "layer names, or all-linear", ["all-linear"], min_length=1
    )

    max_steps: int = free(STEPS, "updates; a finished run goes on if this is raised", 100, ge=1, le=10_000_000)
    learning_rate: float = option(STEPS, f"AdamW's peak rate; without --lora it is {FULL_RATE:g}", LORA_RATE, ge=0)
    lr_scheduler_type: Schedule = option(STEPS, "how the rate falls", "constant_with_warmup")
    warmup_ratio: float = option(STEPS, "the share of steps over which the rate rises", 0, ge=0, le=1)
    seed: int = option(STEPS, "the seed of the tasks' order, the samples and a new adapter", 0)
    pass_tokens: int = free(MEMORY, "merged tokens in a worker's pass; a longer path has its own", 1024, ge=1)

    eval_cases: int | None = option(
        REPORTS, f"tasks to hold out for validation (default: {EVAL_CASES}, or a fifth if that is less)", ge=0
    )
    eval_steps: int = free(REPORTS, "steps between validations, besides the start and the end", 10, ge=1)
    save_steps: int = free(REPORTS, "steps between checkpoints; a validated step always has one", 1, ge=1)
    num_thread: int | None = free(RUNNING, "trees in flight (default: a step's, and at least 16)", ge=1, le=65_536)
    num_replicas: int | None = free(RUNNING, "model replicas (default: half of the GPUs, or 1)", ge=1, le=4096)
    num_workers: int | None = free(RUNNING, "data-parallel workers (default: the other GPUs, or 1)", ge=1, le=4096)
