"""A `Model` made of a prompt format and a backend that continues text."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from engine.core.calls import flaw
from engine.core.errors import ContextOverflow
from engine.core.literals import encodable, read_literal
from engine.core.model import Call, Completion, Message, Request, Tokens, Usage, Weights, assistant, close
from engine.core.scores import ScoredTokens, scores_of, without_end
from engine.core.streams import Delta
from engine.formats.base import Format, Markers, left_open, read_reply, split_reasoning, unfenced
from engine.formats.following import Follower
from engine.formats.grammar import choice_grammar, json_grammar
from engine.formats.sent import Sent

_ZERO_WIDTH_SPACE = "\u200b"


@dataclass(frozen=True, slots=True, kw_only=True)
class Reasoning:
    """Reasoning may take so many `tokens` beside the reply's, and is then closed. The prompt may have `begun` it."""

    markers: Markers
    tokens: int
    begun: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class TextRequest:
    """The reply begins with `lead`, and the `grammar` holds after it. Fields of the same name are as in `Request`.

    A `verbatim` reply goes on from the prompt's last character. The `listener` may be given the start of the reply's
    text, piece by piece, on the caller's event loop. A `streamable` reply is the same with and without one.
    """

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
    top_p: float | None = None
    alternatives: int | None = None
    verbatim: bool = False
    streamable: bool = False
    listener: Callable[[str], object] | None = None


def _text_request(request: Request, **fields: Any) -> TextRequest:
    return TextRequest(
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        retry=request.retry,
        seed=request.seed,
        session=request.session,
        logprobs=request.logprobs or request.on_policy or request.alternatives is not None,
        alternatives=request.alternatives,
        weights=request.weights,
        on_policy=request.on_policy,
        streamable=request.streamable,
        **fields,
    )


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
        if request.prompt is not None:
            return await self._continue(request, request.prompt)
        if request.json_schema is None or not request.tools:
            return await self._reply(request)
        # The schema is that of an answer, so the model first has its chance to call.
        optional = request.calls == "optional"
        free = await self._reply(replace(request, json_schema=None, streamable=False), may_be_json=optional)
        if not optional or _calls_a_tool(free, request):
            return replace(free, message=replace(free.message, content=None))
        held = await self._reply(request)
        return replace(held, usage=replace(free.usage, completion=free.usage.completion + held.usage.completion))

    async def _reply(self, request: Request, *, may_be_json: bool = False) -> Completion:
        grammar = self._whole_grammar(request)
        request = replace(request, reasoning=False) if grammar else request
        prompt = self._prompter.prompt(request)
        opened = "" if grammar else left_open(prompt)
        # A stop that is the client's ends only the reply's text, so it must not reach reasoning or calls.
        stop = self._format.stop + (() if request.tools or self._markers else request.stop)
        reasoning = None if grammar else self._reasoning(request, begun=bool(opened))
        asked = _text_request(request, prompt=prompt, stop=stop, grammar=grammar, reasoning=reasoning)
        request = request if request.json_schema is None else replace(request, tools=())
        generated, sent = await self._generate(request, asked, opened)
        completion = self._read(request, opened + generated.text, generated)
        # Where calls are bare JSON, an answer in JSON looks like a broken one.
        answered = may_be_json and not _calls_a_tool(completion, request) and _is_json(opened + generated.text)
        if not (grammar or answered) and self._constrain and request.tools and self._is_flawed(completion, request):
            repaired = await self._repair(request, asked, opened, generated)
            if repaired and sent and (begun := sent.unfinished(repaired)):
                repaired = await self._repair(replace(request, tools=(begun,)), asked, opened, generated)
            completion = repaired or completion
        return sent.kept(completion) if sent else completion

    async def _continue(self, request: Request, prompt: str) -> Completion:
        hear = (lambda text: listener(Delta("text", text))) if (listener := request.listener) else None
        asked = _text_request(request, prompt=prompt, stop=request.stop, verbatim=True, listener=hear)
        made = await self._backend.generate(asked)
        return Completion(assistant(made.text), made.usage, cut=made.cut, runner=made.runner, tokens=made.tokens)

    async def _generate(self, request: Request, asked: TextRequest, opened: str) -> tuple[Text, Sent | None]:
        """A streamable reply is followed even if nobody listens, so that it is the same either way."""
        if not request.streamable:
            return await self._backend.generate(asked), None
        follower, heard = Follower(self._format, request.tools), 0
        follower.feed(opened)

        def hear(text: str) -> None:
            nonlocal heard
            heard += len(text)
            for delta in follower.feed(text):
                if request.listener:
                    request.listener(delta)

        generated = await self._backend.generate(replace(asked, listener=request.listener and hear))
        hear(generated.text[heard:])
        return generated, follower.sent

    async def _repair(self, request: Request, asked: TextRequest, opened: str, draft: Text) -> Completion | None:
        """None if the reasoning never ends, the format has no grammar, or there is no room to go on from a stream."""
        text = opened + draft.text
        if (rest := split_reasoning(text)[1]) is None:
            return None
        lead = self._format.lead(rest)
        if not (grammar := self._format.grammar(request, lead)):
            return None
        reasoned = text[: len(text) - len(rest)]
        prompt = asked.prompt + reasoned[len(opened) :]
        again = replace(asked, prompt=prompt, grammar=grammar, lead=lead, reasoning=None, streamable=False)
        try:
            repair = await self._backend.generate(again)
        except ContextOverflow:
            # A shorter prompt would begin the reply afresh, and what was sent cannot be taken back.
            if request.streamable:
                return None
            raise
        spent = repair.usage.prompt + repair.usage.completion - draft.usage.prompt
        repair = replace(repair, usage=replace(draft.usage, completion=spent))
        if request.on_policy and repair.tokens:
            repair = replace(repair, tokens=replace(repair.tokens, draft=draft.tokens))
        if isinstance(repair.tokens, ScoredTokens):
            scores = without_end(scores_of(draft.tokens), rest[len(lead) :]) + repair.tokens.scores
            repair = replace(repair, tokens=replace(repair.tokens, scores=scores))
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
        if request.json_schema is not None:
            return json_grammar(request.json_schema)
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


def _calls_a_tool(completion: Completion, request: Request) -> bool:
    return any(call.name == tool.name for call in completion.message.calls for tool in request.tools)


def _is_json(reply: str) -> bool:
    try:
        read_literal(unfenced(split_reasoning(reply)[1] or ""))
    except ValueError:
        return False
    return True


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
