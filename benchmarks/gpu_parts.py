"""The parts of `benchmarks/gpu.py`. One that checks something reports `ok`."""

import copy
import statistics
import warnings
from dataclasses import dataclass
from itertools import product
from time import perf_counter
from unittest.mock import patch

import numpy as np
import peft
import torch
import transformers

from benchmarks import tree_shapes
from benchmarks.tree_shapes import Search
from engine.models.local.attention import has_paged_kernel
from engine.models.local.cache import PrefixCache
from engine.models.local.generation import Generation, advance_together
from engine.models.local.graphs import BUCKETS
from engine.models.local.layout import pages_for
from engine.models.local.packed import PackedRunner
from engine.models.local.runner import Feed, State
from engine.models.local.sampling import Row, Sampler, choose_all
from engine.models.local.scheduler import Scheduler
from engine.models.text import Text, TextRequest
from engine.training.scoring import Example, LabelScorer

_NAMES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
#: The sizes of Mistral-7B.
LARGE = dict(zip(_NAMES.split(), (4096, 14336, 32, 32, 8, 32000), strict=True))
SMALL = dict(zip(_NAMES.split(), (256, 512, 4, 4, 1, 1000), strict=True))
TOY = dict(zip(_NAMES.split(), (32, 64, 2, 4, 1, 200), strict=True))
#: Each takes another way through the kernel.
KINDS = {"grouped": {}, "ungrouped": {"num_key_value_heads": 4}, "windowed": {"sliding_window": 100}}
CONTEXT = 8192
#: A run over the trees is stopped after so many seconds.
PATIENCE = 70


@dataclass(frozen=True)
class Bench:
    device: torch.device
    toy: bool

    def model(self, sizes: dict = LARGE, dtype: torch.dtype | None = None, **changes):
        torch.manual_seed(0)
        options = {"sliding_window": None, "max_position_embeddings": CONTEXT, "eos_token_id": None}
        config = transformers.MistralConfig(**(TOY if self.toy else sizes) | options | changes)
        dtype = dtype or (torch.bfloat16 if self.device.type == "cuda" else torch.float32)
        with self.device:
            return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    def workloads(self, model) -> list[list[Search]]:
        """The six trees, and then ten times as many."""
        copies, shrink = ((1,), 32) if self.toy else ((1, 10), 1)
        return [tree_shapes.searches(count, model.config.vocab_size, shrink) for count in copies]

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return perf_counter()


@torch.inference_mode()
def serve(scheduler: Scheduler, searches: list[Search], *, logprobs: bool = False) -> list[list[Text]]:
    """Each search asks for its next reply once it has its last, as far as `PATIENCE` lasts."""
    replies: list[list[Text]] = [[] for _ in searches]
    running: dict[int, Generation] = {}

    def ask(search: int) -> None:
        for prompt, count in searches[search][len(replies[search]) :][:1]:
            request = TextRequest(prompt="", max_tokens=count, logprobs=logprobs)
            options = {"constraint": None, "decode": str, "end_tokens": (), "sampler": Sampler(request)}
            running[search] = Generation(request, prompt, max_tokens=count, **options)
            scheduler.waiting.append(running[search])

    for search in range(len(searches)):
        ask(search)
    deadline = perf_counter() + PATIENCE
    # The GPU's way to choose tokens, on a CPU too.
    with patch("engine.models.local.scheduler.advance_all", advance_together):
        while running and perf_counter() < deadline:
            scheduler.step()
            for search in [search for search, generation in running.items() if generation.future.done()]:
                replies[search].append(running.pop(search).future.result())
                ask(search)
    return replies


