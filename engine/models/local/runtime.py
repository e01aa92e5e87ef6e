"""The local backend takes requests from any event loop, and steps the model on one thread."""

import asyncio
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from engine.core.errors import InputError, Outage
from engine.core.model import Weights
from engine.core.terminal import tell_slowdown
from engine.models.constraint import Grammars
from engine.models.local.cache import PrefixCache
from engine.models.local.choice import choose_runner
from engine.models.local.fused.kernel import load_kernel
from engine.models.local.fused.runner import FusedRunner
from engine.models.local.generation import Generation
from engine.models.local.live import LiveWeights
from engine.models.local.loading import default_cache_bytes
from engine.models.local.sampling import Sampler
from engine.models.local.scheduler import Scheduler
from engine.models.sampling import end_tokens
from engine.models.text import Text, TextRequest, searches_in
from engine.models.tokenizer import Tokenizer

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

    A `live` model takes the weights that a request names, once the requests before it have ended. `gpu_share` is the
    part of a GPU's free memory that it may count on.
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
        live: bool = False,
        gpu_share: float = 1,
    ) -> None:
        self._weights: Weights | None = None
        self._tokenizer = tokenizer
        self._grammars: Grammars | None = None
        self._inbox: queue.SimpleQueue[Generation | None] = queue.SimpleQueue()
        self._stepping_since: float | None = None
        ready: Future[None] = Future()

        def run() -> None:
            try:
                if threads:
                    torch.set_num_threads(threads)
                model, context = load()
                self._live = LiveWeights(model) if live else None
                self.runner = choose_runner(model, context, int8=int8, live=live)
                self._start(model, context, cache_bytes or default_cache_bytes(model.device, gpu_share))
                del model
                self._scheduler = Scheduler(self.runner, self.cache, max_batch, speculate=speculate)
            except BaseException as error:
                ready.set_exception(error)
                return
            ready.set_result(None)
            self._serve(self._scheduler)

        self._thread = threading.Thread(target=run, name="toolgrove-model", daemon=True)
        self._thread.start()
        ready.result()
        tell_slowdown(self.slowdown)

    def _start(self, model: Any, context: int, size: int) -> None:
        page = self.runner.page_tokens
        pages = min(size // self.runner.bytes_per_token, _MAX_CACHE_TOKENS) // page
        if (bound := pages * page) < context:
            need = (context + -context % page) * self.runner.bytes_per_token / 2**30
            raise InputError(
                f"the cache holds {bound} tokens, less than one context of {context}; "
                f"raise --cache_gb above {need:.3g}, or lower --max_sequence_length"
            )
        try:
            self.cache = PrefixCache(self.runner, pages)
        except (MemoryError, torch.OutOfMemoryError):
            raise InputError(f"there is no room for a cache of {size / 2**30:.3g} GiB; lower --cache_gb") from None
        self.capacity = searches_in(bound, context)
        self._context = context
        self._vocabulary = model.config.get_text_config().vocab_size
        self._decoding = model.generation_config
        self._end_tokens = end_tokens(self._tokenizer.hf, self._decoding)

    async def generate(self, request: TextRequest) -> Text:
        """Cancelling the call frees the request's place in the batch and in the cache."""
        if not self._thread.is_alive():
            raise Outage("the model has been closed")
        if listener := request.listener:
            loop = asyncio.get_running_loop()
            request = replace(request, listener=lambda text: loop.call_soon_threadsafe(listener, text))
        generation = self._prepare(request)
        self._inbox.put(generation)
        return replace(await asyncio.wrap_future(generation.future), runner=self._describe())

    @property
    def slowdown(self) -> str | None:
        return "; ".join(self.runner.limits + ["memory ran out, so steps are smaller"] * self._scheduler.shrunk) or None

    def _describe(self) -> str:
        """The runner's name, with whatever slows it."""
        name = type(self.runner).__name__.removesuffix("Runner").lower()
        return f"{name} ({self.slowdown})" if self.slowdown else name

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
        scored = request.alternatives is not None
        if (request.grammar or scored) and self._grammars is None:
            self._grammars = Grammars(self._tokenizer.hf, self._vocabulary, self._end_tokens)
        return Generation.within(
            self._context,
            request,
            self._tokenizer,
            sampler=Sampler(request, self._decoding),
            spell=self._grammars.spell if scored and self._grammars else None,
            constraint=self._grammars.start(request.grammar) if request.grammar and self._grammars else None,
            end_tokens=self._end_tokens,
        )

    @torch.inference_mode()
    def _serve(self, scheduler: Scheduler) -> None:
        held: deque[Generation] = deque()
        while True:
            while (scheduler.idle and not held) or not self._inbox.empty():
                generation = self._inbox.get()
                if generation is None:
                    return
                held.append(generation)
            self._stepping_since, shrunk = time.monotonic(), scheduler.shrunk
            while held and (scheduler.idle or held[0].weights in (None, self._weights)):
                scheduler.waiting.append(generation := held.popleft())
                try:
                    self._switch(generation.weights)
                except Exception as error:
                    with suppress(InvalidStateError):
                        generation.future.set_exception(error)
            scheduler.step()
            self._stepping_since = None
            if scheduler.shrunk and not shrunk:
                tell_slowdown(self.slowdown)

    def _switch(self, weights: Weights | None) -> None:
        """No request is running, so every cached key goes with the weights that made it."""
        if weights in (None, self._weights):
            return
        assert weights and self._live
        self._weights = None
        self.cache.clear()
        self._live.load(weights)
        if isinstance(self.runner, FusedRunner):
            self.runner.pack(self._live.model)
        self._weights = weights

    async def aclose(self) -> None:
        self._inbox.put(None)
        await asyncio.to_thread(self._thread.join)
