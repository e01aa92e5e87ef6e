"""The output folder, on any pyarrow filesystem: the manifest, checkpoints, and in the end the model."""

import json
import os
from contextlib import suppress
from typing import Any

from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.core.version import __version__
from engine.models.export import ADAPTER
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
        """Resume, or else clear away the files that an earlier training wrote, and no others."""
        stored = self.manifest()
        if not stored and {"config.json", ADAPTER, CHECKPOINTS, LOGS} & self._names(""):
            raise InputError(f"{self.name}: it holds a model or logs that this command did not write; choose another")
        self._folder.create()
        if stored and stored["checkpoints"] and not overwrite:
            self.finished(identity)
            return
        self._write({"created_by": __version__, "settings": identity, "checkpoints": [], "files": [], "result": None})
        for name in stored["files"] if stored else ():
            self._folder.delete(os.path.basename(name))
        self._folder.delete_folder(CHECKPOINTS)
        self._folder.delete_folder(LOGS)

    def update(self, **fields: Any) -> None:
        self._write((self.manifest() or {}) | fields)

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
