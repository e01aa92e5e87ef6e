"""One reply while it is being written, whoever chooses its tokens: how it fits the context, and when it ends."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from engine.core.errors import ContextOverflow
from engine.core.model import Tokens, Usage
from engine.core.scores import Score, ScoredTokens, without_end
from engine.core.streams import StopFilter, until_stop
from engine.models.constraint import Constraint
from engine.models.text import Reasoning, Text, TextRequest

if TYPE_CHECKING:
    from engine.models.tokenizer import Tokenizer

# No tokenizer averages this many characters a token, so a longer prompt is refused without being read.
_MAX_CHARACTERS_PER_TOKEN = 64
# Tokens that never make a character would be decoded again at every step, so after this many the rest comes whole.
_MAX_UNTOLD = 64
#: What OpenAI gives for a token that cannot occur, since JSON has no infinity. It also stands for an unknown chance.
_LEAST_LOGPROB = -9999.0


def _prompt_tokens(request: TextRequest, tokenizer: "Tokenizer", context: int) -> list[int]:
    if len(request.prompt) > context * _MAX_CHARACTERS_PER_TOKEN:
        raise ContextOverflow(f"the prompt has {len(request.prompt)} characters, far beyond the context")
    prompt = tokenizer.encode(request.prompt)
    reserved = min(request.max_tokens, context // 4)
    if len(prompt) + reserved > context:
        raise ContextOverflow(
            f"the prompt has {len(prompt)} tokens and the reply needs {reserved}, but the context is "
            f"{context}; offer fewer tools or raise --max_sequence_length"
        )
    return prompt


class _Teller:
    """Gives a listener the text of a growing list of tokens, in whole characters and up to any stop.

    A token's text may depend on the one before it, so each new run of tokens is decoded with the last.
    """

    def __init__(
        self, listener: Callable[[str], object], decode: Callable[[list[int]], str], stops: Sequence[str], start: int
    ) -> None:
        self._listener, self._decode, self._stops = listener, decode, StopFilter(stops)
        self._last = self._told = start
        self._untold = 0

    def tell(self, tokens: list[int]) -> None:
        if self._untold > _MAX_UNTOLD:
            return
        text = self._decode(tokens[self._last :])
        new = text[len(self._decode(tokens[self._last : self._told])) :]
        if new and not new.endswith("\ufffd"):
            self._last, self._told = self._told, len(tokens)
            self._listener(self._stops.passed(new))
        self._untold = len(tokens) - self._told


class Reply:
    """`tokens` holds the prompt and what follows it so far, which starts with `lead`.

    `closing` are the tokens that end reasoning which has spent its budget. With `jump`, those that the `constraint`
    leaves no choice about are added without being asked for. With `spell`, which gives a token's bytes, each token is
    to be scored, so all are asked for.
    """

    @classmethod
    def within(cls, context: int, request: TextRequest, tokenizer: "Tokenizer", **options: Any) -> Self:
        """A reply that fits the context. Raises `ContextOverflow` if the prompt is too long for that."""
        prompt = _prompt_tokens(request, tokenizer, context)
        max_tokens = min(request.max_tokens, context - len(prompt))
        lead, closing = [], []
        if request.lead:
            # Half of the reply's tokens are left for the calls.
            whole = tokenizer.encode(request.prompt + request.lead)
            prompt, lead = whole[: len(prompt)], whole[len(prompt) :][: max_tokens // 2]
        if reasoning := request.reasoning:
            closing = tokenizer.hf.encode(reasoning.markers.close, add_special_tokens=False)
            room = context - len(prompt) - max_tokens - len(closing)
            fitted = replace(reasoning, tokens=min(reasoning.tokens, room)) if room >= 0 else None
            request = replace(request, reasoning=fitted)
        decode = tokenizer.decode_within if request.verbatim else tokenizer.decode
        options |= {"max_tokens": max_tokens, "decode": decode, "lead": lead, "closing": closing}
        return cls(request, prompt, **options)

    def __init__(
        self,
        request: TextRequest,
        prompt: list[int],
        *,
        max_tokens: int,
        constraint: Constraint | None,
        decode: Callable[[list[int]], str],
        end_tokens: Collection[int],
        lead: Sequence[int] = (),
        closing: Sequence[int] = (),
        jump: bool = True,
        spell: Callable[[int], bytes] | None = None,
    ) -> None:
        reasoning = request.reasoning
        self.tokens = [*prompt, *lead]
        #: The most tokens that there can be, with all the reasoning.
        self.limit = len(prompt) + max_tokens + (reasoning.tokens + len(closing) if reasoning else 0)
        self.constraint = constraint
        self.spell = spell
        self.cached = 0
        self.done = False
        self._start = len(prompt)
        self._max_tokens = max_tokens
        self._end = len(prompt) + max_tokens
        self._reasoning = reasoning
        self._closing = closing
        self._jump = jump and not spell
        self._decode = decode
        self._end_tokens = end_tokens
        self._stop = () if constraint else request.stop
        self._stop_window = max((len(stop.encode()) + 1 for stop in self._stop), default=0)
        self._cut = False
        self._held = (request.grammar, len(lead)) if request.on_policy and constraint else (None, 0)
        #: Each chosen token with its log-probability, by its place, if the request asks for them.
        self._chosen: dict[int, tuple[int, float | None]] | None = {} if request.logprobs else None
        self._scores: list[Score] = []
        self._teller = request.listener and _Teller(request.listener, decode, self._stop, self._start)
        if constraint and self._jump:
            self.tokens += constraint.forced(max_tokens - len(lead) - 1)

    def ahead(self) -> tuple[int, tuple[str, ...]]:
        """How many tokens can be chosen before a limit steps in, and the texts that would end such a run sooner."""
        room = self._end - len(self.tokens)
        if not (reasoning := self._reasoning):
            return room, self._stop
        unspent = reasoning.tokens - (len(self.tokens) - self._start)
        return min(room, max(unspent, 1)), (*self._stop, reasoning.markers.close)

    def take(self, token: int, logprob: float | None = None) -> None:
        """Add a token that was chosen after `tokens`, and those that the grammar or the reasoning budget then force."""
        if self._chosen is not None:
            self._chosen[len(self.tokens)] = token, logprob
        if token in self._end_tokens:
            self.done = True
            return
        self.tokens.append(token)
        if constraint := self.constraint:
            constraint.accept([token])
            self.tokens += constraint.forced(self.limit - len(self.tokens)) if self._jump else []
            self.done = constraint.complete
        elif self._stop:
            tail = self._tail(self._stop_window)
            self.done = any(stop in tail for stop in self._stop)
        if self._reasoning and not self.done:
            self._follow(self._reasoning)
        if not self.done and len(self.tokens) >= self._end:
            self.done = self._cut = True
        if self._teller:
            self._teller.tell(self.tokens)

    def score(self, token: int, logprob: float | None, best: Iterable[tuple[int, float]]) -> None:
        """Note how likely a token was that has been taken, and the `best` that could have come in its place."""
        if (spell := self.spell) and token not in self._end_tokens:
            others = tuple(Score(spell(other), _finite(its)) for other, its in best)
            self._scores.append(Score(spell(token), _finite(logprob), others))

    def _follow(self, reasoning: Reasoning) -> None:
        """Keep reasoning to its budget. The reply's own tokens count from where it ends."""
        open, close = reasoning.markers.open, reasoning.markers.close
        if not reasoning.begun:
            start = self._tail(len(self.tokens)).lstrip()
            if not start.startswith(open):
                self._reasoning = reasoning if open.startswith(start) else None
                return
            self._reasoning = replace(reasoning, begun=True)
        self._end = self.limit
        if close not in self._tail(len(close.encode())):
            if len(self.tokens) - self._start < reasoning.tokens:
                return
            self.tokens += self._closing[: self.limit - len(self.tokens)]
        self._reasoning, self._end = None, min(self.limit, len(self.tokens) + self._max_tokens)

    def _tail(self, count: int) -> str:
        return self._decode(self.tokens[max(self._start, len(self.tokens) - count) :])

    def result(self) -> Text:
        output = self.tokens[self._start :]
        closing = self.constraint.close() if self._cut and self.constraint else []
        text = until_stop(self._decode(output + closing), self._stop)
        usage = Usage(self._start, len(output), min(self.cached, self._start))
        if self._chosen is None:
            return Text(text, usage, self._cut)
        # The end token is chosen too, though it never joins `tokens`.
        steps = {place: (token, None) for place, token in enumerate(output + closing, self._start)} | self._chosen
        ids, logprobs = zip(*steps.values(), strict=True)
        tokens = Tokens(tuple(self.tokens[: self._start]), ids, logprobs, 0, *self._held)
        if self.spell:
            scores = without_end(tuple(self._scores), self._decode(output)[len(text) :])
            tokens = ScoredTokens(tokens.prompt, ids, logprobs, scores=scores)
        return Text(text, usage, self._cut, tokens=tokens)


def _finite(logprob: float | None) -> float:
    return _LEAST_LOGPROB if logprob is None else max(logprob, _LEAST_LOGPROB)
