"""A Hugging Face tokenizer, as the formats and the local runtime use it."""

from collections.abc import Iterator
from contextlib import contextmanager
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


class Tokenizer:
    def __init__(self, path: str) -> None:
        with loading(path):
            self.hf = transformers.AutoTokenizer.from_pretrained(on_disk(path), trust_remote_code=False)
        self.added_tokens: dict[str, int] = self.hf.get_added_vocab()
        added = self.hf.added_tokens_decoder.values()
        self.special_tokens = sorted({*self.hf.all_special_tokens, *(t.content for t in added if t.special)})

    @property
    def has_template(self) -> bool:
        return bool(self.hf.chat_template)

    @property
    def source(self) -> str:
        return str(self.hf.chat_template or "")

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
            return self.hf.apply_chat_template(messages, **options, **switches)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template says: {error}") from None

    def read(self, text: str, tools: list[dict[str, Any]]) -> dict[str, Any]:
        if not getattr(self.hf, "response_template", None):
            raise ValueError("the model has no response template")
        return self.hf.parse_response(text, prefix="", tools=tools)

    def encode(self, prompt: str) -> list[int]:
        """Token ids, with one beginning token even if a chat template has already written it."""
        begun = bool(self.hf.bos_token) and prompt.startswith(self.hf.bos_token)
        return self.hf.encode(prompt, add_special_tokens=not begun)

    def decode(self, tokens: list[int]) -> str:
        return self.hf.decode(tokens, clean_up_tokenization_spaces=False)
