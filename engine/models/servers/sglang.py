"""`sglang serve`, through its own route for generation. Written from the source of SGLang 1.0."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import httpx

from engine.models.servers.program import ADAPTER, Ask, Program, Room, Written, flags

# SGLang keeps the last few tokens of its context from a prompt, so it is given these beyond ours. None is ever used.
_SPARE_TOKENS = 64


class Sglang(Program):
    route = "/generate"

    def arguments(self) -> list[str]:
        settings = self.settings
        model = flags(
            model_path=self.path,
            dtype=settings.dtype,
            device=None if settings.device == "auto" else settings.device,
            context_length=self.context + _SPARE_TOKENS,
            json_model_override_args=json.dumps(self.overrides) if self.overrides else None,
            tp_size=settings.tensor_parallel,
            max_running_requests=settings.max_batch_size,
            max_total_tokens=self.cache_bytes and max(self.cache_bytes // self.bytes_per_token, 1),
            lora_paths=self.lora_path and f"{ADAPTER}={self.lora_path}",
            grammar_backend="llguidance",
            # Each event of a stream would otherwise repeat all those before it.
            incremental_streaming_output=True,
            log_level_http="warning",
        )
        return ["serve", *model]

    def environment(self, inherited: dict[str, str], key: str) -> dict[str, str]:
        return inherited | {
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
            # Log-probabilities are the model's, before the temperature.
            "SGLANG_RETURN_ORIGINAL_LOGPROB": "1",
        }

    def key_arguments(self, key: str, private: Path) -> list[str]:
        (file := private / "key.yaml").write_text(json.dumps({"api-key": key}))
        return flags(config=file)

    def examine(self, client: httpx.Client) -> Room:
        info = client.get("/server_info").raise_for_status().json()
        return Room(info["max_req_input_len"], self.searches_in(info["max_total_num_tokens"]))

    def body(self, ask: Ask) -> dict[str, Any]:
        sampling = asdict(ask.sampling) | {
            "top_k": ask.sampling.top_k or -1,
            "max_new_tokens": ask.limit,
            "sampling_seed": ask.seed,
            "stop": ask.stop,
            "stop_token_ids": self.end_tokens,
            "skip_special_tokens": False,
            # With llguidance, this field takes Lark too.
            "ebnf": ask.grammar,
        }
        adapter = ADAPTER if self.lora_path else None
        return {
            "input_ids": ask.tokens,
            "sampling_params": sampling,
            "return_logprob": ask.logprobs,
            "top_logprobs_num": ask.alternatives,
            "lora_path": adapter,
            "stream": ask.stream,
        }

    def read(self, reply: Any) -> Written:
        about = reply["meta_info"]
        logprobs = [logprob for logprob, *_ in about.get("output_token_logprobs") or ()]
        # JSON has no infinity, so a token that a grammar rules out comes with a null.
        steps = about.get("output_top_logprobs") or ()
        likeliest = [{token: -math.inf if its is None else its for its, token, _ in step or ()} for step in steps]
        return Written(list(reply["output_ids"]), logprobs, likeliest, about.get("cached_tokens") or 0)
