"""A `Model` made of a prompt format and a backend that continues text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from engine.core.literals import encodable
from engine.core.messages import Message
from engine.core.model import Completion, Request, Usage, close
from engine.formats.base import Format
from engine.formats.grammar import choice_grammar

DEFAULT_TEMPERATURE = 0.5
_ZERO_WIDTH_SPACE = "\u200b"


@dataclass(frozen=True, slots=True, kw_only=True)
class TextRequest:
    prompt: str
    max_tokens: int
    temperature: float = 0.0
    stop: tuple[str, ...] = ()
    grammar: str | None = None
    seed: int = 0
    session: str = ""


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    usage: Usage
    cut: bool = False


class TextBackend(Protocol):
    async def generate(self, request: TextRequest) -> Text: ...


class TextModel:
    def __init__(
        self, backend: TextBackend, format: Format, *, constrain: bool, special_tokens: Iterable[str] = ()
    ) -> None:
        self._backend = backend
        self._format = format
        self._constrain = constrain
        self._prompter = Prompter(format, special_tokens)

    async def complete(self, request: Request) -> Completion:
        generated = await self._backend.generate(
            TextRequest(
                prompt=self._prompter.prompt(request),
                max_tokens=request.max_tokens,
                temperature=DEFAULT_TEMPERATURE if request.temperature is None else request.temperature,
                stop=self._format.stop,
                grammar=self._grammar(request),
                seed=request.seed,
                session=request.session,
            )
        )
        if request.tools:
            completion = self._format.parse(generated.text)
        else:
            completion = Completion(Message("assistant", generated.text.strip()))
        return replace(completion, usage=generated.usage, cut=generated.cut)

    def _grammar(self, request: Request) -> str | None:
        if not self._constrain:
            return None
        if request.tools:
            return self._format.grammar(request)
        return choice_grammar(request.choices) if request.choices else None

    async def aclose(self) -> None:
        await close(self._backend)


class Prompter:
    """Renders requests so that their text stays text.

    A tool result that spells a control token such as `<|im_end|>` could otherwise end its turn and speak
    as the system. Such spellings get a zero-width space, which makes them ordinary characters.
    """

    def __init__(self, format: Format, special_tokens: Iterable[str] = ()) -> None:
        self._format = format
        tokens = {*special_tokens, *(stop for stop in format.stop if stop.startswith("<"))}
        self._control = re.compile("|".join(re.escape(t) for t in sorted(tokens) if len(t) > 1) or "(?!)")

    def prompt(self, request: Request) -> str:
        messages = tuple(map(self._message, request.messages))
        tools = tuple(
            replace(tool, description=self._plain(tool.description), parameters=self._plain(tool.parameters))
            for tool in request.tools
        )
        return encodable(self._format.render(replace(request, messages=messages, tools=tools)))

    def _message(self, message: Message) -> Message:
        calls = (replace(c, name=self._plain(c.name), arguments=self._plain(c.arguments)) for c in message.calls)
        return replace(message, content=self._plain(message.content), calls=tuple(calls))

    def _plain(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda found: found[0][0] + _ZERO_WIDTH_SPACE + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        return value
