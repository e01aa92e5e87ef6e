"""llama.cpp's `llama-server`, through its own route for completions. An ordinary build cannot read our grammars."""

import json
import re
from typing import Any

import httpx
import numpy as np
import psutil

from engine.core.errors import InputError
from engine.models.servers.program import Ask, Program, Room, Written, flags

#: Each slot takes the memory of a whole context at the start, so there are no more unless `--cache_gb` is given.
_DEFAULT_SLOTS = 8
# The order of `Sampling`.
_SAMPLERS = ("penalties", "top_k", "temperature", "top_p", "min_p")
_FIELDS = ("tokens", "completion_probabilities", "timings")
# A stop text costs the log-probabilities of its tokens. Where those are wanted, short runs take its place.
_RUN_WITHOUT_STOPS = 32
# Some releases parse each reply as a chat message, and fail on one that starts inside a character. This reads nothing.
_NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
_OUT_OF_REACH = 1000
_PROBE = "Which tool gives the tides of 42 harbours"
# A key of the header, the type of a string, and the low byte of its length.
_ARCHITECTURE = re.compile(rb"general\.architecture\x08\0{3}(.)\0{7}", re.DOTALL)


class LlamaServer(Program):
    route = "/completion"
    takes_grammars = False
    # Its stream leaves out every token that ends inside a character.
    streams = False

    def arguments(self) -> list[str]:
        slots = self._slots()
        model = flags(model=self.settings.gguf, parallel=slots, ctx_size=slots * self.context, threads=self.threads)
        fixed = flags(no_context_shift=True, special=True, offline=True, no_webui=True, no_slots=True)
        return [*model, *self._devices(), *(self._rope() if self.overrides else ()), *fixed]

    def _slots(self) -> int:
        need = self.context * self.bytes_per_token
        room = self.cache_bytes or psutil.virtual_memory().available // 4
        slots = min(room // need, self.settings.max_batch_size)
        if not self.cache_bytes:
            return min(max(slots, 1), _DEFAULT_SLOTS)
        if not slots:
            raise InputError(
                f"one context needs {need / 2**30:.3g} GiB; raise --cache_gb, or lower --max_sequence_length"
            )
        return slots

    def _devices(self) -> list[str]:
        """Every layer goes on the GPU, if there is one: a model that does not fit must fail, and not crawl."""
        device, count = self.settings.device, self.settings.tensor_parallel
        if device == "cpu":
            return flags(device="none")
        named = ",".join(f"CUDA{index}" for index in range(count)) if device == "cuda" or count > 1 else None
        return flags(device=named, n_gpu_layers="all", split_mode="tensor" if count > 1 else None)

    def _rope(self) -> list[str]:
        """The server holds a slot to the context in the GGUF's header, so that is replaced too."""
        with open(str(self.settings.gguf), "rb") as stream:
            header = stream.read(1 << 16)
        if not (found := _ARCHITECTURE.search(header)):
            raise InputError(f"{self.settings.gguf}: it names no architecture, so its context cannot be stretched")
        architecture = header[found.end() :][: ord(found[1])].decode(errors="replace")
        length = f"{architecture}.context_length=int:{self.context}"
        return flags(rope_scaling="linear", rope_scale=self.config.rope_parameters["factor"], override_kv=length)

    def environment(self, inherited: dict[str, str], key: str) -> dict[str, str]:
        # Such variables stand for flags, which a rerun could not be compared by.
        kept = {name: value for name, value in inherited.items() if not name.startswith("LLAMA_ARG_")}
        return kept | {"LLAMA_API_KEY": key}

    def examine(self, client: httpx.Client) -> Room:
        properties = client.get("/props").raise_for_status().json()
        spelt = client.post("/detokenize", json={"tokens": self.tokenizer.hf.encode(_PROBE, add_special_tokens=False)})
        if spelt.is_error or spelt.json()["content"].strip() != _PROBE:
            raise InputError(f"{self.settings.gguf}: its vocabulary is not that of {self.settings.model_path}")
        return Room(properties["default_generation_settings"]["n_ctx"], properties["total_slots"])

    def body(self, ask: Ask) -> dict[str, Any]:
        sampling = ask.sampling
        # The GGUF may not mark all the end tokens of the generation config.
        stop = [*ask.stop, *(self.tokenizer.decode([token]) for token in self.end_tokens)]
        return {
            "prompt": ask.tokens,
            "n_predict": min(ask.limit, _RUN_WITHOUT_STOPS) if ask.logprobs else ask.limit,
            "stop": [] if ask.logprobs else stop,
            "samplers": _SAMPLERS,
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": 0 if sampling.repetition_penalty == 1 else self.context,
            "top_k": sampling.top_k if sampling.temperature else 1,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "seed": ask.seed,
            "logit_bias": [] if ask.allowed is None else _bias(ask.allowed, sampling.repetition_penalty),
            "n_probs": max(ask.alternatives, 1) if ask.logprobs else 0,
            "cache_prompt": True,
            "return_tokens": True,
            "chat_parser": _NO_PARSER,
            "response_fields": _FIELDS,
        }

    def read(self, reply: Any) -> Written:
        """A token that ends inside a character is not among the probabilities."""
        known = (reply.get("completion_probabilities") or [])[::-1]
        steps: list[Any] = [known.pop() if known and known[-1]["id"] == id else {} for id in reply["tokens"]]
        likeliest = [{each["id"]: each["logprob"] for each in step.get("top_logprobs", ())} for step in steps]
        return Written(reply["tokens"], [step.get("logprob") for step in steps], likeliest, reply["timings"]["cache_n"])


def _bias(allowed: np.ndarray, penalty: float) -> list[tuple[int, int | bool]]:
    """Lift the allowed tokens or ban the others, whichever is the shorter list. A penalty would scale the lift."""
    if penalty == 1 and allowed.mean() < 0.5:
        return [(token, _OUT_OF_REACH) for token in np.flatnonzero(allowed).tolist()]
    return [(token, False) for token in np.flatnonzero(~allowed).tolist()]
