"""One worker's part of the model under DeepSpeed: loading it, its checkpoints and its export."""

import logging
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import deepspeed  # type: ignore[import-untyped]
import peft
import torch
import torch.distributed as dist
import transformers
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from engine.core.errors import InputError, ToolgroveError, one_line
from engine.core.tools import derive_seed
from engine.models.checkpoint import on_disk, write_card
from engine.models.context import load_config
from engine.models.local.loading import load_weights
from engine.models.tokenizer import Tokenizer, loading
from engine.training.deepspeed_internals import skip_shared_memory_backend
from engine.training.linear import speed_up_training
from engine.training.output import CHECKPOINTS
from engine.training.plan import LearnerPlan
from engine.training.scoring import LabelScorer
from engine.training.zero import deepspeed_config, warmup_steps

_TAG = "state"


class Learner:
    """Every method is collective: all workers call it at the same point."""

    def __init__(self, plan: LearnerPlan, steps: int, *, dropout: bool) -> None:
        self._plan, settings = plan, plan.settings
        skip_shared_memory_backend()
        deepspeed.utils.logger.setLevel(logging.ERROR)
        deepspeed.init_distributed(dist.get_backend())
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new length.
        if settings.tf32:
            torch.set_float32_matmul_precision("high")
        config, context = load_config(plan.checkpoint)
        hidden_size = config.get_text_config().hidden_size
        zero = deepspeed_config(
            settings, plan.own_config, workers=dist.get_world_size(), steps=steps, hidden_size=hidden_size
        )
        try:
            self.model = _load(plan, config, zero, dropout)
            self.engine = _initialize(plan, self.model, zero, steps)
        except (AssertionError, ValueError, TypeError, KeyError, AttributeError) as error:
            if not settings.deepspeed:
                raise
            raise InputError(f"{settings.deepspeed}: DeepSpeed refuses it: {one_line(error)}") from None
        self.device = torch.device(self.engine.device or "cpu")
        self.score = LabelScorer(self.model, self.engine, self.device, context)

    def backward(self, loss: torch.Tensor) -> None:
        """Add the gradient of this worker's share of a step's loss."""
        # DeepSpeed averages gradients over the workers, and this undoes it.
        self.engine.backward(loss * dist.get_world_size(), scale_wrt_gas=False)

    def step(self, loss: float, number: int) -> dict[str, float]:
        """Apply the gradients, and say at which rate and of what norm. Raises `ToolgroveError` if they diverge."""
        engine = self.engine
        self._check("loss", loss, number)
        rate = engine.get_lr()[0]
        engine.step()
        norm = float(engine.get_global_grad_norm() or 0)
        # In float16 an overflow is routine: DeepSpeed skips the step and lowers the loss scale.
        if not self._plan.settings.fp16:
            self._check("gradient", norm if norm >= 0 and engine.was_step_applied() else math.nan, number)
        return {"learning_rate": rate, "grad_norm": norm}

    def _check(self, name: str, value: float, number: int) -> None:
        if not math.isfinite(value):
            fp16 = self._plan.settings.fp16
            advice = "use --bf16 instead of --fp16" if fp16 else "lower --learning_rate"
            raise ToolgroveError(
                f"the {name} is not finite at step {number}, so training stopped and these weights were not exported; "
                + ("check the model's weights" if number == 1 and not fp16 else advice)
            )

    def save(self, name: str, state: dict[str, Any]) -> None:
        settings, output = self._plan.settings, self._plan.output
        with output.writing(f"{CHECKPOINTS}/{name}") as folder:
            os.makedirs(f"{folder}/{_TAG}", exist_ok=True)
            self.engine.save_checkpoint(folder, _TAG, {"toolgrove": state}, exclude_frozen_parameters=settings.lora)
        dist.barrier()
        if dist.get_rank() == 0:
            output.commit(name, settings.save_total_limit)

    def restore(self, name: str) -> dict[str, Any]:
        """Returns the state that was saved."""
        output = self._plan.output
        with output.reading(f"{CHECKPOINTS}/{name}") as folder, loading(f"{output.name}/{CHECKPOINTS}/{name}"):
            found, state = self.engine.load_checkpoint(folder, _TAG, load_module_strict=not self._plan.settings.lora)
            if not found:
                raise FileNotFoundError("its files are gone; pass --overwrite to start again")
        return state["toolgrove"]

    def export(self) -> None:
        """A plain model or adapter, with all that `infer` needs."""
        self.write(self._plan.output.exporting, described=True)

    def write(self, opened: Callable[[], AbstractContextManager[str]], *, described: bool = False) -> None:
        """Save the weights, and if `described` the card. They are gathered one by one, in the first worker."""
        plan, model, first = self._plan, self.model, dist.get_rank() == 0
        weights = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad or not plan.settings.lora:
                with deepspeed.zero.GatheredParameters([parameter], enabled=plan.settings.zero_stage == 3):
                    if first:
                        weights[name] = parameter.detach().to("cpu", copy=True)
        buffers = dict(model.named_buffers())
        weights |= {name: value.cpu() for name, value in model.state_dict().items() if name in buffers}
        if first:
            with opened() as staged:
                options = {"save_embedding_layers": False} if plan.settings.lora else {}
                model.save_pretrained(staged, state_dict=weights, **options)
                if described:
                    Tokenizer(plan.checkpoint.path).hf.save_pretrained(staged)
                    write_card(staged, plan.card, plan.pack)
        dist.barrier()


