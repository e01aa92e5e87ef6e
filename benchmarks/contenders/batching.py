"""transformers' continuous batching in float32, with block sharing and all searches in flight.

It cannot be made to take the recorded tokens, so each reply is prefilled again as part of the next prompt.
"""

from time import perf_counter

import torch
import transformers

from benchmarks.workload import Workload


def run(workload: Workload) -> dict:
    started = perf_counter()
    model = transformers.AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.float32).eval()
    generation = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(page_size=32, num_blocks=2048, max_batch_tokens=512)
    remaining = {str(number): list(search) for number, search in enumerate(workload.searches)}
    decoded = 0
    with model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager:

        def submit(search: str) -> None:
            step = remaining[search][0]
            manager.add_request(step.prompt, f"{search}/{len(remaining[search])}", max_new_tokens=len(step.reply))

        fed = []
        model.get_input_embeddings().register_forward_pre_hook(lambda layer, inputs: fed.append(inputs[0].numel()))
        ready = perf_counter()
        for search in remaining:
            submit(search)
        while any(remaining.values()):
            result = manager.get_result(timeout=1800)
            if result is None or result.error:
                raise SystemExit(f"continuous batching stopped: {result and result.error}")
            decoded += len(result.generated_tokens)
            search = result.request_id.partition("/")[0]
            remaining[search].pop(0)
            if remaining[search]:
                submit(search)
        seconds = perf_counter() - ready
    # Every token of a reply but its last is fed back in.
    prefilled = sum(fed) - decoded + len(workload.steps())
    return {"seconds": seconds, "startup": ready - started, "prefilled": prefilled, "decoded": decoded}
