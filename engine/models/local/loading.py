"""Load a causal model with its adapter, its RoPE scaling, and a precision that suits the device."""

from typing import Any

import psutil
import torch
import transformers

from engine.core.errors import InputError
from engine.models.checkpoint import Checkpoint, on_disk
from engine.models.context import load_config
from engine.models.local.fused.runner import is_llama_style
from engine.models.local.widened import stored_in_bfloat16, widen
from engine.models.tokenizer import loading


def load_model(checkpoint: Checkpoint) -> tuple[Any, int]:
    """Return the model and its context length."""
    device = choose_device(checkpoint.device)
    config, context = load_config(checkpoint)
    dtype = _dtype(checkpoint.dtype, device)
    for_kernel = (device, dtype) == ("cpu", torch.float32) and is_llama_style(config) and not checkpoint.lora_path
    narrow = for_kernel and stored_in_bfloat16(on_disk(checkpoint.path))
    model = load_weights(checkpoint.path, config, dtype=torch.bfloat16 if narrow else dtype, device_map=device)
    if narrow:
        widen(model)
    if checkpoint.lora_path:
        import peft

        with loading(checkpoint.lora_path):
            model = peft.PeftModel.from_pretrained(model, on_disk(checkpoint.lora_path)).merge_and_unload()
    return model.eval().requires_grad_(False), context


def load_weights(path: str, config: Any, **options: Any) -> Any:
    transformers.logging.disable_progress_bar()
    with loading(path):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            on_disk(path), config=config, trust_remote_code=False, output_loading_info=True, **options
        )
    if report["missing_keys"]:
        raise InputError(f"{path}: the weights lack {min(report['missing_keys'])}")
    # An adapter names its base by this, and must not name one machine's copy.
    model.name_or_path = path
    return model


def default_cache_bytes(device: torch.device, gpu_share: float = 1) -> int:
    """Most of what a GPU has left after the weights; a quarter of the free memory on a CPU."""
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0] * 0.8 * gpu_share)
    return psutil.virtual_memory().available // 4


def choose_device(name: str) -> str:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: torch finds no GPU")
    return "cuda" if name != "cpu" and torch.cuda.is_available() else "cpu"


def _dtype(name: str, device: str) -> torch.dtype:
    if name not in ("auto", "int8"):
        return getattr(torch, name)
    if device == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
