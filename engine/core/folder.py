"""A folder at a path or a URI. The two behave alike: a reader sees the old file, no file or the whole new one."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, unquote, urlsplit

from engine.core.errors import InputError
from engine.core.stores import Disk, Entry, Objects, sync

#: Emptied whenever a run starts.
SCRATCH = ".partial"
#: Says who is writing to the folder.
CLAIM = ".writer"
_REQUESTS_IN_FLIGHT = 32

Item = TypeVar("Item")
Result = TypeVar("Result")


class StorageError(InputError):
    """The folder cannot be read or written."""


def below(location: str, name: str) -> str:
    """The location of a subfolder. A URI keeps its options."""
    if "://" not in location:
        return f"{location.rstrip('/')}/{name}"
    path, mark, options = location.partition("?")
    return f"{path.rstrip('/')}/{quote(name, safe='/@=')}{mark}{options}"


def beside(location: str) -> tuple["Folder", str]:
    """The folder that a file is in, and the file's name."""
    if "://" not in location:
        folder, name = os.path.split(location)
        return Folder(folder or "."), name
    Folder(location)
    path, mark, options = location.partition("?")
    folder, _, name = path.rpartition("/")
    return Folder(f"{folder}{mark}{options}"), unquote(name)


class Folder:
    """`name` is free of the keys and options that a URI can hold, and is the same for every spelling of a place."""

    def __init__(self, location: str) -> None:
        self.local = "://" not in location or location.startswith("file://")
        self.store: Disk | Objects
        try:
            if "://" in location and "#" in location:
                raise ValueError("write a # in a URI as %23")
            if self.local:
                self.name = os.path.abspath(_path_of(location))
                self.store = Disk(self.name)
            else:
                self.store = Objects(location)
                self.name = self.store.name
        except ValueError as error:
            raise InputError(f"{location.partition('://')[0]}://…: this URI cannot be used: {error}") from None

    def make(self, *subfolders: str) -> None:
        with self.errors():
            for name in ("", *subfolders):
                self.store.make(name)

    def create(self, *subfolders: str) -> None:
        """Make the folders, and clear away what a killed writer left half done."""
        self.make(*subfolders)
        with self.errors():
            self.store.delete_folder(SCRATCH)
            for name in ("", *subfolders):
                self.store.tidy(name)

    def entries(self, subfolder: str = "") -> list[Entry]:
        """Each file and folder that is directly in a folder."""
        with self.errors(subfolder):
            return [entry for entry in self.store.entries(subfolder) if entry.base_name != CLAIM]

    def sizes(self, subfolder: str = "") -> dict[str, int]:
        """The files directly in a folder, with their sizes."""
        return {entry.base_name: entry.size for entry in self.entries(subfolder) if entry.is_file}

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterable[Result]:
        """`map`, for work that reads or writes here. On a remote store many requests are in flight."""
        if self.local:
            return map(work, items)
        with ThreadPoolExecutor(_REQUESTS_IN_FLIGHT) as pool:
            return list(pool.map(work, items))

    def read(self, name: str) -> bytes | None:
        with self.errors(name), suppress(FileNotFoundError):
            return self.store.read(name)
        return None

    def write(self, name: str, data: bytes) -> None:
        """The file is on stable storage when this returns."""
        with self.errors(name):
            self.store.write(name, data)

    def write_new(self, name: str, data: bytes) -> bool:
        """Write a file unless it is there. Of several writers, exactly one gets True."""
        with self.errors(name), suppress(FileExistsError):
            self.store.write(name, data, new=True)
            return True
        return False

    def delete(self, name: str) -> None:
        with self.errors(name):
            self.store.delete(name)

    def delete_folder(self, subfolder: str) -> None:
        with self.errors(subfolder):
            self.store.delete_folder(subfolder)

    def download(self, name: str, target: Path) -> None:
        """Copy a file to this machine."""
        with self.errors(name):
            target.parent.mkdir(parents=True, exist_ok=True)
            self.store.download(name, target)

    @contextmanager
    def writing(self, subfolder: str = "") -> Iterator[str]:
        """A local folder for a library to write to. Its files are on stable storage in `subfolder` afterwards.

        The largest go first, so that a store which refuses one has replaced the fewest.
        """
        with self.errors(subfolder):
            if isinstance(self.store, Disk):
                self.store.make(subfolder)
                yield str(target := Path(self.name, subfolder))
                for path in (*target.rglob("*"), target):
                    with suppress(FileNotFoundError):
                        sync(path)
                return
            with tempfile.TemporaryDirectory(prefix="toolgrove-") as staged:
                yield staged
                for file in sorted(
                    filter(Path.is_file, Path(staged).rglob("*")), key=lambda file: -file.stat().st_size
                ):
                    self.store.upload(file, str(subfolder / file.relative_to(staged)))

    @contextmanager
    def reading(self, subfolder: str) -> Iterator[str]:
        """A local folder with the files of `subfolder`."""
        if self.local:
            yield str(Path(self.name, subfolder))
            return
        with tempfile.TemporaryDirectory(prefix="toolgrove-") as staged:
            for name, _ in self.walk(subfolder):
                self.download(name, Path(staged, os.path.relpath(name, subfolder)))
            yield staged

    def walk(self, subfolder: str = "", skip: Callable[[str], bool] | None = None) -> Iterator[tuple[str, Entry]]:
        """Every file below a folder, with its whole name, but for the files and folders that are to be skipped."""
        for entry in self.entries(subfolder):
            name = f"{subfolder}/{entry.base_name}".lstrip("/")
            if not (skip and skip(name)):
                yield from [(name, entry)] if entry.is_file else self.walk(name, skip)

    @contextmanager
    def errors(self, name: str = "") -> Iterator[None]:
        """Turn the store's errors into a `StorageError` that names the place."""
        try:
            yield
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else str(error)
            raise StorageError(f"{self.name}/{name}".rstrip("/") + f": {cause}") from None


def _path_of(location: str) -> str:
    if "://" not in location:
        return os.path.expanduser(location)
    parts = urlsplit(location)
    if parts.netloc not in ("", "localhost") or "?" in location:
        raise ValueError("a file URI is file:///folder, with any ? written as %3F")
    return unquote(parts.path)