def results(bench: Bench) -> dict:
    """Greedy replies, with shared prefixes, guesses and graphs, against `generate`.

    In float32 they must be equal. In bfloat16 rounding may change a token, so each token must instead be about as
    likely as the float32 model's best, within a few times what `generate`'s own model is off by.
    """
    found = {}
    cases = list(product(KINDS, (torch.float32, torch.bfloat16)))
    for kind, dtype in (cases[0], cases[-1]) if bench.toy else cases:
        model = bench.model(SMALL, dtype, initializer_range=0.1, **KINDS[kind])
        plain, exact = copy.deepcopy(model), copy.deepcopy(model).float()
        searches = tree_shapes.searches(1, model.config.vocab_size, 12 if bench.toy else 4)[3:]
        searches = [[(prompt, 4 if bench.toy else 24) for prompt, _ in search[:3]] for search in searches]
        runner = PackedRunner(model, 1024, as_gpu=True)
        # Gathering is too slow for graphs at a real size, but here it lets them be checked without the kernel.
        runner.buckets = runner.buckets or BUCKETS[:4]
        scheduler = Scheduler(runner, PrefixCache(runner, 32), 64, speculate=True)
        replies = [reply.tokens for search in serve(scheduler, searches, logprobs=True) for reply in search]
        calls = [call for search in searches for call in search]
        equal, errors = 0, []
        for (prompt, count), reply in zip(calls, replies, strict=True):
            ids = torch.tensor([prompt], device=bench.device)
            expected = plain.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
            equal += expected[0, len(prompt) :].tolist() == list(reply.reply)
            errors.append(_errors(plain, exact, prompt, reply))
        ours, theirs = np.max(errors, 0).tolist()
        close = equal == len(calls) and ours < 1e-3 if dtype == torch.float32 else ours <= 4 * theirs
        expects_kernel = bench.device.type == "cuda" and dtype == torch.bfloat16 and has_paged_kernel()
        found[f"{kind}, {str(dtype).removeprefix('torch.')}"] = {
            "ok": close and bool(runner.buckets) and not (runner.limits and expects_kernel),
            "equal_replies": f"{equal} of {len(calls)}",
            "logprob_error": round(ours, 5),
            "generate_logprob_error": round(theirs, 5),
            "limits": runner.limits,
            "graphs": len(runner.buckets),
        }
    return {"ok": all(case["ok"] for case in found.values()), **found}


@torch.inference_mode()
def _errors(plain, exact, prompt: list[int], reply) -> tuple[float, float]:
    """How far the reply's log-probabilities, and the plain model's best, are from the exact model's."""
    ids = torch.tensor([[*prompt, *reply.reply]], device=plain.device)
    theirs, true = (model(ids).logits[0, len(prompt) - 1 : -1].float().log_softmax(1) for model in (plain, exact))
    ours, best = torch.tensor(reply.logprobs, device=plain.device), true.amax(1)
    chosen = true.gather(1, ids[0, len(prompt) :, None])[:, 0]
    return float(torch.stack([ours - chosen, ours - best]).abs().max()), float((theirs.amax(1) - best).abs().max())


