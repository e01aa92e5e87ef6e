"""The output folder, at a path or a URI: the manifest, checkpoints, and in the end the model."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from engine.core.errors import InputError
from engine.core.folder import SCRATCH, Folder
from engine.core.job_folder import JobFolder
from engine.core.stores import sync
from engine.core.version import __version__
from engine.models.checkpoint import ADAPTER, CARD

CHECKPOINTS, LOGS = "checkpoints", "tensorboard"
_WAY_OUT = "choose another --output, or pass --overwrite"


class TrainingFolder(JobFolder):
    """The manifest names a checkpoint only once every worker has written its part, so a kill leaves a whole one."""

    MANIFEST, MARKER = "training.json", "toolgrove_training"
    #: The subfolders that a fresh start deletes.
    WORKING: tuple[str, ...] = (CHECKPOINTS, LOGS)

    def finished(self, identity: dict[str, Any], unchanged: Collection[str] | None = None) -> dict[str, Any] | None:
        """The result, if this training's model is there. Raises `InputError` if the folder holds another's work."""
        stored = self.manifest()
        if not stored or not (stored["checkpoints"] or stored["result"]):
            return None
        self.refuse_changes(stored["settings"], identity, _WAY_OUT, unchanged)
        return stored["result"] if set(stored["files"]) <= self._names("") else None

    def open(self, identity: dict[str, Any], *, overwrite: bool, unchanged: Collection[str] | None = None) -> None:
        """Resume, or else start afresh. An earlier training's model stays until the new one takes its place."""
        stored = self.manifest()
        if not stored and {"config.json", ADAPTER, *self.WORKING} & self._names(""):
            raise InputError(f"{self.name}: it holds a model or logs that this command did not write; choose another")
        self.create()
        if stored and stored["checkpoints"] and not overwrite:
            self.finished(identity, unchanged)
            return
        files = stored["files"] if stored else []
        self.save(
            self.MANIFEST,
            {"created_by": __version__, "settings": identity, "checkpoints": [], "files": files, "result": None},
        )
        for name in self.WORKING:
            self.delete_folder(name)

    def update(self, **fields: Any) -> None:
        self.save(self.MANIFEST, (self.manifest() or {}) | fields)

    @contextmanager
    def exporting(self) -> Iterator[str]:
        """A folder to save the model in. What an earlier export leaves over goes only once this one is stored."""
        earlier = (self.manifest() or {})["files"]
        with self.writing() as folder, ExitStack() as stack:
            os.makedirs(scratch := f"{folder}/{SCRATCH}", exist_ok=True)
            staged = stack.enter_context(tempfile.TemporaryDirectory(dir=scratch))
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
            self.delete(os.path.basename(name))
        self.update(files=files)

    def would_replace(self, model: str) -> bool:
        """Whether a training here writes over, or deletes, the model at that place."""
        ours, theirs = (os.path.realpath(f.name) if f.local else f.name for f in (self, Folder(model)))
        return theirs == ours or f"{theirs}/".startswith(tuple(f"{ours}/{name}/" for name in self.WORKING))

    def latest(self) -> str | None:
        names = (self.manifest() or {}).get("checkpoints")
        return names[-1] if names else None

    def commit(self, name: str, keep: int) -> None:
        """Make `name` the checkpoint to resume from. Older and half-written ones go."""
        kept = [*(self.manifest() or {})["checkpoints"], name][-keep:]
        self.update(checkpoints=kept)
        for other in self._names(CHECKPOINTS) - set(kept):
            self.delete_folder(f"{CHECKPOINTS}/{other}")

    def _names(self, subfolder: str) -> set[str]:
        return {info.base_name for info in self.entries(subfolder)}
