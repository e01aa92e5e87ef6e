"""The saved index: `<folder>/<model key>/<corpus key>.npz`, which holds a vector for the hash of each text.

A vector is found by its text, so none can be stale, and a corpus takes what it can from the model's other files.
The word indexes and FAISS's are built from the corpus at each start.
"""

import hashlib
import io
import os
import re
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from engine.core.errors import one_line
from engine.core.folder import Folder, StorageError, below
from engine.core.mirror import cache_folder

VERSION = 1
KEPT_FOR_A_MODEL = 16
_NAME = re.compile(r"[0-9a-f]{16}\.npz")

Embed = Callable[[list[str]], np.ndarray]
Note = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Embedded:
    """`fresh` counts the texts that had no vector yet. `path` is None if the index could not be saved."""

    vectors: np.ndarray
    fresh: int
    path: str | None


class IndexStore:
    def __init__(self, folder: str | None, model: str, note: Note) -> None:
        """`model` is the model's identity, and `note` is told of each file that is of no use."""
        self._folder = Folder(below(folder or str(cache_folder("indexes")), _hash(model)[:16]))
        self._model = model
        self._note = note

    def embedded(self, texts: Sequence[str], embed: Embed) -> Embedded:
        """One vector for each text. `embed` is called once with the new texts, if there are any."""
        hashes = [_hash(text) for text in texts]
        wanted = dict(zip(hashes, texts, strict=True))
        name = f"{_hash(''.join(sorted(wanted)))[:16]}.npz"
        path, files = f"{self._folder.name}/{name}", self._files()
        known = self._read(name, wanted) if name in files else {}
        whole = len(known) == len(wanted)
        for other in files:
            if other != name and (missing := {key: text for key, text in wanted.items() if key not in known}):
                known |= self._read(other, missing)
        if fresh := [key for key in wanted if key not in known]:
            known |= zip(fresh, embed([wanted[key] for key in fresh]), strict=True)
        if whole and self._folder.local:
            with suppress(OSError):
                os.utime(path)
        saved = whole or self._write(name, known)
        return Embedded(np.stack([known[key] for key in hashes]), len(fresh), path if saved else None)

    def _files(self) -> list[str]:
        """The last used first; on a remote store, the last written."""
        with suppress(StorageError):
            ours = [info for info in self._folder.entries() if _NAME.fullmatch(info.base_name)]
            return [info.base_name for info in sorted(ours, key=lambda info: info.mtime_ns, reverse=True)]
        return []

    def _read(self, name: str, wanted: dict[str, str]) -> dict[str, np.ndarray]:
        """The zip format's checksums show a file that is cut off or changed."""
        if (data := self._folder.read(name)) is None:
            return {}
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(data)) as file:
                if (version := file["toolgrove_index"].item()) != VERSION:
                    raise ValueError(f"its format is version {version}, not {VERSION}")
                if file["model"].item() != self._model:
                    raise ValueError("another model made it")
                hashes = file["hashes"].astype(str).tolist()
                if wanted.keys().isdisjoint(hashes):
                    return {}
                return {key: row for key, row in zip(hashes, file["vectors"], strict=True) if key in wanted}
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
            cause = f"this index is cut off, damaged or stale, and is discarded ({one_line(error)})"
            self._note(f"{self._folder.name}/{name}: {cause}")
            with suppress(StorageError):
                self._folder.delete(name)
            return {}

    def _write(self, name: str, known: dict[str, np.ndarray]) -> bool:
        stream = io.BytesIO()
        hashes, vectors = np.array(list(known), "S"), np.stack(list(known.values()))
        np.savez(stream, toolgrove_index=VERSION, model=self._model, hashes=hashes, vectors=vectors)
        try:
            self._folder.make()
            self._folder.write(name, stream.getvalue())
            for old in [other for other in self._files() if other != name][KEPT_FOR_A_MODEL - 1 :]:
                self._folder.delete(old)
        except StorageError as error:
            self._note(f"the index is not saved: {error}")
            return False
        return True


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
