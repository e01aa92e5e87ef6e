"""The output folder, at a path or a URI: the manifest, checkpoints, and in the end the model."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from engine.core.claims import claimed
from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.core.stores.disk import sync
from engine.core.version import __version__
from engine.models.export import ADAPTER, CARD
from engine.runs.store import refuse_if_temporary

VERSION = 1
MANIFEST, CHECKPOINTS, LOGS = "training.json", "checkpoints", "tensorboard"
_MARK = "toolgrove_training"
_WAY_OUT = "choose another --output_dir, or pass --overwrite_output_dir"


class Output:
    """The manifest names a checkpoint only once every worker has written its part, so a kill leaves a whole one."""

    def __init__(self, location: str) -> None:
        self._folder = Folder(location)
        refuse_if_temporary("--output_dir", self._folder)
        self.name = self._folder.name
        self.claimed = partial(claimed, self._folder)
        self.writing, self.reading = self._folder.writing, self._folder.reading

    def manifest(self) -> dict[str, Any] | None:
        if (data := self._folder.read(MANIFEST)) is None:
            return None
        with suppress(ValueError, KeyError, TypeError):
            if (manifest := json.loads(data))[_MARK] == VERSION:
                return manifest
        raise InputError(f"{self.name}/{MANIFEST}: not a training manifest of version {VERSION}; choose another folder")

    def finished(self, identity: dict[str, Any]) -> dict[str, Any] | None:
        """The result, if this training's model is there. Raises `InputError` if the folder holds another's work."""
        stored = self.manifest()
        if not stored or not (stored["checkpoints"] or stored["result"]):
            return None
        changes = [f"{k} was {v}, now {identity[k]}" for k, v in stored["settings"].items() if identity.get(k, v) != v]
        if changes:
            raise InputError(f"{self.name}: it holds a training with other settings ({'; '.join(changes)}); {_WAY_OUT}")
        return stored["result"] if set(stored["files"]) <= self._names("") else None

    def open(self, identity: dict[str, Any], *, overwrite: bool) -> None:
        """Resume, or else start afresh. An earlier training's model stays until the new one takes its place."""
        stored = self.manifest()
        if not stored and {"config.json", ADAPTER, CHECKPOINTS, LOGS} & self._names(""):
            raise InputError(f"{self.name}: it holds a model or logs that this command did not write; choose another")
        self._folder.create()
        if stored and stored["checkpoints"] and not overwrite:
            self.finished(identity)
            return
        files = stored["files"] if stored else []
        self._write(
            {"created_by": __version__, "settings": identity, "checkpoints": [], "files": files, "result": None}
        )
        self._folder.delete_folder(CHECKPOINTS)
        self._folder.delete_folder(LOGS)

    def update(self, **fields: Any) -> None:
        self._write((self.manifest() or {}) | fields)

    @contextmanager
    def exporting(self) -> Iterator[str]:
        """A folder to save the model in. What an earlier export leaves over goes only once this one is stored."""
        earlier = (self.manifest() or {})["files"]
        with self.writing() as folder, tempfile.TemporaryDirectory(dir=folder, prefix=".") as staged:
            yield staged
            # PEFT adds an empty model card, which must not replace the user's.
            files = sorted(set(os.listdir(staged)) - {"README.md"})
            self.update(files=sorted({*earlier, *files}))
            for name in files:
                # safetensors makes its files private, whatever the umask.
                shutil.copymode(f"{staged}/{CARD}", f"{staged}/{name}")
                sync(Path(staged, name))
            for name in files:
                shutil.move(f"{staged}/{name}", f"{folder}/{name}")
        for name in set(earlier) - set(files):
            self._folder.delete(os.path.basename(name))
        self.update(files=files)

    def would_replace(self, model: str) -> bool:
        """Whether a training here writes over, or deletes, the model at that place."""
        ours, theirs = (os.path.realpath(f.name) if f.local else f.name for f in (self._folder, Folder(model)))
        return theirs == ours or f"{theirs}/".startswith((f"{ours}/{CHECKPOINTS}/", f"{ours}/{LOGS}/"))

    def latest(self) -> str | None:
        names = (self.manifest() or {}).get("checkpoints")
        return names[-1] if names else None

    def commit(self, name: str, keep: int) -> None:
        """Make `name` the checkpoint to resume from. Older and half-written ones go."""
        kept = [*(self.manifest() or {})["checkpoints"], name][-keep:]
        self.update(checkpoints=kept)
        for other in self._names(CHECKPOINTS) - set(kept):
            self._folder.delete_folder(f"{CHECKPOINTS}/{other}")

    def _write(self, manifest: dict[str, Any]) -> None:
        self._folder.write(MANIFEST, json.dumps({_MARK: VERSION} | manifest, indent=1).encode())

    def _names(self, subfolder: str) -> set[str]:
        return {info.base_name for info in self._folder.entries(subfolder)}
