"""Every setting of a training run. The flags keep the names that ToolLLaMA's scripts and Hugging Face use."""

from typing import Annotated, Literal

from engine.core.options import FILES, ONE_OR_MANY, RUNNING, Device, LocalPath, PathText, RaySettings, free, option

LOSS, LORA, STEPS, MEMORY = "loss and context", "LoRA", "optimisation", "memory and precision"
REPORTS, IGNORED = "validation, logs and checkpoints", "accepted from ToolLLaMA's scripts, without effect"
When = Literal["no", "epoch", "steps"]
Schedule = Literal["cosine", "linear", "constant", "constant_with_warmup"]


class LearnerSettings(RaySettings):
    """Those that fine-tuning and reinforcement learning have in common."""

    output_dir: PathText | None = free(FILES, "for the model, its checkpoints and logs: a path or a URI")
    overwrite_output_dir: bool = free(FILES, "start afresh; the earlier model stays until the new one is stored", False)
    cache_dir: LocalPath | None = free(FILES, "where to download weights to")

    lora: bool = option(LORA, "train an adapter and leave the model's weights as they are", False)
    lora_r: int = option(LORA, "the rank", 8, ge=1, le=4096)
    lora_alpha: int = option(LORA, "the scale, over the rank", 16, ge=1)
    lora_dropout: float = option(LORA, "dropout before the adapter; DPO has none", 0.05, ge=0, lt=1)
    lora_target_modules: Annotated[list[str], ONE_OR_MANY] = option(
        LORA, "layer names, or all-linear", ["q_proj", "v_proj"], min_length=1
    )
    lora_bias: Literal["none", "all", "lora_only"] = option(LORA, "which biases to train", "none")

    max_steps: int = option(STEPS, "if above 0, this many steps instead of the epochs", -1, le=10_000_000)
    per_device_train_batch_size: int = option(STEPS, "rows or pairs for a worker's pass", 2, ge=1, le=65_536)
    gradient_accumulation_steps: int = option(STEPS, "passes for a step", 8, ge=1, le=65_536)
    learning_rate: float = option(STEPS, "AdamW's peak rate", 5e-5, ge=0)
    lr_scheduler_type: Schedule = option(STEPS, "how the rate falls", "cosine")
    warmup_ratio: float = option(STEPS, "the share of steps over which the rate rises", 0.04, ge=0, le=1)
    warmup_steps: int = option(STEPS, "if above 0, this many instead", 0, ge=0)
    weight_decay: float = option(STEPS, "for matrices, not for norms and biases", 0, ge=0)
    adam_beta1: float = option(STEPS, "AdamW's first decay", 0.9, ge=0, lt=1)
    adam_beta2: float = option(STEPS, "AdamW's second decay", 0.999, ge=0, lt=1)
    adam_epsilon: float = option(STEPS, "AdamW's epsilon", 1e-8, gt=0)
    max_grad_norm: float = option(STEPS, "clip the gradient to this norm; 0 does not", 1, ge=0)
    seed: int = option(STEPS, "the seed of the order, the split, dropout and a new adapter", 42)

    zero_stage: int = option(MEMORY, "shard the optimiser (1), also gradients (2), also weights (3)", 2, ge=1, le=3)
    offload: Literal["none", "optimizer", "all"] = option(MEMORY, "keep it in host memory; all needs ZeRO 3", "none")
    deepspeed: PathText | None = free(MEMORY, "your own DeepSpeed JSON; its `auto` values come from these flags")
    fsdp: str | None = free(MEMORY, "full_shard runs as ZeRO 3, and shard_grad_op as ZeRO 2")
    bf16: bool = option(MEMORY, "compute in bfloat16, with float32 weights in the optimiser", False)
    fp16: bool = option(MEMORY, "the same in float16, with loss scaling", False)
    tf32: bool = option(MEMORY, "let a GPU round float32 products to TF32", False)
    gradient_checkpointing: bool = free(MEMORY, "compute activations again instead of keeping them", False)

    save_steps: int = free(REPORTS, "steps between checkpoints, with the strategy `steps`", 100, ge=1)
    save_total_limit: int = free(REPORTS, "how many checkpoints to keep", 1, ge=1)
    report_to: Literal["tensorboard", "none"] = free(REPORTS, "where the log goes besides the screen", "tensorboard")
    disable_tqdm: bool = free(REPORTS, "show no progress", False)

    device: Device = free(RUNNING, "auto takes GPUs if there are any", "auto")
    num_workers: int | None = free(RUNNING, "data-parallel workers (default: one for each GPU, or 1)", ge=1, le=4096)
    cpus_per_worker: int | None = free(RUNNING, "(default: 1 beside a GPU, else an equal share)", ge=1)
    max_restarts: int = free(RUNNING, "how often to resume after a worker dies", 3, ge=0, le=1000)


class TrainSettings(LearnerSettings):
    model_name_or_path: PathText | None = free(FILES, "a model's hub name or folder; an adapter's is trained further")
    data_path: LocalPath | None = free(
        FILES, "a file of `toolgrove preprocess`, ToolLLaMA's JSON, or a data set of conversations"
    )
    eval_data_path: LocalPath | None = free(FILES, "a validation file (default: --eval_fraction of the conversations)")
    prompt_pack: PathText | None = free(FILES, "the wording for a data set, or of a ToolLLaMA file that has its own")
    dpo_beta: float = option(LOSS, "for a file of pairs: how closely DPO keeps to the starting model", 0.1, gt=0)
    model_max_length: int | None = option(
        LOSS, "longer rows are dropped; RoPE is scaled to reach it (default: 8192, or the model's if less)", ge=16
    )
    source_model_max_length: int | None = option(
        LOSS, "the context that the model was trained with (default: from its config)", ge=16
    )

    num_train_epochs: float = option(STEPS, "passes over the data", 2, gt=0, le=10_000)
    eval_fraction: float = option(REPORTS, "the share of trees held out, without --eval_data", 0.02, ge=0, lt=1)
    per_device_eval_batch_size: int | None = free(REPORTS, "(default: as in training)", ge=1, le=65_536)
    evaluation_strategy: When = free(
        REPORTS, "when to validate, besides the start and the end", "epoch", aliases=["eval_strategy"]
    )
    eval_steps: int = free(REPORTS, "steps between validations, with the strategy `steps`", 500, ge=1)
    save_strategy: When = free(REPORTS, "when to save a checkpoint", "steps")
    logging_steps: int = free(REPORTS, "steps between points of the log", 1, ge=1)
    conv_template: Literal["tool-llama-single-round"] | None = free(IGNORED, "the data file names its format")
    lazy_preprocess: bool = free(IGNORED, "rows are tokenised once, in parallel", False)
    prediction_loss_only: bool = free(IGNORED, "validation gives only the loss", False)
    fsdp_transformer_layer_cls_to_wrap: str | None = free(IGNORED, "ZeRO needs no wrapping")
