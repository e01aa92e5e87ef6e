"""What is settled about a runtime before anything starts: the settings that it refuses, and its identity."""

import hashlib
import os
import re
import shlex
from pathlib import Path

from engine.core.errors import InputError
from engine.models.checkpoint import sampled
from engine.models.settings import ModelSettings

BUILTIN, VLLM, SGLANG, LLAMA = "builtin", "vllm", "sglang", "llama-server"
_FOR_SERVERS = ("tensor_parallel", "gguf", "server_program", "server_flags")
# These would open the server to others, or shut its owner out.
_OWN_FLAGS = ("--host", "--port", "--uds", "--grpc-port", "--api-key", "--api-key-file", "--admin-api-key", "--config")
_SERVER_DTYPES = ("auto", "float32", "bfloat16", "float16")
_FIRST_PART = re.compile(r"-00001(?=-of-(\d{5})\.gguf$)")


def with_runtime(settings: ModelSettings, *, local: bool) -> ModelSettings:
    """The settings with paths that any process finds. Raises `InputError` for one that the runtime would not honour."""
    if settings.runtime == BUILTIN:
        for name in _FOR_SERVERS:
            if getattr(settings, name) != ModelSettings.model_fields[name].default:
                runtimes = LLAMA if name == "gguf" else f"{VLLM}, {SGLANG} or {LLAMA}"
                raise InputError(f"--{name} needs --runtime {runtimes}")
        return settings
    if refusal := _refusal(settings) if local else "it runs a --model, and no other --backbone_model":
        raise InputError(f"--runtime {settings.runtime}: {refusal}")
    paths = {"gguf": settings.gguf, "server_program": os.sep in (program := settings.server_program or "") and program}
    return settings.model_copy(update={n: os.path.abspath(os.path.expanduser(p)) for n, p in paths.items() if p})


def _refusal(settings: ModelSettings) -> str | None:
    if own := [word for word in further_flags(settings) if word.partition("=")[0].replace("_", "-") in _OWN_FLAGS]:
        return f"--server_flags cannot hold {own[0].partition('=')[0]}, since Toolgrove sets the address and the key"
    if settings.given().get("speculate"):
        return "--speculate is the built-in runtime's; ask for the server's own in --server_flags"
    if settings.device == "cpu" and settings.tensor_parallel > 1:
        return "--tensor_parallel counts GPUs, so it does not go with --device cpu"
    if settings.runtime == LLAMA:
        if not settings.gguf:
            return "--gguf is needed: the model's weights as a GGUF file"
        if settings.dtype != "auto":
            return "the GGUF file decides the precision, so leave out --dtype"
        return settings.lora_path and "it cannot read a PEFT adapter; merge that into the model before making the GGUF"
    if settings.gguf:
        return f"--gguf is for {LLAMA}"
    if settings.dtype not in _SERVER_DTYPES:
        return f"--dtype {settings.dtype} is the built-in runtime's; use --server_flags or a quantized model"
    if settings.runtime == VLLM and settings.device == "cpu":
        return "its build decides the device, so leave out --device cpu"
    return None


def further_flags(settings: ModelSettings) -> list[str]:
    """They are split as a shell would split them, but never reach one."""
    try:
        return shlex.split(settings.server_flags or "")
    except ValueError as error:
        raise InputError(f"--server_flags: {error}") from None


def runtime_identity(settings: ModelSettings) -> str:
    """What follows the model's own identity. The built-in runtime adds nothing, as in runs that know no other."""
    if settings.runtime == BUILTIN:
        return ""
    weights = f" as GGUF {_gguf_identity(settings.gguf)}" if settings.gguf else ""
    # A flag may hold a key, so they are known by a digest.
    flags = further_flags(settings)
    digest = f" with flags {hashlib.sha256(ascii(flags).encode()).hexdigest()[:8]}" if flags else ""
    return f"{weights} on {settings.runtime}{digest}"


def _gguf_identity(path: str) -> str:
    """A large model comes in several files, of which the first is named."""
    count = int(split[1]) if (split := _FIRST_PART.search(path)) else 1
    parts = [Path(_FIRST_PART.sub(f"-{number:05}", path)) for number in range(1, count + 1)]
    try:
        with open(path, "rb") as stream:
            if stream.read(4) != b"GGUF":
                raise InputError(f"{path}: not a GGUF file")
        return sampled(parts)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
