"""The local backend chooses a runner, takes requests from any event loop, and steps the model on one thread."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch

from engine.core.errors import ContextOverflow, InputError, Outage
from engine.models.constraint import Grammars
from engine.models.local.cache import PrefixCache
from engine.models.local.fused.kernel import load_kernel
from engine.models.local.fused.runner import FusedRunner
from engine.models.local.generation import Generation, Sampler
from engine.models.local.linear import speed_up_linears
from engine.models.local.loading import default_cache_bytes
from engine.models.local.packed import PackedRunner
from engine.models.local.runner import Feed, Runner, StockRunner
from engine.models.local.scheduler import Scheduler
from engine.models.text import Text, TextRequest
from engine.models.tokenizer import Tokenizer
from engine.models.transformers_internals import attention_of

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
# No tokenizer averages this many characters a token, so a longer prompt is refused without being read.
_MAX_CHARACTERS_PER_TOKEN = 64


@torch.inference_mode()
def choose_runner(model: Any, context: int, *, int8: bool = False) -> Runner:
    """Models differ in too many ways for a list of names, so a runner is tried against the model itself."""
    config = model.config.get_text_config()
    # LongRoPE picks its frequencies by the length of the whole input, which changes every cached key.
    length_dependent = (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope"
    plain = not length_dependent and set(getattr(config, "layer_types", None) or ()) <= _PLAIN_LAYERS
    if int8:
        try:
            if not plain:
                raise NotImplementedError("the CPU kernel does not support this model's attention")
            return FusedRunner(model, context, int8=True)
        except NotImplementedError as error:
            raise InputError(f"--dtype int8: {error}") from None
    if plain:
        tokens = [(7 * index + 3) % config.vocab_size for index in range(12)]
        expected = model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
        if runner := _tried(lambda: FusedRunner(model, context), tokens, expected):
            return runner
    speed_up_linears(model)
    if plain:
        original = attention_of(model)
        if runner := _tried(lambda: PackedRunner(model, context), tokens, expected):
            return runner
        model.set_attn_implementation(original)
    return StockRunner(model, context, reuse=not length_dependent)


def _tried(build: Callable[[], Runner], tokens: list[int], expected: torch.Tensor) -> Runner | None:
    """Run two sequences side by side, one of them continued from its cache."""
    try:
        runner = build()
        first, second = runner.new_state(len(tokens)), runner.new_state(len(tokens))
        runner.forward([Feed(second, tokens[:5], 0)])
        logits = runner.forward([Feed(first, tokens[:3], 1), Feed(second, tokens[5:], 2)])
    except (NotImplementedError, TypeError, ValueError, RuntimeError):
        return None
    wanted = expected[[2, -2, -1]].float()
    tolerance = 1e-3 if expected.dtype == torch.float32 else 5e-2
    return runner if logits.shape == wanted.shape and (logits - wanted).norm() <= tolerance * wanted.norm() else None


def gpus() -> list[tuple[str, int]]:
    """The name and the bytes of each GPU that torch can use."""
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [(card.name, card.total_memory) for card in cards]


def kernel_bits() -> int | None:
    """The width of the CPU kernel's vectors, or None if it cannot be built."""
    try:
        return 32 * load_kernel().lanes()
    except NotImplementedError:
        return None


