"""`vllm serve`, through its completions route. Written from the source of vLLM 0.36."""

import json
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import httpx
import huggingface_hub

from engine.core.files import read_object
from engine.models import checkpoint
from engine.models.servers.program import ADAPTER, MODEL, Ask, Program, Room, Written, flags

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MAX_STOPS = 4
_CACHE_TOKENS = re.compile(r'^vllm:cache_config_info\{.*\bkv_cache_size_tokens="(\d+)"', re.MULTILINE)


class Vllm(Program):
    route = "/v1/completions"

    def arguments(self) -> list[str]:
        settings = self.settings
        model = flags(
            served_model_name=MODEL,
            dtype=settings.dtype,
            max_model_len=self.context,
            hf_overrides=json.dumps(self.overrides) if self.overrides else None,
            tensor_parallel_size=settings.tensor_parallel,
            # It must not look for GPUs in the Ray cluster that its owner is part of.
            distributed_executor_backend="mp" if settings.tensor_parallel > 1 else None,
            max_num_seqs=settings.max_batch_size,
            kv_cache_memory_bytes=self.cache_bytes and self.cache_bytes // settings.tensor_parallel,
            gpu_memory_utilization=self.gpu_share if self.gpu_share < 1 else None,
            # Each request says how to sample, and the model's config would cap its length.
            generation_config="vllm",
            structured_outputs_config=json.dumps({"backend": "guidance"}),
            enable_prompt_tokens_details=True,
            disable_uvicorn_access_log=True,
        )
        return ["serve", self.path, *model, *self._adapter_flags()]

    def _adapter_flags(self) -> list[str]:
        if self.live_rank:
            # The version before stays in host memory. Log-probabilities are those after the temperature and the mask.
            return _lora_flags(self.live_rank, max_cpu_loras=2, logprobs_mode="processed_logprobs")
        if path := self.lora_path:
            return _lora_flags(adapter_rank(path), lora_modules=json.dumps({"name": ADAPTER, "path": path}))
        return []

    def environment(self, inherited: dict[str, str], key: str) -> dict[str, str]:
        # The key does not guard the routes of the development mode, which can replace the weights.
        closed = {"VLLM_SERVER_DEV_MODE": "0", "VLLM_NO_USAGE_STATS": "1"}
        adapters = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1" if self.live_rank else "0"}
        return inherited | closed | adapters | {"VLLM_API_KEY": key, "VLLM_HOST_IP": "127.0.0.1"}

    def examine(self, client: httpx.Client) -> Room:
        context = client.get("/v1/models").raise_for_status().json()["data"][0]["max_model_len"]
        tokens = _CACHE_TOKENS.search(client.get("/metrics").text)
        return Room(context, self.searches_in(int(tokens[1])) if tokens else None)

    def body(self, ask: Ask) -> dict[str, Any]:
        return asdict(ask.sampling) | {
            "model": ask.weights.name if ask.weights else ADAPTER if self.lora_path else MODEL,
            "prompt": ask.tokens,
            "max_tokens": ask.limit,
            "seed": ask.seed,
            "stop": ask.stop[:_MAX_STOPS],
            "stop_token_ids": self.end_tokens,
            "skip_special_tokens": False,
            "structured_outputs": {"grammar": ask.grammar} if ask.grammar else None,
            "logprobs": ask.alternatives if ask.logprobs else None,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "stream": ask.stream,
            "stream_options": {"include_usage": True} if ask.stream else None,
        }

    def read(self, reply: Any) -> Written:
        """A stream has its usage in a last event, which has no choice."""
        cached = ((reply.get("usage") or {}).get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        if not reply["choices"]:
            return Written(cached=cached)
        choice = reply["choices"][0]
        scores = choice.get("logprobs") or {}
        likeliest = [
            {int(name.removeprefix("token_id:")): logprob for name, logprob in (step or {}).items()}
            for step in scores.get("top_logprobs", ())
        ]
        return Written(list(choice["token_ids"]), scores.get("token_logprobs", []), likeliest, cached)


def adapter_rank(path: str) -> int:
    """The highest rank in the PEFT adapter of a folder, a URI or a hub name."""
    path, name = checkpoint.on_disk(path), checkpoint.ADAPTER
    config = read_object(Path(path, name) if os.path.isdir(path) else huggingface_hub.hf_hub_download(path, name))
    return max([config.get("r", 8), *(config.get("rank_pattern") or {}).values()])


def _lora_flags(rank: int, **more: object) -> list[str]:
    return flags(enable_lora=True, max_lora_rank=next((each for each in _LORA_RANKS if each >= rank), rank), **more)
