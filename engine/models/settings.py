"""The settings of a model, in the parts that different jobs need, and the keys for its endpoint."""

import datetime
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel

from engine.core.errors import InputError, keys_in_url, validated
from engine.core.files import read_records
from engine.core.options import LOCAL, MODEL, REMOTE, SEARCH, Device, Key, LocalPath, Options, PathText, free, option
from engine.models.checkpoint import with_export

#: The SDK sends no request without a key, and local servers take any.
NO_KEY = "EMPTY"


class PromptSettings(Options):
    """These decide what a model is shown. They are enough to write prompts without running it."""

    format: str = free(MODEL, "native (the chat template), hermes, xlam, toolllama or file.py:name", "auto")
    protocol: Literal["auto", "own", "finish"] = free(
        MODEL, "how an attempt ends: in the model's own way, with plain text, or by calling Finish", "auto"
    )
    prompt_pack: PathText | None = free(MODEL, "a YAML file of prompt wording and examples")
    today: datetime.date | None = option(
        MODEL, "the date that the hermes format, or a call accuracy run, tells the model"
    )
    model_path: PathText | None = free(LOCAL, "a Hugging Face model to run: its hub name or its folder")


class EndpointSettings(Options):
    base_url: str | None = free(
        REMOTE, "the endpoint, as http://127.0.0.1:8000/v1", repr=False, env=["OPENAI_BASE_URL"]
    )
    openai_key: Key | None = free(REMOTE, "the endpoint's key", env=["OPENAI_KEY", "OPENAI_API_KEY"])
    api_pool_file: PathText | None = free(
        REMOTE, "a JSON list of {api_key, api_base, organization}", env=["API_POOL_FILE"]
    )
    max_retries: int = free(REMOTE, "further tries after a passing failure", 6, ge=0, le=100)
    request_timeout: float = free(REMOTE, "seconds for one request", 600, gt=0)


class DeviceSettings(Options):
    device: Device = free(LOCAL, "auto takes a GPU if there is one", "auto")
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] = option(
        LOCAL, "auto is float32 on a CPU and 16 bits on a GPU; int8 is faster on a CPU, and lossy", "auto"
    )


class ModelSettings(DeviceSettings, EndpointSettings, PromptSettings):
    """These are all that it takes to run a model, whether it searches, judges or plays a tool."""

    backbone_model: str | Callable[[], Any] = free(
        MODEL, "toolllama (any local model), chatgpt_function, davinci, or file.py:name of your own", "toolllama"
    )
    temperature: float | None = option(MODEL, "0 is greedy (default: the model's own; retries sample)", ge=0, le=5)
    max_new_tokens: int | None = option(MODEL, "tokens in one reply (default: 512, chat 1024)", ge=1, le=1 << 17)
    reasoning: bool | None = option(MODEL, "let the model reason before it replies (default: as its template does)")
    max_reasoning_tokens: int = option(MODEL, "tokens of reasoning before one reply", 4096, ge=0, le=1 << 17)

    max_parallel_calls: int = option(SEARCH, "calls in one reply", 8, ge=1, le=64)
    text_is_answer: bool | None = option(
        SEARCH, "take a reply without a call as the answer (default: but for ToolLLaMA's format and models of your own)"
    )
    seed: int = option(SEARCH, "the seed that all others derive from", 0)
    compat: Literal["toolbench"] | None = option(SEARCH, "keep ToolBench's schemas, codes and arithmetic")

    lora: bool = free(LOCAL, "use the adapter at --lora_path", False)
    lora_path: PathText | None = free(LOCAL, "a PEFT adapter, merged into the model")
    max_sequence_length: int | None = option(
        LOCAL, "the context; RoPE is scaled to reach it (default: 8192, or the model's if less)", ge=16, le=1 << 21
    )
    full_context: bool = option(LOCAL, "make the default context all that the model has, in place of 8192", False)
    max_source_sequence_length: int | None = option(
        LOCAL, "the context that the base model was trained with (default: from its config)", ge=16
    )
    grammar: bool = option(LOCAL, "have invalid calls written again, held to the offered names and schemas", True)
    cache_gb: float | None = free(LOCAL, "GiB of key-value cache for each replica (default: by free memory)", gt=0)
    speculate: bool = free(LOCAL, "guess tokens from the prompt and check them; the output is the same", True)
    max_batch_size: int = free(LOCAL, "requests in one step", 64, ge=1, le=4096)

    # A rerun must keep the runtime, the GGUF and the flags. They are part of the model's identity, and not pinned here.
    runtime: Literal["builtin", "vllm", "sglang", "llama-server"] = free(
        LOCAL, "what runs the weights: Toolgrove itself, or a server that each replica starts", "builtin"
    )
    tensor_parallel: int = free(LOCAL, "GPUs that each replica's server spreads the model over", 1, ge=1, le=64)
    gguf: LocalPath | None = free(LOCAL, "the weights for llama-server; --model still gives the tokenizer")
    server_program: LocalPath | None = free(LOCAL, "the server's program (default: the runtime's name, on the PATH)")
    server_flags: str | None = free(LOCAL, 'more flags for the server, as in --server_flags="--quantization fp8"')

    chatgpt_model: str | None = option(REMOTE, "a model to ask at --base_url, in place of --model")
    legacy_functions: bool = option(REMOTE, "send `functions` instead of `tools`", False)

    @classmethod
    def completed(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "chatgpt_model" not in values or "backbone_model" in values:
            return with_export(values)
        if "model_path" in values:
            raise InputError("give either --model or --remote_model")
        return values | {"backbone_model": "chatgpt_function"}


class Credential(BaseModel):
    api_key: Key
    api_base: str | None = None
    organization: str | None = None

    def secrets(self) -> list[str]:
        key = self.api_key.get_secret_value()
        return [*([] if key == NO_KEY else [key]), *keys_in_url(self.api_base or "")]


def read_pool(path: str) -> list[Credential]:
    pool = []
    for number, record in enumerate(read_records(path), 1):
        pool.append(validated(Credential, record, f"{path}: entry {number}"))
        if not pool[-1].api_key.get_secret_value():
            raise InputError(f"{path}: entry {number}: api_key is empty")
    if not pool:
        raise InputError(f"{path}: the file lists no key")
    return pool
