"""The local backend takes requests from any event loop, and steps the model on one thread."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch

from engine.core.errors import ContextOverflow, InputError, Outage
from engine.models.constraint import Grammars
from engine.models.local.cache import PrefixCache
from engine.models.local.choice import choose_runner
from engine.models.local.fused.kernel import load_kernel
from engine.models.local.generation import Generation, Sampler
from engine.models.local.loading import default_cache_bytes
from engine.models.local.scheduler import Scheduler
from engine.models.text import Text, TextRequest
from engine.models.tokenizer import Tokenizer

# No tokenizer averages this many characters a token, so a longer prompt is refused without being read.
_MAX_CHARACTERS_PER_TOKEN = 64
#: What one search is taken to hold in the cache. Those of ToolBench's sample trees hold about 3,000.
_SEARCH_TOKENS = 4096
#: A recurrent model's tokens take no memory, and would have no end of pages.
_MAX_CACHE_TOKENS = 1 << 23
_SICK_FAILURES, _SICK_SECONDS = 3, 900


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
        self._stepping_since: float | None = None
        ready: Future[None] = Future()

        def run() -> None:
            try:
                if threads:
                    torch.set_num_threads(threads)
                self._start(*load(), cache_bytes, int8)
                self._scheduler = Scheduler(self.runner, self.cache, max_batch, speculate=speculate)
            except BaseException as error:
                ready.set_exception(error)
                return
            ready.set_result(None)
            self._serve(self._scheduler)

        self._thread = threading.Thread(target=run, name="toolgrove-model", daemon=True)
        self._thread.start()
        ready.result()

    def _start(self, model: Any, context: int, cache_bytes: int | None, int8: bool) -> None:
        self.runner = choose_runner(model, context, int8=int8)
        page = self.runner.page_tokens
        size = cache_bytes or default_cache_bytes(model.device)
        pages = min(size // self.runner.bytes_per_token, _MAX_CACHE_TOKENS) // page
        if (bound := pages * page) < context:
            need = (context + -context % page) * self.runner.bytes_per_token / 2**30
            raise InputError(
                f"the cache holds {bound} tokens, less than one context of {context}; "
                f"raise --cache_gb above {need:.3g}, or lower --max_sequence_length"
            )
        try:
            self.cache = PrefixCache(self.runner, pages)
        except (OSError, torch.OutOfMemoryError):
            raise InputError(f"there is no room for a cache of {size / 2**30:.3g} GiB; lower --cache_gb") from None
        self.capacity = bound // min(context, _SEARCH_TOKENS)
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
        return replace(await asyncio.wrap_future(generation.future), runner=self._describe())

    def _describe(self) -> str:
        """The runner's name, with whatever slows it."""
        limits = self.runner.limits + ["memory ran out, so steps are smaller"] * self._scheduler.shrunk
        name = type(self.runner).__name__.removesuffix("Runner").lower()
        return f"{name} ({'; '.join(limits)})" if limits else name

    def check_health(self) -> None:
        """After some faults of a GPU, every later step of the process fails or hangs."""
        since = self._stepping_since
        if not self._thread.is_alive():
            raise Outage("the model's thread has ended")
        if self._scheduler.failures >= _SICK_FAILURES:
            raise Outage(f"the model's last {_SICK_FAILURES} steps failed")
        if since is not None and time.monotonic() - since > _SICK_SECONDS:
            raise Outage(f"one step of the model has taken over {_SICK_SECONDS} s")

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
            self._stepping_since = time.monotonic()
            scheduler.step()
            self._stepping_since = None

    async def aclose(self) -> None:
        self._inbox.put(None)
        await asyncio.to_thread(self._thread.join)
