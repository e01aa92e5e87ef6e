"""Shorten a prompt that does not fit, without touching the system text, the tools or the query."""

from collections.abc import Iterator
from dataclasses import replace

from engine.core.errors import ContextOverflow
from engine.core.model import Completion, Model, Request, close
from engine.formats.pack import Pack, fill


class FittedModel:
    """On overflow, leaves out the examples and then the oldest steps. The latest step always stays.

    The model itself says what fits, so this works for an endpoint whose tokenizer is unknown.
    """

    def __init__(self, model: Model, pack: Pack) -> None:
        self._model = model
        self._note = pack.trimmed

    async def complete(self, request: Request) -> Completion:
        try:
            return await self._model.complete(request)
        except ContextOverflow as error:
            overflow = error
        for shorter in self._shortened(request):
            try:
                return replace(await self._model.complete(shorter), trimmed=True)
            except ContextOverflow as error:
                overflow = error
        raise overflow

    def _shortened(self, request: Request) -> Iterator[Request]:
        if request.examples:
            request = replace(request, examples=())
            yield request
        messages = request.messages
        starts = [index for index, message in enumerate(messages) if message.role == "assistant"]
        count = 0
        while count < len(starts) - 1:
            # Doubling bounds the tries, and keeps the cached prefix the same over several steps.
            count = min(max(2 * count, 1), len(starts) - 1)
            *lead, query = messages[: starts[0]]
            noted = replace(query, content=f"{query.content}\n{fill(self._note, count=count)}")
            yield replace(request, messages=(*lead, noted, *messages[starts[count] :]))

    async def aclose(self) -> None:
        await close(self._model)
