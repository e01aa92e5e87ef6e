"""Build the model of a plan. Whatever runs it, a prompt that does not fit is shortened in the same way."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from engine.core.errors import ContextOverflow
from engine.core.model import Completion, Model, Request
from engine.core.plugins import Reference, instance_of
from engine.formats.base import Format, markers_of
from engine.formats.pack import Pack, fill
from engine.models.plan import CHAT, ModelPlan
from engine.models.text import Hosted, TextBackend, TextModel


def build_model(plan: ModelPlan, threads: int | None = None) -> Model:
    """torch and the OpenAI SDK are imported only for a model that needs them."""
    if plan.factory:
        factory = plan.factory.load() if isinstance(plan.factory, Reference) else plan.factory
        model = instance_of(factory, "complete", name="--backbone_model")
    elif plan.remote:
        model = _remote_model(plan)
    else:
        model = (_local_model if plan.settings.runtime == "builtin" else _server_model)(plan, threads)
    return FittedModel(model, plan.pack)


def _local_model(plan: ModelPlan, threads: int | None) -> Model:
    from engine.models.local.loading import load_model
    from engine.models.local.runtime import LocalRuntime

    settings, tokenizer = plan.settings, plan.tokenizer()
    assert plan.checkpoint and tokenizer
    format = plan.build_format(tokenizer)
    runtime = LocalRuntime(
        partial(load_model, plan.checkpoint),
        tokenizer,
        cache_bytes=max(int(settings.cache_gb * 2**30), 1) if settings.cache_gb else None,
        max_batch=settings.max_batch_size,
        threads=threads,
        int8=settings.dtype == "int8",
        speculate=settings.speculate,
        live=plan.live,
        gpu_share=plan.gpu_share,
    )
    return _text_model(runtime, format, tokenizer, constrain=settings.grammar)


def _server_model(plan: ModelPlan, threads: int | None) -> Model:
    from engine.models.servers.backend import ServerBackend

    tokenizer = plan.tokenizer()
    assert plan.checkpoint and tokenizer
    format = plan.build_format(tokenizer)
    rank = plan.lora_rank if plan.live else None
    backend = ServerBackend(
        plan.settings, plan.checkpoint, tokenizer, threads, live_rank=rank, gpu_share=plan.gpu_share
    )
    return _text_model(backend, format, tokenizer, constrain=plan.settings.grammar)


def _remote_model(plan: ModelPlan) -> Model:
    from engine.models.remote.chat import RemoteChat
    from engine.models.remote.endpoint import Endpoint, RemoteCompletions

    settings = plan.settings
    endpoint = Endpoint(plan.credentials, retries=settings.max_retries, timeout=settings.request_timeout)
    if plan.backbone == CHAT:
        carry_on = None if settings.compat else plan.pack.carry_on
        return RemoteChat(endpoint, plan.remote_model, legacy=settings.legacy_functions, carry_on=carry_on)
    tokenizer = None if plan.format in ("toolllama", "hermes") else plan.tokenizer()
    backend = RemoteCompletions(endpoint, plan.remote_model)
    return _text_model(backend, plan.build_format(tokenizer), tokenizer, constrain=False)


def _text_model(backend: TextBackend, format: Format, tokenizer: Any, *, constrain: bool) -> Model:
    special_tokens, markers = (tokenizer.special_tokens, markers_of(tokenizer.source)) if tokenizer else ((), None)
    return TextModel(backend, format, constrain=constrain, special_tokens=special_tokens, markers=markers)


class FittedModel(Hosted):
    """On overflow, leaves out the examples, then the oldest turns, then the oldest steps. The latest step always stays.

    The model itself says what fits, so this works for an endpoint whose tokenizer is unknown.
    """

    def __init__(self, model: Model, pack: Pack) -> None:
        self._model = self._inner = model
        self._note = pack.trimmed

    async def complete(self, request: Request) -> Completion:
        try:
            return await self._model.complete(request)
        except ContextOverflow as error:
            overflow = error
        for shorter, turns in self._shortened(request) if request.shorten else ():
            try:
                return replace(await self._model.complete(shorter), trimmed=True, dropped_turns=turns)
            except ContextOverflow as error:
                overflow = error
        raise overflow

    def _shortened(self, request: Request) -> Iterator[tuple[Request, int]]:
        """Ever shorter requests, each with the number of turns that it lacks."""
        if request.examples:
            request = replace(request, examples=())
            yield request, 0
        messages, turns, dropped = request.messages, request.turn_starts, 0
        for dropped in _doubling(len(turns) - 1):
            system = (message for message in request.messages[: turns[dropped]] if message.role == "system")
            messages = (*system, *request.messages[turns[dropped] :])
            yield replace(request, messages=messages), dropped
        asked = turns[-1] - len(request.messages) + len(messages) if turns else 0
        starts = [index for index, message in enumerate(messages) if message.role == "assistant" and index > asked]
        for count in _doubling(len(starts) - 1):
            *lead, query = messages[: starts[0]]
            noted = replace(query, content=f"{query.content}\n{fill(self._note, count=count)}")
            yield replace(request, messages=(*lead, noted, *messages[starts[count] :])), dropped


def _doubling(most: int) -> Iterator[int]:
    """1, 2, 4 and so on, and last `most`. This bounds the tries, and keeps a cached prefix over several steps."""
    count = 0
    while count < most:
        yield (count := min(max(2 * count, 1), most))
