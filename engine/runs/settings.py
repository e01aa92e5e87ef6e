"""Every setting of a run. The command's flags, the YAML keys and the API's keywords are these fields."""

import datetime
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from pydantic import InstanceOf, field_validator

from engine.core.errors import validated
from engine.core.secrets import keys_in_url
from engine.models.export import with_export
from engine.models.remote.keys import Key
from engine.runs.given import Config, layers
from engine.runs.key_owners import OPENAI, overlaid
from engine.runs.options import (
    FILES,
    LOCAL,
    MODEL,
    REMOTE,
    RUNNING,
    SEARCH,
    TASKS,
    Options,
    PathText,
    Texts,
    free,
    option,
)
from engine.runs.retrieval_settings import RetrievalSettings
from engine.search.strategies import strategy_for
from engine.tasks.registry import BUILT_IN
from engine.tasks.suite import MAX_CASES, Suite

FormatName = Literal["toolllama", "hermes", "xlam", "native"]
_Kind = TypeVar("_Kind", bound=Options)

_ENVIRONMENT = {
    "service_url": ("SERVICE_URL",),
    "toolbench_key": ("TOOLBENCH_KEY",),
    "rapidapi_key": ("RAPIDAPI_KEY",),
    "openai_key": ("OPENAI_KEY", "OPENAI_API_KEY"),
    "base_url": ("OPENAI_BASE_URL",),
    "api_pool_file": ("API_POOL_FILE",),
    "ray_address": ("RAY_ADDRESS",),
}


