"""The GPU's path, on a CPU. torch's `varlen_attn` runs as it is, over a plain stand-in for its CUDA kernel."""

import copy
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from engine.models.constraint import Grammars
from engine.models.local import graphs, packed, scheduler
from engine.models.local.cache import PrefixCache
from engine.models.local.generation import Generation, advance_together
from engine.models.local.packed import PackedRunner
from engine.models.local.runner import Feed, State
from engine.models.local.sampling import Sampler
from engine.models.text import TextRequest
from tests.support.tiny import ARCHITECTURES, tokenizer

CONTEXT = 600
MODELS = {
    "grouped": ("llama", {"num_key_value_heads": 1}),
    "ungrouped": ("gpt2", {}),
    "windowed": ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"]}),
}
ATTENTION, WRITE = "torch_attn._varlen_attn.default", "aten.index_copy_.default"


def flash(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale=None, **options):
    """The kernel's result, after the checks of torch's `mha_varlen_fwd`. Only its rule on dtypes is left out."""
    used, table = options["seqused_k"], options["block_table"]
    count, (_, page, shared, width) = len(cu_q) - 1, key.shape
    assert page % 256 == 0 and width % 8 == 0 and width <= 256 and query.shape[1] % shared == 0
    assert key.shape == value.shape and query.shape[2] == width and query.dtype == key.dtype == value.dtype
    assert all(t.stride(-1) == 1 and t.storage_offset() % 8 == t.stride(-2) % 8 == 0 for t in (query, key, value))
    assert all(t.dtype == torch.int32 and t.is_contiguous() for t in (cu_q, cu_k, used, table))
    assert len(cu_k) - 1 == len(used) == len(table) == count and options["num_splits"] == 1
    assert cu_q[0] == 0 and cu_q[-1] == len(query) and 0 <= cu_q.diff().min() <= cu_q.diff().max() <= max_q
    assert used.max() <= max_k <= table.shape[1] * page and 0 <= table.min() <= table.max() < len(key)
    left, right = options["window_size_left"], 0 if causal else options["window_size_right"]
    # Without a mask, the kernel reshapes the queries to one for each sequence.
    assert max_q > 1 or right >= 0 or len(query) == count
    output = torch.full_like(query, torch.nan)
    for start, end, length, pages in zip(cu_q.tolist(), cu_q[1:].tolist(), used.tolist(), table, strict=False):
        k, v = (t[pages].flatten(0, 1)[:length].repeat_interleave(query.shape[1] // shared, 1) for t in (key, value))
        ahead = torch.arange(length) - torch.arange(length - (end - start), length)[:, None]
        hidden = (ahead > right) & (right >= 0) | (ahead < -left) & (left >= 0)
        scores = torch.einsum("qhd,khd->hqk", query[start:end], k) * (scale or width**-0.5)
        output[start:end] = torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), v)
    return output, *(torch.empty(0) for _ in range(4))


@pytest.fixture
def kernel(monkeypatch):
    """Calls whatever is first in the list that it gives."""
    chosen = [flash]
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", lambda *arguments, **options: chosen[0](*arguments, **options), "CPU")
    monkeypatch.setattr(scheduler, "advance_all", advance_together)
    monkeypatch.setattr(packed, "BUCKETS", (1, 4, 16, 96))
    yield chosen
    library._destroy()


def model_of(kind, vocabulary=64):
    architecture, changes = MODELS[kind]
    sizes = ARCHITECTURES[architecture] | changes | {"vocab_size": vocabulary, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **sizes, bos_token_id=None, eos_token_id=None)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def start(loop, prompt, count, config=None, constraint=None, **asked):
    request = TextRequest(prompt="", max_tokens=count, **asked)
    options = {"constraint": constraint, "decode": str, "end_tokens": (), "sampler": Sampler(request, config)}
    loop.waiting.append(generation := Generation(request, prompt, max_tokens=count, **options))
    return generation


