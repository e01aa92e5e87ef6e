"""How near the runner comes to the machine's limits, in prefill and in decoding apart.

Prefill is that of each search's longest prompt, from an empty cache. Decoding then goes on from all of them at once.
"""

import json
import math
import pickle
import sys
from itertools import accumulate, pairwise
from pathlib import Path
from time import perf_counter

import torch
import transformers

from benchmarks.machine import cores
from benchmarks.workload import Workload
from engine.models.checkpoint import Checkpoint
from engine.models.local.choice import choose_runner
from engine.models.local.loading import load_model
from engine.models.local.runner import Feed, State

DECODING_STEPS = 64


def share(seconds: float, tokens: int, operations: float, traffic: float, gops: float, bandwidth: float) -> dict:
    """The limit is the arithmetic at the peak rate or the reading at full bandwidth, whichever takes longer."""
    least = {"arithmetic": operations / gops / 1e9, "memory": traffic / bandwidth / 1e9}
    return {
        "tokens": tokens,
        "seconds": round(seconds, 2),
        "gops": round(operations / seconds / 1e9, 1),
        "gb_per_second": round(traffic / seconds / 1e9, 1),
        "bound_by": max(least, key=least.get),
        "share_of_limit": round(max(least.values()) / seconds, 3),
    }


@torch.inference_mode()
def phases(workload: Workload, dtype: str, machine: dict) -> dict:
    int8 = dtype == "int8"
    # All of int8's arithmetic is held against the 8-bit rate, though attention has more bits.
    peak = machine.get(f"{dtype}_gops", machine["float32_gops"]), machine["memory_gb_per_second"]
    torch.set_num_threads(cores())
    model, context = load_model(Checkpoint(path=workload.model, device="cpu"))
    config, head = model.config, model.lm_head.weight.numel()
    layers = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim == 2)
    weight_bytes = (
        1 if int8 else (transformers.AutoConfig.from_pretrained(workload.model).dtype or model.dtype).itemsize
    )
    # A token's query meets each earlier key, and its weights each earlier value.
    pair = 4 * config.num_hidden_layers * config.num_attention_heads * model.model.layers[0].self_attn.head_dim
    runner = choose_runner(model, context, int8=int8)

    prompts = [max((step.prompt for step in search), key=len) for search in workload.searches]
    prompts = [prompt[: context - DECODING_STEPS] for prompt in prompts]
    bounds = [0, *accumulate(math.ceil((len(prompt) + DECODING_STEPS) / runner.page_tokens) for prompt in prompts)]
    runner.allocate(bounds[-1])
    states = [State(list(range(*ends))) for ends in pairwise(bounds)]
    runner.forward([Feed(State(states[0].pages), prompts[0][:16], 1)])
    started = perf_counter()
    for state, prompt in zip(states, prompts, strict=True):
        for start in range(0, len(prompt), runner.step_tokens):
            chunk = prompt[start : start + runner.step_tokens]
            runner.forward([Feed(state, chunk, int(start + len(chunk) == len(prompt)))])
    prefilled = perf_counter()
    for step in range(DECODING_STEPS):
        runner.forward([Feed(state, [prompt[step]], 1) for state, prompt in zip(states, prompts, strict=True)])
    decoded = perf_counter()

    lengths = list(map(len, prompts))
    tokens, pairs = sum(lengths), sum(length * (length + 1) // 2 for length in lengths)
    operations = 2 * layers * tokens + 2 * head * len(lengths) + pair * pairs
    traffic = weight_bytes * (layers + head) + runner.bytes_per_token * tokens
    prefill = share(prefilled - started, tokens, operations, traffic, *peak)

    tokens = DECODING_STEPS * len(lengths)
    pairs = sum(length + step + 1 for length in lengths for step in range(DECODING_STEPS))
    operations = 2 * (layers + head) * tokens + pair * pairs
    traffic = weight_bytes * (layers + head) * DECODING_STEPS + runner.bytes_per_token * pairs
    return {"prefill": prefill, "decoding": share(decoded - prefilled, tokens, operations, traffic, *peak)}


if __name__ == "__main__":
    workload_file, dtype, machine = sys.argv[1:]
    print(json.dumps(phases(pickle.loads(Path(workload_file).read_bytes()), dtype, json.loads(machine))))
