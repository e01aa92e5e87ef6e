"""Have a language model write queries that each API could answer, and keep them beside the saved vectors.

They are saved as `<folder>/queries/<writer key>/<key>.json`, by the hash of each prompt, so each is written once.
"""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ValidationError

from engine.core.concurrency import for_each, run_to_end
from engine.core.errors import InputError, ToolgroveError, one_line, prefixed, redact
from engine.core.folder import Folder, below
from engine.core.literals import encodable
from engine.core.model import Message, Request, close
from engine.core.plugins import digest_all
from engine.core.terminal import Note, progress
from engine.core.tools import derive_seed
from engine.models.loading import build_model
from engine.models.plan import ModelPlan, plan_model
from engine.models.settings import ModelSettings
from engine.retrieval.documents import Document, render

_COUNT = 3
# It has no example, since a small model writes about the example in place of the tool.
_PROMPT = (
    "An assistant has this tool:\n\n{docs}\n\n"
    "Write {count} different requests that a user might type, and that the assistant would need this tool for. "
    "Make each short and specific, in everyday words. Reply with a numbered list and nothing else."
)
_BULLET = re.compile(r"^\s*(?:\d+[.)]|[-*\u2022])\s+")
_MAX_TOKENS = 40 * _COUNT
_IN_FLIGHT = 32
_SAVED_AT_ONCE = 256


class _Saved(BaseModel):
    toolgrove_likely_queries: Literal[1] = 1
    queries: dict[str, tuple[str, ...]]


def plan_writer(model: str, device: str) -> ModelPlan:
    """`model` is a Hugging Face model, or a YAML file of any model's settings. Raises `InputError`."""
    filed = os.path.splitext(model)[1].lower() in (".yaml", ".yml")
    with prefixed("--query_writer"):
        given = {} if filed else {"model_path": model, "device": device}
        return plan_model(ModelSettings.load(given, model if filed else None))


def writer_key(writer: ModelPlan) -> str:
    settings = writer.settings
    choices = (settings.temperature, settings.seed, settings.max_new_tokens, settings.reasoning)
    return digest_all([writer.identity, writer.endpoint or "", repr(choices)])


def with_likely_queries(documents: Sequence[Document], writer: ModelPlan, location: str, note: Note) -> list[Document]:
    """The model is loaded only if some are not saved yet. If it fails, those that it wrote are kept."""
    folder = Folder(below(below(location, "queries"), writer_key(writer)))
    folder.make()
    prompts = [_PROMPT.format(docs=render(document, "plain"), count=_COUNT) for document in documents]
    keys = [digest_all([prompt]) for prompt in prompts]
    known, unsaved = _read(folder, note), dict[str, tuple[str, ...]]()

    def save() -> None:
        if unsaved:
            folder.write(f"{digest_all(unsaved)}.json", _Saved(queries=unsaved).model_dump_json().encode())
            unsaved.clear()

    def keep(key: str, queries: tuple[str, ...]) -> None:
        known[key] = unsaved[key] = queries
        if len(unsaved) >= _SAVED_AT_ONCE:
            save()

    if missing := {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in known}:
        note(f"writing likely queries for {len(missing):,} of {len(documents):,} APIs")
        try:
            run_to_end(_write(writer, missing, keep))
        except Exception as error:
            kind = type(error) if isinstance(error, ToolgroveError) else InputError
            raise kind(f"--query_writer: {redact(one_line(error), writer.secrets())}") from None
        finally:
            save()
    if without := sum(not known[key] for key in keys):
        note(f"--query_writer wrote no query for {without:,} API(s), which are found by their docs alone")
    return [replace(document, likely_queries=known[key]) for document, key in zip(documents, keys, strict=True)]


def _read(folder: Folder, note: Note) -> dict[str, tuple[str, ...]]:
    names = sorted(name for name in folder.sizes() if name.endswith(".json"))
    known: dict[str, tuple[str, ...]] = {}
    for name, data in zip(names, folder.each(folder.read, names), strict=True):
        try:
            known |= _Saved.model_validate_json(data or b"").queries
        except ValidationError as error:
            note(f"{folder.name}/{name}: damaged or of another version, and not used ({one_line(error)})")
    return known


async def _write(writer: ModelPlan, prompts: dict[str, str], keep: Callable[[str, tuple[str, ...]], None]) -> None:
    settings, model = writer.settings, build_model(writer)

    async def write(key: str) -> None:
        request = Request(
            (Message("user", prompts[key]),),
            temperature=settings.temperature,
            max_tokens=settings.max_new_tokens or _MAX_TOKENS,
            seed=derive_seed(settings.seed, key),
            reasoning=settings.reasoning,
            reasoning_tokens=settings.max_reasoning_tokens,
        )
        keep(key, queries := _queries_in((await model.complete(request)).message.content or ""))
        show(not queries)

    try:
        with progress(len(prompts), hidden=False, unit="APIs") as show:
            await for_each(write, prompts, _IN_FLIGHT)
    finally:
        await close(model)


def _queries_in(reply: str) -> tuple[str, ...]:
    """A line that ends in a colon introduces the others."""
    lines = (_BULLET.sub("", line).strip().strip('"') for line in encodable(reply).splitlines())
    return tuple(dict.fromkeys(line for line in lines if line and not line.endswith(":")))[:_COUNT]