def _load(plan: LearnerPlan, config: Any, zero: dict[str, Any], dropout: bool) -> Any:
    settings = plan.settings
    dtype = torch.bfloat16 if settings.bf16 else torch.float16 if settings.fp16 else torch.float32
    # While this object lives, transformers shards each layer under ZeRO 3 as it is built.
    sharding = HfDeepSpeedConfig(zero)
    try:
        model = load_weights(plan.checkpoint.path, config, dtype=dtype, cache_dir=settings.cache_dir)
    finally:
        unset_hf_deepspeed_config()
    if settings.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise InputError(f"{plan.checkpoint.path}: the model does not support --gradient_checkpointing")
        # The other way compares shapes, which differ once ZeRO 3 has released a frozen weight.
        model.activation_checkpointing_enable({"use_reentrant": sharding.is_zero3()})
    if settings.lora:
        model = _with_adapter(plan, model)
    if dist.get_backend() == "gloo":
        speed_up_training(model)
    for module in () if dropout else model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = 0.0
    return model


def _with_adapter(plan: LearnerPlan, model: Any) -> Any:
    settings = plan.settings
    if adapter := plan.checkpoint.lora_path:
        with loading(adapter):
            return peft.PeftModel.from_pretrained(model, on_disk(adapter), is_trainable=True)
    targets = settings.lora_target_modules
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=targets[0] if targets == ["all-linear"] else targets,
        bias=settings.lora_bias,
    )
    names = [f".{name}" for name, _ in model.named_modules()]
    for target in set(targets) - {"all-linear"}:
        if not any(name.endswith(f".{target}") for name in names):
            raise InputError(f"--lora_target_modules: the model has no layer named {target}")
    torch.manual_seed(derive_seed("adapter", settings.seed))
    try:
        return peft.get_peft_model(model, lora)
    except ValueError as error:
        raise InputError(f"--lora_target_modules: {one_line(error)}") from None


def _initialize(plan: LearnerPlan, model: Any, zero: dict[str, Any], steps: int) -> Any:
    """The optimiser and the schedule are the user's JSON's where it has them."""
    settings = plan.settings
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices, vectors = (
        [p for p in trained if (len(getattr(p, "ds_shape", p.shape)) > 1) == wanted] for wanted in (True, False)
    )
    groups = [group for group in ({"params": matrices}, {"params": vectors, "weight_decay": 0.0}) if group["params"]]

    def adam(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        betas = (settings.adam_beta1, settings.adam_beta2)
        return torch.optim.AdamW(
            groups, settings.learning_rate, betas, settings.adam_epsilon, settings.weight_decay, fused=True
        )

    def schedule(optimizer: torch.optim.Optimizer) -> Any:
        return transformers.get_scheduler(settings.lr_scheduler_type, optimizer, warmup_steps(settings, steps), steps)

    if dist.get_backend() == "gloo" and str(zero.get("optimizer", {}).get("type")).lower() in ("adam", "adamw"):
        zero["optimizer"].setdefault("params", {}).setdefault("torch_adam", True)
    return deepspeed.initialize(
        model=model,
        model_parameters=groups,
        optimizer=None if "optimizer" in zero else adam,
        lr_scheduler=None if "scheduler" in zero else schedule,
        config=zero,
    )[0]
