"""DeepSpeed's configuration: from the settings, or the user's own JSON with its `auto` values filled in."""

import math
from typing import Any, TypeVar

from engine.core.errors import InputError, validated
from engine.core.files import read_object
from engine.training.settings import LearnerSettings

AUTO = "auto"
Settings = TypeVar("Settings", bound=LearnerSettings)
# The places that mean the same as a setting. Either may say it, and they must not disagree.
_SETTINGS = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "zero_optimization.stage": "zero_stage",
    "bf16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
}
_FSDP_STAGES = {"full_shard": 3, "shard_grad_op": 2}
_FSDP_OTHERS = {"auto_wrap", "offload"}
# DeepSpeed allocates its buckets whole, and its default of 500 million elements is more than a small model has.
_BUCKET = 50_000_000
_ZERO = "zero_optimization"
_OLD_OFFLOADS = {"cpu_offload": "offload_optimizer", "cpu_offload_param": "offload_param"}
# In these sections DeepSpeed itself takes `auto` for its default.
_WITH_DEFAULTS = (_ZERO, "bf16", "fp16")


def read_config(path: str) -> dict[str, Any]:
    """The user's JSON, with the older spellings that DeepSpeed accepts replaced by today's. Raises `InputError`."""
    own = read_object(path)
    if (old := own.pop("bfloat16", None)) is not None and own.setdefault("bf16", old) != old:
        raise InputError(f"{path}: bf16 and bfloat16 are one setting, and they differ; leave one out")
    if isinstance(zero := own.get(_ZERO), bool):
        bucket = {"allgather_bucket_size": own.pop("allgather_size")} if "allgather_size" in own else {}
        own[_ZERO] = {"stage": int(zero)} | bucket
    elif isinstance(zero, dict):
        pinned = {"pin_memory": True} if zero.pop("cpu_offload_use_pin_memory", None) is True else {}
        for old, new in _OLD_OFFLOADS.items():
            if isinstance(zero.get(old), bool) and zero.pop(old):
                zero.setdefault(new, {"device": "cpu"} | pinned)
    return own


def reconcile(settings: Settings, own: dict[str, Any]) -> Settings:
    """The settings, with what `--fsdp` and the user's JSON, `own`, decide. Raises `InputError` on a conflict."""
    decided = _from_fsdp(settings.fsdp or "")
    for place, name in _SETTINGS.items():
        if (value := _get(own, place)) not in (None, AUTO):
            decided[name] = (value, f"{settings.deepspeed}: {place}")
    values = settings.given()
    for name, (value, source) in decided.items():
        value = getattr(validated(type(settings), {name: value}, source), name)
        if values.setdefault(name, value) != value:
            raise InputError(f"{source} means --{name} {value}, which is given as {values[name]}; leave one out")
    settings = validated(type(settings), values, settings.deepspeed)
    if settings.bf16 and settings.fp16:
        raise InputError("bf16 and fp16 are both set; choose one")
    if settings.offload == "all" and settings.zero_stage != 3:
        raise InputError("--offload all needs --zero_stage 3")
    return settings


def _from_fsdp(options: str) -> dict[str, tuple[Any, str]]:
    words = options.split()
    if unknown := set(words) - set(_FSDP_STAGES) - _FSDP_OTHERS:
        raise InputError(f"--fsdp {min(unknown)} has no ZeRO counterpart; use --zero_stage")
    decided: dict[str, tuple[Any, str]] = {}
    if mode := next((word for word in words if word in _FSDP_STAGES), None):
        decided["zero_stage"] = (_FSDP_STAGES[mode], f"--fsdp {mode}")
    if "offload" in words:
        decided["offload"] = ("all" if "full_shard" in words else "optimizer", "--fsdp offload")
    return decided


def warmup_steps(settings: LearnerSettings, steps: int) -> int:
    return settings.warmup_steps or math.ceil(settings.warmup_ratio * steps)


def deepspeed_config(
    settings: LearnerSettings, own: dict[str, Any], *, workers: int, steps: int, hidden_size: int
) -> dict[str, Any]:
    """`settings` are reconciled ones. An `auto` gets the value that Hugging Face's trainer would give it."""
    rows = settings.per_device_train_batch_size * settings.gradient_accumulation_steps * workers
    if own.get("train_batch_size", AUTO) not in (AUTO, rows):
        raise InputError(
            f"{settings.deepspeed}: train_batch_size is {own['train_batch_size']}, but batch size, accumulation "
            f'and {workers} worker(s) make {rows}; set it to "auto"'
        )
    known = {place: getattr(settings, name) for place, name in _SETTINGS.items()} | {
        "train_batch_size": rows,
        "optimizer.params.betas": [settings.adam_beta1, settings.adam_beta2],
        "scheduler.params.warmup_min_lr": 0,
        "scheduler.params.warmup_max_lr": settings.learning_rate,
        "scheduler.params.warmup_num_steps": warmup_steps(settings, steps),
        "scheduler.params.total_num_steps": steps,
        "zero_optimization.reduce_bucket_size": hidden_size**2,
    }
    for name, size in (
        ("prefetch_bucket_size", 0.9 * hidden_size**2),
        ("param_persistence_threshold", 10 * hidden_size),
    ):
        known |= dict.fromkeys((f"{_ZERO}.{name}", f"{_ZERO}.stage3_{name}"), int(size))

    def filled(value: Any, place: str) -> Any:
        if isinstance(value, dict):
            return {key: filled(item, f"{place}.{key}".lstrip(".")) for key, item in value.items()}
        if value == AUTO and place not in known and place.partition(".")[0] not in _WITH_DEFAULTS:
            raise InputError(f'{settings.deepspeed}: {place} cannot be "auto"; give it a value')
        return known.get(place, value) if value == AUTO or place in _SETTINGS else value

    return _laid_over(_defaults(settings), filled(own, ""))


def _defaults(settings: LearnerSettings) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": settings.zero_stage,
        "reduce_bucket_size": _BUCKET,
        "allgather_bucket_size": _BUCKET,
    }
    if settings.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    if settings.offload == "all":
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    return {
        "train_micro_batch_size_per_gpu": settings.per_device_train_batch_size,
        "gradient_accumulation_steps": settings.gradient_accumulation_steps,
        "gradient_clipping": settings.max_grad_norm,
        "bf16": {"enabled": settings.bf16},
        "fp16": {"enabled": settings.fp16},
        "zero_optimization": zero,
        # torch's fused AdamW serves for offload, so nothing has to be compiled.
        "zero_force_ds_cpu_optimizer": False,
    }


def _laid_over(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    both = {key for key in base if isinstance(base[key], dict) and isinstance(top.get(key), dict)}
    return base | top | {key: _laid_over(base[key], top[key]) for key in both}


def _get(config: Any, place: str) -> Any:
    for key in place.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config