class Settings(RetrievalSettings):
    input_query_file: PathText | None = free(FILES, "queries, as JSON or JSON Lines")
    output_answer_file: PathText | None = free(FILES, "the run's folder: a path, or a URI such as s3://…")
    limit: int | None = free(FILES, "run only the first so many queries", ge=1)
    overwrite: bool = free(FILES, "delete the folder's earlier results instead of resuming", False)
    forget_calls: bool = free(
        FILES, "with --overwrite, also delete the journal: its irreversible calls are made again", False
    )
    unchanged: Texts = free(
        FILES, "use stored work though these differ, such as `endpoint` for a server that moved", []
    )

    task: str | InstanceOf[Suite] | None = free(TASKS, f"a suite to run: {', '.join(BUILT_IN)}, or file.py:name")
    question: str | None = free(TASKS, "run this one question, with the tools or in the suite's environment")
    task_split: Literal["train", "test"] = option(TASKS, "test has tools or values that train lacks", "test")
    task_cases: int | None = free(TASKS, "how many cases to draw (default: the suite's size)", ge=1, le=MAX_CASES)
    task_seed: int = option(TASKS, "the seed of the cases", 0)

    method: str = option(SEARCH, "CoT@<n>, DFS_woFilter_w<k> (DFSDT) or DFS_w<k> (ranked)", "CoT@1")
    single_chain_max_step: int = option(
        SEARCH,
        "depth limit: a thought counts 1, a call 2; twice the default in a model's own protocol",
        12,
        ge=1,
        le=200,
    )
    max_query_count: int = option(SEARCH, "model calls for one query", 200, ge=1, le=100_000)
    max_tool_calls: int | None = option(SEARCH, "tool calls for one query", ge=0)
    max_total_tokens: int | None = option(SEARCH, "prompt and reply tokens for one query", ge=1)
    max_seconds: float | None = option(SEARCH, "time for one query", gt=0)
    max_parallel_calls: int = option(SEARCH, "calls in one reply", 8, ge=1, le=64)
    text_is_answer: bool | None = option(
        SEARCH, "take a reply without a call as the answer (default: but for ToolLLaMA's format and models of your own)"
    )
    seed: int = option(SEARCH, "the seed that all others derive from", 0)
    compat: Literal["toolbench"] | None = option(SEARCH, "keep ToolBench's schemas, codes and arithmetic")

    backbone_model: str | Callable[[], Any] = free(
        MODEL,
        "toolllama (any local model), chatgpt_function, davinci, or file.py:name of your own",
        "toolllama",
    )
    format: Literal["auto"] | FormatName = free(
        MODEL, "auto is the model's chat template if that supports tools, else toolllama", "auto"
    )
    protocol: Literal["auto", "own", "finish"] = free(
        MODEL, "how an attempt ends: in the model's own way, with plain text, or by calling Finish", "auto"
    )
    prompt_pack: PathText | None = free(MODEL, "a YAML file of prompt wording and examples")
    temperature: float | None = option(MODEL, "0 is greedy (default: the model's own; retries sample)", ge=0, le=5)
    max_new_tokens: int | None = option(MODEL, "tokens in one reply (default: 512, chat 1024)", ge=1, le=1 << 17)
    reasoning: bool | None = option(MODEL, "let the model reason before it replies (default: as its template does)")
    max_reasoning_tokens: int = option(MODEL, "tokens of reasoning before one reply", 4096, ge=0, le=1 << 17)
    today: datetime.date | None = option(MODEL, "the date for the hermes format's date line")

    model_path: PathText | None = free(LOCAL, "a Hugging Face model: its hub name or its folder")
    lora: bool = free(LOCAL, "use the adapter at --lora_path", False)
    lora_path: PathText | None = free(LOCAL, "a PEFT adapter, merged into the model")
    max_sequence_length: int | None = option(
        LOCAL,
        "the context; RoPE is scaled to reach it (default: 8192, or the model's if less)",
        ge=16,
        le=1 << 21,
    )
    max_source_sequence_length: int | None = option(
        LOCAL, "the context that the base model was trained with (default: from its config)", ge=16
    )
    grammar: bool = option(LOCAL, "have invalid calls written again, held to the offered names and schemas", True)
    device: Literal["auto", "cpu", "cuda"] = free(LOCAL, "auto takes a GPU if there is one", "auto")
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] = option(
        LOCAL, "auto is float32 on a CPU and 16 bits on a GPU; int8 is faster on a CPU, and lossy", "auto"
    )
    cache_gb: float | None = free(LOCAL, "GiB of key-value cache for each replica (default: by free memory)", gt=0)
    speculate: bool = free(LOCAL, "guess tokens from the prompt and check them; the output is the same", True)
    max_batch_size: int = free(LOCAL, "requests in one step", 64, ge=1, le=4096)

    chatgpt_model: str | None = option(REMOTE, "the model's name at the endpoint (default: gpt-4-turbo-2024-04-09)")
    base_url: str | None = free(REMOTE, "the endpoint, as http://127.0.0.1:8000/v1", repr=False)
    openai_key: Key | None = free(REMOTE, "the endpoint's key")
    api_pool_file: PathText | None = free(REMOTE, "a JSON list of {api_key, api_base, organization}")
    legacy_functions: bool = option(REMOTE, "send `functions` instead of `tools`", False)
    max_retries: int = free(REMOTE, "further tries after a passing failure", 6, ge=0, le=100)
    request_timeout: float = free(REMOTE, "seconds for one request", 600, gt=0)

    local: bool = free(RUNNING, "run in this process, without Ray", False)
    ray_address: str | None = free(RUNNING, "a cluster to join; `local` always starts an embedded Ray")
    num_thread: int | None = free(RUNNING, "searches in flight (default: 16, or 64 for each GPU)", ge=1, le=65_536)
    num_actors: int | None = free(RUNNING, "search actors (default: one for 64 searches in flight)", ge=1, le=4096)
    num_replicas: int | None = free(RUNNING, "model replicas (default: one for each GPU, or 1)", ge=1, le=4096)
    disable_tqdm: bool = free(RUNNING, "show no progress", False)

    @field_validator("method")
    @classmethod
    def _known_method(cls, method: str) -> str:
        strategy_for(method)
        return method

    def secrets(self) -> list[str]:
        keys = (self.openai_key, self.toolbench_key, self.rapidapi_key)
        urls = (self.base_url, self.service_url, self.output_answer_file, self.record, self.replay, self.index_dir)
        return [
            *(key.get_secret_value() for key in keys if key),
            *(key for url in urls for key in keys_in_url(url or "")),
        ]


def environment_names(name: str) -> tuple[str, ...]:
    return _ENVIRONMENT.get(name, ())


def load_settings(given: Mapping[str, Any], config: Config = None) -> Settings:
    """What is given wins over the YAML file, and that over the environment. Empty text means not set."""
    found: dict[str, Any] = {}
    for name, variables in _ENVIRONMENT.items():
        if value := next(filter(None, map(os.environ.get, variables)), None):
            found[name] = value
    values: dict[str, Any] = {}
    for place, layer in layers(Settings.model_fields, given, config):
        validated(Settings, layer, place)
        values = overlaid(values, layer)
    return validated(Settings, with_export(overlaid(found, values, {"base_url": OPENAI})))


def load_with_shared(kind: type[_Kind], shared: Sequence[str], given: Mapping[str, Any], config: Config) -> _Kind:
    """Another job's settings, whose field `shared` holds those of a run that are named in `shared`."""
    known = [*(name for name in kind.model_fields if name != "shared"), *shared]
    values: dict[str, Any] = {}
    for _, layer in layers(known, given, config, what="a setting here"):
        values = overlaid(values, layer)
    run = load_settings({name: values.pop(name) for name in shared if name in values})
    return validated(kind, values | {"shared": run})