def _rows(count: int, vocabulary: int) -> list[Row]:
    """Every mixture of a mask, a penalty, a temperature and the cuts."""
    random = np.random.default_rng(0)
    cuts = {"top_k": 0}, {"top_k": 20, "top_p": 0.8}, {"top_k": 0, "top_p": 0.9}, {"min_p": 0.1}
    mixtures = list(product((True, False), (1.3, 1.0), (0.7, 0), cuts))
    rows = []
    for seed in range(count):
        masked, penalty, temperature, cut = mixtures[seed % len(mixtures)]
        config = transformers.GenerationConfig(do_sample=True, repetition_penalty=penalty, **cut)
        sampler = Sampler(TextRequest(prompt="", max_tokens=1, temperature=temperature, seed=seed), config)
        mask = random.bytes(vocabulary // 8) if masked else None
        rows.append(Row(sampler, random.integers(vocabulary, size=vocabulary // 4).tolist(), [], mask))
    return rows


def sampling(bench: Bench) -> dict:
    """A batch's choices on the device against those of a CPU, row by row."""
    torch.manual_seed(0)
    logits = (torch.randn(128, 200 if bench.toy else 32000) * 3).bfloat16()
    rows = _rows(*logits.shape)
    equal = 0
    chosen = choose_all(rows, logits.to(bench.device), logprobs=True)
    for row, own, (token, logprob) in zip(rows, logits.float(), chosen, strict=True):
        allowed = row.mask and np.unpackbits(np.frombuffer(row.mask, np.uint8), bitorder="little").view(bool)
        same = token == row.sampler.choose(own.numpy(), row.tokens, allowed)
        equal += same and abs(logprob - float(own.log_softmax(0)[token])) < 1e-3
    return {"ok": equal == len(rows), "equal_choices": f"{equal} of {len(rows)}"}


@torch.inference_mode()
def steps(bench: Bench) -> dict:
    """A decoding step with its sampling, after 2,000 tokens. On a GPU it must wait for the device once."""
    model, length = bench.model(), 20 if bench.toy else 2000
    runner, own = PackedRunner(model, CONTEXT, as_gpu=True), pages_for(length + 4)
    request = TextRequest(prompt="", max_tokens=1, temperature=0.8)

    def step(searches: int, tokens: int) -> float:
        states = [State(list(range(search * own, (search + 1) * own)), length) for search in range(searches)]
        rows = [Row(Sampler(request), [0], [])] * (searches * tokens)
        started = perf_counter()
        choose_all(rows, runner.forward([Feed(state, [0] * tokens, tokens) for state in states]), logprobs=True)
        return perf_counter() - started

    times, waits = {}, set()
    for buckets in dict.fromkeys((runner.buckets, ())):
        runner.buckets = buckets
        runner.allocate(64 * own)
        for searches, tokens in product((4, 64), (1, 4)):
            seconds = statistics.median(step(searches, tokens) for _ in range(1 if bench.toy else 9))
            name = f"{'graphs' if runner.buckets else 'eager'}, {searches} searches of {tokens} tokens"
            times[name] = round(seconds * 1000, 2)
        if bench.device.type == "cuda":
            with warnings.catch_warnings(record=True, action="always") as caught:
                torch.cuda.set_sync_debug_mode("warn")
                try:
                    step(64, 4)
                finally:
                    torch.cuda.set_sync_debug_mode("default")
            waits.add(sum("called a synchronizing" in str(warning.message) for warning in caught))
    return {"ok": waits <= {1}, "milliseconds": times, "waits": sorted(waits), "limits": runner.limits}


def _timing(searches: list[Search], decoded: int, seconds: float) -> dict:
    finished = decoded == sum(count for search in searches for _, count in search)
    return {"seconds": round(seconds, 2), "finished": finished, "reply_tokens_per_second": round(decoded / seconds)}


def trees(bench: Bench) -> dict:
    """Guessing is off, since random weights repeat themselves and would make it look better than it is."""
    model = bench.model()
    runner = PackedRunner(model, CONTEXT, as_gpu=True)
    pages = 32 if bench.toy else int(torch.cuda.mem_get_info()[0] * 0.7) // runner.bytes_per_token // runner.page_tokens
    found = {}
    for searches in bench.workloads(model):
        scheduler = Scheduler(runner, PrefixCache(runner, pages), 64, speculate=False)
        started = bench.now()
        used = [reply.usage for search in serve(scheduler, searches) for reply in search]
        timing = _timing(searches, sum(usage.completion for usage in used), bench.now() - started)
        found[f"{len(searches)} searches"] = timing | {"prefilled": sum(usage.prompt - usage.cached for usage in used)}
    return found | {"limits": runner.limits}


def transformers_trees(bench: Bench) -> dict:
    """The same prompts and lengths of replies, by transformers' continuous batching with its own defaults."""
    model, found = bench.model(), {}
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    config = transformers.ContinuousBatchingConfig(**{"num_blocks": 32, "max_batch_tokens": 256} if bench.toy else {})
    with model.continuous_batching_context_manager(greedy, continuous_batching_config=config) as manager:
        for searches in bench.workloads(model):
            started = bench.now()
            decoded = _batched(manager, searches)
            found[f"{len(searches)} searches"] = _timing(searches, decoded, perf_counter() - started)
    return found


def _batched(manager, searches: list[Search]) -> int:
    running, decoded, deadline = {}, 0, perf_counter() + PATIENCE

    def ask(calls: Search) -> None:
        if calls:
            running[manager.add_request(calls[0][0], max_new_tokens=calls[0][1])] = calls[1:]

    for search in searches:
        ask(search)
    while running and perf_counter() < deadline:
        result = manager.get_result(timeout=1)
        if not manager.is_running() or (result and result.error):
            raise RuntimeError(f"continuous batching stopped: {result and result.error}")
        if result and result.request_id in running:
            decoded += len(result.generated_tokens)
            ask(running.pop(result.request_id))
    for request in running:
        manager.cancel_request(request)
    return decoded


def lora(bench: Bench) -> dict:
    """Three steps on one tree's calls, merged as `toolgrove train` merges them, but without DeepSpeed."""
    model = bench.model()
    random = np.random.default_rng(0)
    examples = [
        Example(np.array([*prompt, *random.integers(model.config.vocab_size, size=count)], np.int32), len(prompt))
        for prompt, count in bench.workloads(model)[0][4]
    ]
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))
    score = LabelScorer(model, model.train(), bench.device, CONTEXT)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-4, fused=True)
    losses = []
    for _ in range(3):
        started = bench.now()
        loss = -score(examples).sum() / sum(len(example.labels) for example in examples)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    seconds = round(bench.now() - started, 3)
    return {"ok": score.merges and losses[-1] < losses[0], "merged": score.merges, "losses": losses, "seconds": seconds}
