"""Texts to tokens and labels."""

from collections.abc import Sequence

import numpy as np

from engine.core.errors import InputError
from engine.models.tokenizer import Tokenizer
from engine.training.merging import Example

_HERMES_END = "<|im_end|>"


class Encoder:
    def __init__(self, path: str, format: str) -> None:
        self.tokenizer = Tokenizer(path)
        ending = self.tokenizer.added_tokens.get(_HERMES_END) if format == "hermes" else None
        self._end = self.tokenizer.hf.eos_token_id if ending is None else ending
        if self._end is None:
            raise InputError(f"{path}: the tokenizer has no end token, so a reply could never end")
        if not self.tokenizer.hf.is_fast:
            raise InputError(f"{path}: the tokenizer gives no offsets; add its tokenizer.json")

    def encode(self, prompt: str, replies: Sequence[str]) -> list[Example]:
        """The prompt has the tokens that inference gives it. Each reply and the end token follow, supervised.

        Tokenised as one text, the prompt's last space could split differently from what a served model sees.
        Tokenised alone, a reply could gain a leading space. So the reply's tokens come from the whole text, by offset.
        """
        head = self.tokenizer.encode(prompt)
        examples = []
        for reply in replies:
            whole = self.tokenizer.hf(prompt + reply, add_special_tokens=False, return_offsets_mapping=True)
            spans = zip(whole["input_ids"], whole["offset_mapping"], strict=True)
            tail = [(token, begin) for token, (begin, end) in spans if end > len(prompt)]
            if tail and tail[0][1] < len(prompt):
                labels = self.tokenizer.hf.encode(reply, add_special_tokens=False)
            else:
                labels = [token for token, _ in tail]
            examples.append(Example(np.array([*head, *labels, self._end], np.int32), len(head)))
        return examples
