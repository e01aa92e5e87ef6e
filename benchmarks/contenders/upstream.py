"""ToolBench's way, without its pauses: one call at a time in float32, each prefilling its whole prompt."""

from time import perf_counter

import torch
import transformers

from benchmarks.workload import Workload


def run(workload: Workload) -> dict:
    started = perf_counter()
    model = transformers.AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.float32).eval()

    def generate(prompt: list[int], count: int) -> int:
        ids = torch.tensor([prompt])
        mask = torch.ones_like(ids)
        output = model.generate(ids, attention_mask=mask, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        return output.shape[1] - len(prompt)

    generate([1] * 16, 4)
    ready = perf_counter()
    decoded = sum(generate(step.prompt, len(step.reply)) for step in workload.steps())
    prefilled = sum(len(step.prompt) for step in workload.steps())
    return {"seconds": perf_counter() - ready, "startup": ready - started, "prefilled": prefilled, "decoded": decoded}
