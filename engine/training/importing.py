"""Write a data set's conversations as rows in the model's own format, for the length of a training."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile

from engine.core.errors import InputError
from engine.core.literals import encodable
from engine.core.model import Message
from engine.core.terminal import note
from engine.data.examples import Examples, Item
from engine.data.imports import DataSet
from engine.data.rows import Header, file_lines, is_rendered
from engine.data.solutions import Dropped, Solution
from engine.data.summary import Summary
from engine.models.plan import FORMATS, ModelPlan
from engine.models.settings import ModelSettings
from engine.models.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Imported:
    """`left_out` counts conversations and rows by reason, and `too_long` the rows after one that is over the limit."""

    files: list[str]
    left_out: dict[str, int]
    too_long: int


def imported_header(path: str, model: str, prompt_pack: str | None) -> Header:
    """The header that `preprocess` would give the data set. Raises `InputError`."""
    data, settings = DataSet([path]), ModelSettings.load({"model_path": model, "prompt_pack": prompt_pack})
    return Examples(data.plan(settings, own_wording=bool(prompt_pack)), data.kind).header


@contextmanager
def as_rows(paths: list[str], header: Header, model: str, limit: int) -> Iterator[Imported]:
    """A file of rows stays as it is, and a data set gets one with this `header` for as long as the block lasts."""
    files, left_out, too_long = list[str](), Counter[str](), 0

    def items(solution: Solution | Dropped) -> Iterator[Item]:
        nonlocal too_long
        if isinstance(solution, Dropped):
            yield solution
            return
        short = _shortened(solution, tokenizer, limit)
        too_long += len(solution.turns) - len(short.turns)
        yield from examples.pairs(short, ()) if header.kind == "pairs" else examples.rows(short, hints=False)

    with tempfile.TemporaryDirectory(prefix="toolgrove-") as folder:
        for path in paths:
            if is_rendered(path):
                files.append(path)
                continue
            if header.format not in FORMATS or not header.pack:
                raise InputError(f"{path}: write it in the training file's format, with `toolgrove preprocess --data`")
            settings = ModelSettings(model_path=model, today=header.today)
            examples = Examples(ModelPlan(settings=settings, pack=header.pack, format=header.format), header.kind)
            tokenizer, summary = Tokenizer(model), Summary(header.kind, header.format, "conversations")
            kept = summary.kept(map(items, DataSet([path], kind=header.kind).solutions(header.pack)))
            files.append(os.path.join(folder, f"{len(files)}.jsonl"))
            with open(files[-1], "w", encoding="utf-8") as stream:
                stream.writelines(file_lines(examples.header, kept))
            first, *rest = summary.lines()
            note(f"{path}: {first}", *rest)
            left_out += summary.dropped_trees + summary.dropped
        yield Imported(files, dict(left_out), too_long)


def _shortened(solution: Solution, tokenizer: Tokenizer, limit: int) -> Solution:
    """Each row holds all the turns before it, so the rows of a long conversation would cost its length squared.

    They end with the first whose prompt must be over the limit, going by the texts that every format shows.
    """

    def shown(message: Message) -> str:
        return "" if message.calls else message.content or ""

    if len(solution.turns) < 2:
        return solution
    texts = ["".join(tool.description for tool in solution.tools), *map(shown, solution.turns[-1].history)]
    if sum(map(len, texts)) + len(texts) <= limit:
        return solution
    sizes = accumulate(len(tokenizer.hf.encode(encodable(text), add_special_tokens=False)) + 1 for text in texts)
    fitting = len(list(takewhile(lambda size: size <= limit, sizes)))
    return replace(solution, turns=solution.turns[: 1 + sum(len(turn.history) < fitting for turn in solution.turns)])
