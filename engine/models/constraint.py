"""Which tokens a grammar allows next in one reply."""

from typing import Any

import llguidance
import llguidance.hf
import numpy as np

from engine.core.errors import InputError

# In the order that ends open JSON soonest.
_CLOSERS = (b'"', b"}", b"]", b"0")
_MAX_CLOSING_TOKENS = 256


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: list[int]) -> None:
        size = max(vocabulary, len(tokenizer))
        try:
            self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, n_vocab=size, eos_token=end_tokens)
        except ValueError as error:
            raise InputError(f"no grammar can follow this model's tokenizer ({error}); pass --no_grammar") from None
        singles = {self._tokenizer.decode_bytes([token]): token for token in range(len(tokenizer))}
        self._closers = [singles[closer] for closer in _CLOSERS if closer in singles]

    def spell(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])

    def start(self, grammar: str) -> "Constraint":
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            cause = matcher.get_error().splitlines()[0]
            raise InputError(f"a tool's schema has no grammar ({cause}); correct it, or pass --no_grammar")
        return Constraint(matcher, self._closers)


class Constraint:
    def __init__(self, matcher: llguidance.LLMatcher, closers: list[int]) -> None:
        self._matcher = matcher
        self._closers = closers

    @property
    def complete(self) -> bool:
        """Whether nothing but the end token can follow."""
        return self._matcher.is_stopped()

    def accept(self, tokens: list[int]) -> None:
        if not self._matcher.consume_tokens(tokens):
            raise RuntimeError(f"the grammar failed: {self._matcher.get_error().splitlines()[0]}")

    def forced(self, limit: int) -> list[int]:
        """Accept and return the tokens that the grammar leaves no choice about."""
        tokens = self._matcher.compute_ff_tokens()[:limit]
        self.accept(tokens)
        return tokens

    def close(self) -> list[int]:
        """Tokens that end a reply which ran out of room, so that it still parses. Empty if there are none."""
        tokens: list[int] = []
        while not self._matcher.is_accepting():
            if len(tokens) >= _MAX_CLOSING_TOKENS:
                return []
            if forced := self.forced(_MAX_CLOSING_TOKENS):
                tokens += forced
                continue
            allowed = self.allowed()
            tokens.append(next((token for token in self._closers if allowed[token]), int(allowed.argmax())))
            self.accept(tokens[-1:])
        return tokens

    def allowed(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, bitorder="little").view(bool)

    def masks(self, draft: list[int]) -> dict[int, bytes]:
        """The bits of `allowed` at each choice that a reply would meet along `draft`, by the tokens before it."""
        matcher, count = self._matcher, 0
        masks = {0: matcher.compute_bitmask()}
        while count < len(draft) and masks[count][draft[count] // 8] >> draft[count] % 8 & 1:
            # A matcher cannot roll back over a rule that has a token limit.
            matcher = matcher if count else matcher.deep_copy()
            matcher.consume_token(draft[count])
            forced = matcher.compute_ff_tokens()
            guessed, count = draft[count + 1 :][: len(forced)], count + 1 + len(forced)
            if guessed != forced or not matcher.consume_tokens(forced) or matcher.is_stopped():
                break
            masks[count] = matcher.compute_bitmask()
        return masks