class LocalRuntime:
    """`load` returns the model and its context length.

    It runs on the model's thread too: once a second thread has used torch, OpenMP has more workers than
    cores and puts them to sleep between operations.
    """

    def __init__(
        self,
        load: Callable[[], tuple[Any, int]],
        tokenizer: Tokenizer,
        *,
        cache_bytes: int | None = None,
        max_batch: int = 64,
        threads: int | None = None,
        int8: bool = False,
        speculate: bool = True,
    ) -> None:
        self._tokenizer = tokenizer
        self._grammars: Grammars | None = None
        self._inbox: queue.SimpleQueue[Generation | None] = queue.SimpleQueue()
        ready: Future[None] = Future()

        def run() -> None:
            try:
                if threads:
                    torch.set_num_threads(threads)
                self._start(*load(), cache_bytes, int8)
            except BaseException as error:
                ready.set_exception(error)
                return
            ready.set_result(None)
            self._serve(Scheduler(self.runner, self.cache, max_batch, speculate=speculate))

        self._thread = threading.Thread(target=run, name="toolgrove-model", daemon=True)
        self._thread.start()
        ready.result()

    def _start(self, model: Any, context: int, cache_bytes: int | None, int8: bool) -> None:
        self.runner = choose_runner(model, context, int8=int8)
        bound = (cache_bytes or default_cache_bytes(model.device)) // self.runner.bytes_per_token
        if bound < context:
            need = context * self.runner.bytes_per_token / 2**30
            raise InputError(
                f"the cache holds {bound} tokens, less than one context of {context}; "
                f"raise --cache_gb above {need:.3g}, or lower --max_sequence_length"
            )
        self.cache = PrefixCache(self.runner.new_state, bound, context)
        self._context = context
        self._vocabulary = model.config.get_text_config().vocab_size
        self._decoding = model.generation_config
        ends = getattr(model.generation_config, "eos_token_id", None)
        ends = [self._tokenizer.hf.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        self._end_tokens = list(dict.fromkeys(token for token in ends if token is not None))

    async def generate(self, request: TextRequest) -> Text:
        """Cancelling the call frees the request's place in the batch and in the cache."""
        if not self._thread.is_alive():
            raise Outage("the model has been closed")
        generation = self._prepare(request)
        self._inbox.put(generation)
        runner = type(self.runner).__name__.removesuffix("Runner").lower()
        return replace(await asyncio.wrap_future(generation.future), runner=runner)

    def _prepare(self, request: TextRequest) -> Generation:
        if len(request.prompt) > self._context * _MAX_CHARACTERS_PER_TOKEN:
            raise ContextOverflow(f"the prompt has {len(request.prompt)} characters, far beyond the context")
        prompt = self._tokenizer.encode(request.prompt)
        reserved = min(request.max_tokens, self._context // 4)
        if len(prompt) + reserved > self._context:
            raise ContextOverflow(
                f"the prompt has {len(prompt)} tokens and the reply needs {reserved}, but the context is "
                f"{self._context}; offer fewer tools or raise --max_sequence_length"
            )
        if request.grammar and self._grammars is None:
            self._grammars = Grammars(self._tokenizer.hf, self._vocabulary, self._end_tokens)
        max_tokens = min(request.max_tokens, self._context - len(prompt))
        lead, closing = [], []
        if request.lead:
            # Half of the reply's tokens are left for the calls.
            whole = self._tokenizer.encode(request.prompt + request.lead)
            prompt, lead = whole[: len(prompt)], whole[len(prompt) :][: max_tokens // 2]
        if reasoning := request.reasoning:
            closing = self._tokenizer.hf.encode(reasoning.markers.close, add_special_tokens=False)
            room = self._context - len(prompt) - max_tokens - len(closing)
            fitted = replace(reasoning, tokens=min(reasoning.tokens, room)) if room >= 0 else None
            request = replace(request, reasoning=fitted)
        return Generation(
            request,
            prompt,
            max_tokens=max_tokens,
            sampler=Sampler(request, self._decoding),
            lead=lead,
            closing=closing,
            constraint=self._grammars.start(request.grammar) if request.grammar and self._grammars else None,
            decode=self._tokenizer.decode,
            end_tokens=self._end_tokens,
        )

    @torch.inference_mode()
    def _serve(self, scheduler: Scheduler) -> None:
        while True:
            while scheduler.idle or not self._inbox.empty():
                generation = self._inbox.get()
                if generation is None:
                    return
                scheduler.waiting.append(generation)
            scheduler.step()

    async def aclose(self) -> None:
        self._inbox.put(None)
        await asyncio.to_thread(self._thread.join)
