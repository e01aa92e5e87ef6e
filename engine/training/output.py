"""The output folder, on any pyarrow filesystem: the manifest, checkpoints, and in the end the model."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow.fs

from engine.core.errors import InputError, one_line
from engine.core.version import __version__
from engine.models.export import ADAPTER
from engine.runs.folder import Folder, StorageError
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
        self._fs, self._path = pyarrow.fs.FileSystem.from_uri(self.name if self._folder.local else location)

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
        self._delete(CHECKPOINTS)
        self._delete(LOGS)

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
            self._delete(f"{CHECKPOINTS}/{other}")

    @contextmanager
    def writing(self, subfolder: str = "") -> Iterator[str]:
        """A local folder, whose files are in `subfolder` afterwards."""
        target = f"{self._path}/{subfolder}".rstrip("/")
        with self._errors(subfolder):
            if self._folder.local:
                os.makedirs(target, exist_ok=True)
                yield target
                return
            with tempfile.TemporaryDirectory(prefix="toolgrove-") as staged:
                yield staged
                for folder, _, _ in os.walk(staged):
                    self._fs.create_dir(target + folder.removeprefix(staged))
                pyarrow.fs.copy_files(staged, target, destination_filesystem=self._fs)

    @contextmanager
    def reading(self, subfolder: str) -> Iterator[str]:
        """A local folder with the files of `subfolder`."""
        source = f"{self._path}/{subfolder}"
        if self._folder.local:
            yield source
            return
        with tempfile.TemporaryDirectory(prefix="toolgrove-") as staged:
            with self._errors(subfolder):
                pyarrow.fs.copy_files(source, staged, source_filesystem=self._fs)
            yield staged

    def _write(self, manifest: dict[str, Any]) -> None:
        self._folder.write(MANIFEST, json.dumps({_MARK: VERSION} | manifest, indent=1).encode())

    def _names(self, subfolder: str) -> set[str]:
        selector = pyarrow.fs.FileSelector(f"{self._path}/{subfolder}".rstrip("/"), allow_not_found=True)
        with self._errors(subfolder):
            return {info.base_name for info in self._fs.get_file_info(selector)}

    def _delete(self, subfolder: str) -> None:
        with self._errors(subfolder), suppress(FileNotFoundError, NotADirectoryError):
            self._fs.delete_dir(f"{self._path}/{subfolder}")

    @contextmanager
    def _errors(self, subfolder: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"{self.name}/{subfolder}".rstrip("/") + f": {one_line(error)}") from None
