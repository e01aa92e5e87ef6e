"""A Hugging Face tokenizer, as the formats and the local runtime use it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import groupby
from typing import Any

import jinja2
import transformers

from engine.core.errors import InputError, ToolgroveError, one_line
from engine.models.checkpoint import on_disk


@contextmanager
def loading(path: str) -> Iterator[None]:
    """Keep the library's notices out of the output, and turn its many kinds of failure into one line."""
    transformers.logging.set_verbosity_error()
    try:
        yield
    except ToolgroveError:
        raise
    except Exception as error:
        raise InputError(f"{path}: cannot be loaded: {one_line(error)}") from None


def _generic(path: str) -> Any:
    """The tokenizer in the class that all families share, if its files say all that a chat template needs."""
    with suppress(Exception), loading(path):
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(on_disk(path), trust_remote_code=False)
        if tokenizer.chat_template and tokenizer.eos_token:
            return tokenizer
    return None


class Tokenizer:
    """transformers imports torch to choose a family's own class, `hf`, and that takes seconds.

    A process without torch, such as a driver that only tries the chat template, does without `hf` until it needs ids.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._templated: Any = None if "torch" in sys.modules else _generic(path)
        if self._templated is None:
            self._templated = self.hf
        self.added_tokens: dict[str, int] = self._templated.get_added_vocab()

    @cached_property
    def hf(self) -> Any:
        with loading(self._path):
            self._templated = transformers.AutoTokenizer.from_pretrained(on_disk(self._path), trust_remote_code=False)
        self.added_tokens = self._templated.get_added_vocab()
        return self._templated

    @cached_property
    def special_tokens(self) -> list[str]:
        added = self.hf.added_tokens_decoder.values()
        return sorted({*self.hf.all_special_tokens, *(t.content for t in added if t.special)})

    @property
    def has_template(self) -> bool:
        return bool(self._templated.chat_template)

    @property
    def source(self) -> str:
        return str(self._templated.chat_template or "")

    def apply(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        *,
        cue: bool = True,
        **switches: Any,
    ) -> str:
        options = {"tools": tools, "add_generation_prompt": cue, "tokenize": False}
        try:
            return self._templated.apply_chat_template(messages, **options, **switches)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template says: {error}") from None

    def read(self, text: str, tools: list[dict[str, Any]]) -> dict[str, Any]:
        if not getattr(self._templated, "response_template", None):
            raise ValueError("the model has no response template")
        return self._templated.parse_response(text, prefix="", tools=tools)

    def encode(self, prompt: str) -> list[int]:
        """Token ids, with one beginning token even if a chat template has already written it."""
        begun = bool(self.hf.bos_token) and prompt.startswith(self.hf.bos_token)
        return self.hf.encode(prompt, add_special_tokens=not begun)

    def decode(self, tokens: list[int]) -> str:
        """Bytes that make no character become U+FFFD, and the characters beside them stay."""
        text = self.hf.decode(tokens, clean_up_tokenization_spaces=False)
        if "\ufffd" in text and self._byte_tokens:
            return self.hf.decode(list(self._mended(tokens)), clean_up_tokenization_spaces=False)
        return text

    def _mended(self, tokens: list[int]) -> Iterator[int]:
        """With byte fallback, one stray byte would turn its whole run of byte tokens into U+FFFD."""
        values = self._byte_tokens
        ids = {value: token for token, value in values.items()}
        for in_bytes, run in groupby(tokens, values.__contains__):
            if in_bytes:
                yield from (ids[byte] for byte in bytes(values[each] for each in run).decode(errors="replace").encode())
            else:
                yield from run

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        """The tokens of a byte fallback that lie beyond ASCII, each with its byte."""
        vocabulary = self.hf.get_vocab()
        values = {vocabulary[name]: byte for byte in range(0x80, 0x100) if (name := f"<0x{byte:02X}>") in vocabulary}
        return values if len(values) == 0x80 else {}

    def decode_within(self, tokens: list[int]) -> str:
        """As they read after other text. At the start of a text, some tokenizers drop a space."""
        return self.decode([*self._word, *tokens]).removeprefix(self.decode(self._word))

    @cached_property
    def _word(self) -> list[int]:
        return self.hf.encode("a", add_special_tokens=False)
