"""The saved index: `<folder>/<model key>/<corpus key>.npz`, which holds a vector for the hash of each text.

A vector is found by its text, so none can be stale, and a corpus takes what it can from the model's other files.
The word indexes and FAISS's are built from the corpus at each start.
"""

import hashlib
import os
import uuid
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from engine.core.errors import one_line

VERSION = 1
KEPT_FOR_A_MODEL = 16

Embed = Callable[[list[str]], np.ndarray]
Note = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Embedded:
    """`fresh` counts the texts that had no vector yet. `path` is None if the index could not be saved."""

    vectors: np.ndarray
    fresh: int
    path: Path | None


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "toolgrove", "indexes")


class IndexStore:
    def __init__(self, folder: str | None, model: str, note: Note) -> None:
        """`model` is the model's identity, and `note` is told of each file that is of no use."""
        self._folder = (Path(folder).expanduser() if folder else default_folder()) / _hash(model)[:16]
        self._model = model
        self._note = note

    def embedded(self, texts: Sequence[str], embed: Embed) -> Embedded:
        """One vector for each text. `embed` is called once with the new texts, if there are any."""
        hashes = [_hash(text) for text in texts]
        wanted = dict(zip(hashes, texts, strict=True))
        path = self._folder / f"{_hash(''.join(sorted(wanted)))[:16]}.npz"
        known = self._read(path, wanted)
        whole = len(known) == len(wanted)
        for other in self._files():
            if other != path and (missing := {key: text for key, text in wanted.items() if key not in known}):
                known |= self._read(other, missing)
        if fresh := [key for key in wanted if key not in known]:
            known |= zip(fresh, embed([wanted[key] for key in fresh]), strict=True)
        if whole:
            with suppress(OSError):
                path.touch()
        saved = whole or self._write(path, known)
        return Embedded(np.stack([known[key] for key in hashes]), len(fresh), path if saved else None)

    def _files(self) -> list[Path]:
        """The last used first."""
        times = {}
        with suppress(OSError):
            for path in self._folder.glob("[0-9a-f]" * 16 + ".npz"):
                with suppress(FileNotFoundError):
                    times[path] = path.stat().st_mtime_ns
        return sorted(times, key=times.__getitem__, reverse=True)

    def _read(self, path: Path, wanted: dict[str, str]) -> dict[str, np.ndarray]:
        """The zip format's checksums show a file that is cut off or changed."""
        try:
            with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                if (version := file["toolgrove_index"].item()) != VERSION:
                    raise ValueError(f"its format is version {version}, not {VERSION}")
                if file["model"].item() != self._model:
                    raise ValueError("another model made it")
                hashes = file["hashes"].astype(str).tolist()
                if wanted.keys().isdisjoint(hashes):
                    return {}
                return {key: row for key, row in zip(hashes, file["vectors"], strict=True) if key in wanted}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
            self._note(f"{path}: this index is cut off, damaged or stale, and is discarded ({one_line(error)})")
            with suppress(OSError):
                path.unlink()
            return {}

    def _write(self, path: Path, known: dict[str, np.ndarray]) -> bool:
        partial = path.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as stream:
                hashes, vectors = np.array(list(known), "S"), np.stack(list(known.values()))
                np.savez(stream, toolgrove_index=VERSION, model=self._model, hashes=hashes, vectors=vectors)
            partial.replace(path)
            for old in self._files()[KEPT_FOR_A_MODEL:]:
                old.unlink(missing_ok=True)
            return True
        except OSError as error:
            self._note(f"{self._folder}: the index is not saved: {error.strerror}")
            return False
        finally:
            with suppress(OSError):
                partial.unlink()


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
