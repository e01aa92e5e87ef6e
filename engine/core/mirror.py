"""A model's folder at a URI, copied once to each machine that loads it."""

import hashlib
import os
import shutil
from pathlib import Path

from filelock import FileLock

from engine.core.errors import InputError
from engine.core.folder import Folder, StorageError
from engine.core.secrets import without_keys

#: What training leaves beside a model.
_LEFT_BEHIND = ("checkpoints", "tensorboard")


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "toolgrove", name)


def placed(model: str) -> str:
    """A folder by its absolute path, which a worker with another working folder finds too."""
    return os.path.abspath(model) if os.path.isdir(model) else model


def on_disk(model: str) -> str:
    """A hub name or a path as it is, and for a URI a local copy. The copy is made again when a file there changes."""
    if "://" not in model:
        return model
    if without_keys(model) != model:
        raise InputError("a model's URI is stored with its results, so give the store's keys in the environment")
    folder = Folder(model)
    if folder.local:
        return folder.name
    files = {name: (entry.size, entry.mtime_ns) for name, entry in sorted(folder.walk(skip=_is_left_out))}
    if not files:
        raise InputError(f"{folder.name}: no such model folder")
    key = hashlib.sha256(ascii((folder.name, files)).encode()).hexdigest()[:16]
    copy = cache_folder("models") / key
    partial = copy.with_suffix(".partial")
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_suffix(".lock")):
            if not copy.is_dir():
                for name in files:
                    folder.download(name, partial / name)
                partial.rename(copy)
    except (OSError, StorageError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise StorageError(f"{folder.name} cannot be copied to {copy.parent}: {error}") from None
    return str(copy)


def _is_left_out(name: str) -> bool:
    return name in _LEFT_BEHIND or os.path.basename(name).startswith(".")
