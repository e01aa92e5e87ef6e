"""llama.cpp through llama-cpp-python: one search after another, reusing the prompt and the last reply.

A short trial picks the fastest of its precisions of 8 bits or more, with or without flash attention.
"""

import os
import tempfile
from time import perf_counter

import gguf
import llama_cpp
import numpy as np
import psutil

from benchmarks.workload import Step, Workload

PRECISIONS = ("Q8_0", "F16", "BF16")
CONTEXT = 8192


def write_gguf(name: str, precision: str, path: str) -> None:
    import huggingface_hub
    import transformers
    from safetensors.torch import load_file

    config = transformers.AutoConfig.from_pretrained(name)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    folder = name if os.path.isdir(name) else huggingface_hub.snapshot_download(name, allow_patterns="*.safetensors")
    for file in (file for file in os.listdir(folder) if file.endswith(".safetensors")):
        for key, tensor in load_file(os.path.join(folder, file)).items():
            data = tensor.float().numpy()
            if "q_proj" in key or "k_proj" in key:
                # llama.cpp rotates neighbouring pairs, not the two halves of a head.
                data = data.reshape(-1, 2, config.head_dim // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
            kind = gguf.GGMLQuantizationType[precision if data.ndim == 2 else "F32"]
            writer.add_tensor(names.get_name(key, (".weight",)), gguf.quants.quantize(data, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Runner:
    def __init__(self, path: str, flash: bool) -> None:
        threads = psutil.cpu_count(logical=False)
        self.llm = llama_cpp.Llama(
            path, n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False
        )
        self.prefilled = self.decoded = self.agreed = 0

    def prefill(self, prompt: list[int]) -> None:
        llm = self.llm
        llm.n_tokens = llm.longest_token_prefix(llm.input_ids[: llm.n_tokens].tolist(), prompt[:-1])
        self.prefilled += len(prompt) - llm.n_tokens
        llm.eval(prompt[llm.n_tokens :])

    def decode(self, reply: list[int]) -> None:
        for index, token in enumerate(reply, 1):
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.llm.ctx, -1), (self.llm.n_vocab(),))
            self.agreed += int(logits.argmax()) == token
            self.decoded += 1
            if index < len(reply):
                self.llm.eval([token])


def estimate(path: str, flash: bool, step: Step, workload: Workload) -> float:
    """The seconds for the whole workload, from one step of it."""
    runner = Runner(path, flash)
    started = perf_counter()
    runner.prefill(step.prompt)
    prefilled = perf_counter()
    runner.decode(step.reply[:40])
    replies = sum(len(step.reply) for step in workload.steps())
    prefill = (prefilled - started) * workload.distinct_prompt_tokens() / runner.prefilled
    return round(prefill + (perf_counter() - prefilled) * replies / runner.decoded, 1)


def run(workload: Workload) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        steps = sorted(workload.steps(), key=lambda step: len(step.prompt))
        trials = {}
        for precision in PRECISIONS:
            write_gguf(workload.model, precision, f"{folder}/{precision}")
            for flash in (False, True):
                trials[precision, flash] = estimate(f"{folder}/{precision}", flash, steps[len(steps) // 2], workload)
        precision, flash = min(trials, key=trials.get)
        started = perf_counter()
        runner = Runner(f"{folder}/{precision}", flash)
        ready = perf_counter()
        for step in workload.steps():
            runner.prefill(step.prompt)
            runner.decode(step.reply)
        return {
            "seconds": perf_counter() - ready,
            "startup": ready - started,
            "prefilled": runner.prefilled,
            "decoded": runner.decoded,
            "precision": precision,
            "flash_attention": flash,
            "trial_estimates": {f"{name}{'+flash' * on}": seconds for (name, on), seconds in trials.items()},
            # A model that was converted wrongly would predict almost none of the recorded tokens.
            "recorded_tokens_predicted": runner.agreed / runner.decoded,
            "version": llama_cpp.__version__,
            "build": llama_cpp.llama_print_system_info().decode().strip(),
        }
