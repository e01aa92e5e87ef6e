"""A generation's folder: the query files, what was dropped, a summary, and the model's replies for a rerun."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from engine.core.claims import claimed
from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.runs.store import refuse_if_temporary
from engine.toolbench.subsets import SUBSETS
from engine.training.data.instructions.sampling import TRAIN
from engine.training.data.instructions.writing import Reply

VERSION = 1
SUMMARY, DROPPED, REPLIES = "generation.json", "dropped.jsonl", "replies"
_MARK = "toolgrove_generation"
_FILES = {split: f"{split}.json" for split in (TRAIN, *SUBSETS)}


class GenerationFolder:
    def __init__(self, location: str) -> None:
        self._folder = Folder(location)
        self.name = self._folder.name
        refuse_if_temporary("--output_dir", self._folder)

    @contextmanager
    def opened(self) -> Iterator[None]:
        with claimed(self._folder):
            self._open()
            yield

    def _open(self) -> None:
        """Files of these names that no generation wrote, such as the benchmark's own, are never replaced."""
        version = self._load(SUMMARY).get(_MARK)
        if version is None and (taken := self._folder.sizes().keys() & {*_FILES.values(), SUMMARY, DROPPED}):
            raise InputError(f"{self.name}: it holds {min(taken)}, which is not a generation's; choose another folder")
        if version not in (None, VERSION):
            raise InputError(f"{self.name}/{SUMMARY}: format {version} needs a later release")
        self._folder.create(REPLIES)
        if version is None:
            self._summarise({})

    def reply(self, key: str, endpoint: str | None) -> Reply | None:
        """With an `endpoint`, none that another is known to have given."""
        stored = self._load(f"{REPLIES}/{key}.json")
        fits = "text" in stored and (endpoint is None or stored.get("endpoint", endpoint) == endpoint)
        return Reply(stored["text"], stored.get("problem")) if fits else None

    def keep(self, key: str, reply: Reply, endpoint: str | None) -> None:
        stored = {"text": reply.text, "problem": reply.problem, "endpoint": endpoint}
        self._folder.write(f"{REPLIES}/{key}.json", json.dumps(stored).encode())

    def finish(self, splits: Mapping[str, Sequence[Any]], dropped: Iterable[Any], summary: dict[str, Any]) -> None:
        """A split without queries has no file."""
        for split, name in _FILES.items():
            if queries := splits.get(split):
                self._folder.write(name, ("[\n" + ",\n".join(map(json.dumps, queries)) + "\n]\n").encode())
            else:
                self._folder.delete(name)
        self._folder.write(DROPPED, "".join(f"{json.dumps(entry)}\n" for entry in dropped).encode())
        self._summarise(summary)

    def _summarise(self, summary: dict[str, Any]) -> None:
        self._folder.write(SUMMARY, json.dumps({_MARK: VERSION, **summary}, indent=2).encode())

    def _load(self, name: str) -> dict[str, Any]:
        """Empty for a file that is missing or damaged."""
        with suppress(ValueError, TypeError, RecursionError):
            return {**json.loads(self._folder.read(name) or b"{}")}
        return {}