class Operations(TorchDispatchMode):
    """Counts all that reaches torch's dispatcher, views too. `varlen_attn` is one operation there, as on a GPU."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.counts[str(operation)] += 1
        with torch._C.DisableTorchFunction():
            return operation(*arguments, **options or {})


class Crossings(TorchFunctionMode):
    """Counts the calls that on a GPU would wait for it, and those that would copy to it."""

    WAITS = "tolist item numpy cpu nonzero unique masked_select __bool__ __int__ __float__ __index__ __array__"

    def __init__(self):
        super().__init__()
        self.waits = self.uploads = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, options or {}
        self.waits += name in self.WAITS.split() or name in ("tensor", "as_tensor")
        self.uploads += bool(options.get("non_blocking"))
        return function(*arguments, **options)


@pytest.mark.parametrize("padded", [False, True])
@torch.inference_mode()
def test_a_decoding_step_costs_the_same_for_64_searches_as_for_4(kernel, padded):
    """With guesses, a grammar, a penalty, cuts and log-probabilities. A GPU replays the padded pass in one launch."""
    words = tokenizer().hf
    model = model_of("grouped", len(words))
    grammars = Grammars(words, len(words), [2])
    config = transformers.GenerationConfig(do_sample=True, top_p=0.9, min_p=0.01, repetition_penalty=1.1)

    def cost(searches):
        runner = PackedRunner(model, CONTEXT, as_gpu=True)
        runner.buckets = (16, 96) if padded else ()
        loop = scheduler.Scheduler(runner, PrefixCache(runner, 64), 64, speculate=True)
        for seed in range(searches):
            constraint = grammars.start("start: /[a-z ]+/") if seed % 2 else None
            start(loop, [seed + 10] * (3 + seed % 5), 9, config, constraint, temperature=1, seed=seed, logprobs=True)
        generations = list(loop.waiting)
        loop.step()
        guesses = iter([words.encode(" the sea")])
        loop._draft = lambda *arguments: next(guesses, [])
        before = [len(generation.tokens) for generation in generations]
        with Crossings() as crossings, Operations() as operations:
            loop.step()
        assert all(
            len(g.tokens) > length and not g.future.done() for g, length in zip(generations, before, strict=True)
        )
        return operations.counts, crossings.waits, crossings.uploads

    counts, waits, uploads = cost(4)
    assert cost(64) == (counts, waits, uploads)
    assert counts[ATTENTION] == counts[WRITE] == model.config.num_hidden_layers
    assert (waits, uploads) == (1, 2)
    assert not any("_local_scalar_dense" in name or "nonzero" in name for name in counts)


def spoil(runner):
    for layer in runner._pool:
        layer.fill_(torch.nan)


@pytest.mark.parametrize("kind", MODELS)
@torch.inference_mode()
def test_replies_equal_generate(kernel, kind):
    """Prompts share whole pages and parts of pages, replies cross into a new page, and old memory is NaN."""
    model = model_of(kind)
    plain, runner = copy.deepcopy(model), PackedRunner(model, CONTEXT, as_gpu=True)
    loop = scheduler.Scheduler(runner, PrefixCache(runner, 12), 64, speculate=True)
    assert not runner.limits and runner.buckets
    spoil(runner)
    stem = np.random.default_rng(0).integers(64, size=505).tolist()
    prompts = [stem, [*stem[:300], 1, 2], stem[:250], [5], [*stem[:256], 9]]
    generations = [start(loop, prompt, 12) for prompt in prompts]
    while not loop.idle:
        loop.step()
    for prompt, generation in zip(prompts, generations, strict=True):
        ids = torch.tensor([prompt])
        expected = plain.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False)
        assert generation.tokens == expected[0].tolist()
    assert generations[1].future.result().usage.cached == 300


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("way", ["cpu", "gathered", "gathered and padded", "paged", "paged and padded"])
@torch.inference_mode()
def test_every_way_to_attend_gives_the_models_logits(request, kind, way):
    if "paged" in way:
        request.getfixturevalue("kernel")
    model = model_of(kind)
    tokens = torch.randint(64, (3, 400))
    expected = model(tokens).logits
    runner = PackedRunner(model, 400, as_gpu=way != "cpu")
    assert bool(runner.limits) == ("gathered" in way)
    runner.buckets = (1, 4, 80) if "padded" in way else ()
    runner.allocate(6)
    spoil(runner)
    states = [State([4, 1]), State([0, 5]), State([3, 2])]
    for counts in ([250, 1, 30], [1], [1, 1, 1], [70, 2, 1], [1, 9, 3], [1, 300], [2]):
        feeds = [
            Feed(state, row[state.length :][:count].tolist(), count % 3)
            for state, row, count in zip(states, tokens, counts, strict=False)
        ]
        logits = runner.forward(feeds)
        wanted = [own[: f.state.length][f.state.length - f.logits :] for own, f in zip(expected, feeds, strict=False)]
        torch.testing.assert_close(logits, torch.cat(wanted), atol=2e-4, rtol=0)


def test_a_kernel_that_refuses_or_errs_is_named_and_not_used(kernel):
    def refuse(*arguments, **options):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")

    def misread(*arguments, **options):
        return flash(*arguments, **options | {"block_table": options["block_table"] * 0})

    for kernel[0], cause in ((refuse, "only support fp16"), (misread, "wrong result")):
        runner = PackedRunner(model_of("grouped"), CONTEXT, as_gpu=True)
        assert cause in runner.limits[0] and not runner.buckets
        runner.allocate(1)
        assert runner.forward([Feed(State([0]), [1, 2], 1)]).isfinite().all()


def test_a_step_that_cannot_be_captured_runs_without_graphs_and_says_so(kernel, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("called a synchronizing CUDA operation")

    monkeypatch.setattr(graphs.Graphs, "__init__", fail)
    runner = PackedRunner(model_of("grouped"), CONTEXT, as_gpu=True)
    runner.allocate(1)
    runner.allocate(2)
    assert len(runner.limits) == 1 and "synchronizing" in runner.limits[0]
    assert runner.forward([Feed(State([0]), [1, 2], 1)]).isfinite().all()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_the_benchmark_runs_at_toy_size_with_only_what_a_gpu_machine_has():
    missing = ["ray", "pydantic", "deepspeed", "llguidance", "jsonschema", "referencing"]
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({missing}))"
    code += "; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    script = Path(__file__).parents[2] / "benchmarks/gpu.py"
    done = subprocess.run([sys.executable, "-c", code, script, "--toy"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    parts = {line["part"]: line for line in map(json.loads, done.stdout.splitlines()[1:])}
    assert all(parts[name]["ok"] for name in ("results", "sampling", "steps", "lora"))
    assert all(parts[name]["6 searches"]["finished"] for name in ("trees", "transformers_trees"))
