"""A folder on this machine, or on a mount. A write is synced before it takes the old file's place."""

import errno
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from engine.core.stores import Entry

_PARTIAL = ".partial"
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


class Disk:
    def __init__(self, root: str) -> None:
        self._root = Path(root)

    def make(self, name: str) -> None:
        if not (folder := self._root / name).is_dir():
            new = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            for path in new:
                sync(path.parent)

    def tidy(self, name: str) -> None:
        """Delete what a killed writer left half done."""
        for file in (self._root / name).glob(f".*{_PARTIAL}"):
            if file.is_file():
                file.unlink(missing_ok=True)

    def entries(self, name: str) -> list[Entry]:
        found = []
        with suppress(FileNotFoundError), os.scandir(self._root / name) as listing:
            for entry in listing:
                with suppress(FileNotFoundError):
                    if not (entry.name.startswith(".") and entry.name.endswith(_PARTIAL)):
                        facts = entry.stat()
                        found.append(Entry(entry.name, entry.is_file(), facts.st_size, facts.st_mtime_ns))
        return found

    def read(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    def write(self, name: str, data: bytes, *, new: bool = False) -> None:
        """With `new`, raises FileExistsError in place of replacing a file."""
        target = self._root / name
        self.make(os.path.dirname(name))
        partial = target.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")
        try:
            with partial.open("wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            (_link if new else os.replace)(partial, target)
            sync(target.parent)
        finally:
            partial.unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)

    def delete_folder(self, name: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            shutil.rmtree(self._root / name)

    def download(self, name: str, target: Path) -> None:
        shutil.copyfile(self._root / name, target)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        if target.exists():
            raise FileExistsError(target) from None
        source.replace(target)


def sync(path: Path) -> None:
    """Some mounts cannot sync a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
