"""A `Model` made of a prompt format and a backend that continues text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from engine.core.calls import flaw
from engine.core.literals import encodable
from engine.core.model import Call, Completion, Message, Request, Tokens, Usage, Weights, close
from engine.formats.base import Format, Markers, left_open, read_reply, split_reasoning
from engine.formats.grammar import choice_grammar

_ZERO_WIDTH_SPACE = "\u200b"


@dataclass(frozen=True, slots=True, kw_only=True)
class Reasoning:
    """Reasoning may take so many `tokens` beside the reply's, and is then closed. The prompt may have `begun` it."""

    markers: Markers
    tokens: int
    begun: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class TextRequest:
    """The reply begins with `lead`, and the `grammar` holds after it. Fields of the same name are as in `Request`."""

    prompt: str
    max_tokens: int
    temperature: float | None = 0.0
    retry: bool = False
    stop: tuple[str, ...] = ()
    grammar: str | None = None
    lead: str = ""
    reasoning: Reasoning | None = None
    seed: int = 0
    session: str = ""
    logprobs: bool = False
    weights: Weights | None = None
    on_policy: bool = False


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    usage: Usage
    cut: bool = False
    runner: str | None = None
    tokens: Tokens | None = None


class TextBackend(Protocol):
    """A backend may also have `aclose`, `capacity`, `slowdown` and `check_health`, as `Hosted` describes them."""

    async def generate(self, request: TextRequest) -> Text: ...


def searches_in(tokens: int, context: int) -> int:
    """How many searches a paged cache of so many tokens holds. Those of ToolBench's sample trees take about 3,000."""
    return tokens // min(context, 4096)


def capacity_of(model: object) -> int | None:
    """A model of the user's may mean something else by the name."""
    capacity = getattr(model, "capacity", None)
    return capacity if isinstance(capacity, int) and capacity > 0 else None


class Hosted:
    """Passes on what a replica asks of the model or backend that is `_inner`, which need not have any of it."""

    _inner: object

    @property
    def capacity(self) -> int | None:
        """How many searches the cache or the slots hold at once, if that is known."""
        return capacity_of(self._inner)

    @property
    def slowdown(self) -> str | None:
        """Why the model runs in a slower way than it might, if it does."""
        return getattr(self._inner, "slowdown", None)

    def check_health(self) -> None:
        """Raises if the backend is sick beyond its own repair."""
        if check := getattr(self._inner, "check_health", None):
            check()

    async def aclose(self) -> None:
        await close(self._inner)


class TextModel(Hosted):
    """The model first replies freely, so a grammar never changes a reply that is valid without it.

    With `constrain`, a reply whose calls are not valid keeps its reasoning and its prose, and the calls are written
    again under the grammar. `markers` are those of a model that reasons.
    """

    def __init__(
        self,
        backend: TextBackend,
        format: Format,
        *,
        constrain: bool,
        special_tokens: Iterable[str] = (),
        markers: Markers | None = None,
    ) -> None:
        self._backend = self._inner = backend
        self._format = format
        self._constrain = constrain
        self._markers = markers
        self._prompter = Prompter(format, special_tokens)

    async def complete(self, request: Request) -> Completion:
        grammar = self._whole_grammar(request)
        request = replace(request, reasoning=False) if grammar else request
        prompt = self._prompter.prompt(request)
        opened = left_open(prompt)
        asked = TextRequest(
            prompt=prompt,
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            retry=request.retry,
            stop=self._format.stop,
            grammar=grammar,
            reasoning=None if grammar else self._reasoning(request, begun=bool(opened)),
            seed=request.seed,
            session=request.session,
            logprobs=request.logprobs or request.on_policy,
            weights=request.weights,
            on_policy=request.on_policy,
        )
        generated = await self._backend.generate(asked)
        text = generated.text if grammar else opened + generated.text
        completion = self._read(request, text, generated)
        rest = split_reasoning(text)[1]
        if grammar or rest is None or not (self._constrain and request.tools and self._is_flawed(completion, request)):
            return completion

        lead = self._format.lead(rest)
        if not (grammar := self._format.grammar(request, lead)):
            return completion
        reasoned = text[: len(text) - len(rest)]
        again = replace(asked, prompt=prompt + reasoned[len(opened) :], grammar=grammar, lead=lead, reasoning=None)
        repair = await self._backend.generate(again)
        spent = repair.usage.prompt + repair.usage.completion - generated.usage.prompt
        repair = replace(repair, usage=replace(generated.usage, completion=spent))
        if request.on_policy and repair.tokens:
            repair = replace(repair, tokens=replace(repair.tokens, draft=generated.tokens))
        return replace(self._read(request, reasoned + repair.text, repair), repaired=True)

    def _is_flawed(self, completion: Completion, request: Request) -> bool:
        """In a model's own protocol, a reply that the token limit ended is unfinished and not invalid."""
        calls = completion.message.calls
        invalid = bool(completion.problem or flaw(calls, request.tools))
        if request.calls != "optional":
            return invalid or not calls
        return invalid and not (completion.cut and self._format.pack.own)

    def _whole_grammar(self, request: Request) -> str | None:
        """The grammar of a reply that has room for nothing else."""
        if self._constrain and request.tools and request.calls == "only":
            return self._format.grammar(request)
        return choice_grammar(request.choices) if self._constrain and request.choices else None

    def _reasoning(self, request: Request, *, begun: bool) -> Reasoning | None:
        tokens = 0 if request.reasoning is False else request.reasoning_tokens
        if self._markers is None or tokens is None:
            return None
        return Reasoning(markers=self._markers, tokens=tokens, begun=begun)

    def _read(self, request: Request, text: str, generated: Text) -> Completion:
        completion = read_reply(self._format, text, request.tools or None)
        return replace(
            completion, usage=generated.usage, cut=generated.cut, runner=generated.runner, tokens=generated.tokens
        )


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
        calls = map(self._call, message.calls)
        content, reasoning = self._plain(message.content), self._plain(message.reasoning)
        answers = message.answers and self._call(message.answers)
        return replace(message, content=content, calls=tuple(calls), answers=answers, reasoning=reasoning)

    def _call(self, call: Call) -> Call:
        return replace(call, name=self._plain(call.name), arguments=self._plain(call.arguments))

    def _plain(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda found: found[0][0] + _ZERO_WIDTH_SPACE + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        return value
