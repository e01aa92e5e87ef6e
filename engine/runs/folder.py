"""A folder on any pyarrow filesystem, in which every write is atomic."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from engine.core.errors import InputError

#: Emptied whenever a run starts.
SCRATCH = ".partial"


class StorageError(InputError):
    """The folder cannot be read or written."""


class Folder:
    def __init__(self, location: str) -> None:
        import pyarrow.fs

        self.local = "://" not in location or location.startswith("file://")
        try:
            if "://" in location:
                self._fs, self._path = pyarrow.fs.FileSystem.from_uri(location)
            else:
                self._fs, self._path = (
                    pyarrow.fs.LocalFileSystem(),
                    os.path.abspath(os.path.expanduser(location)),
                )
        except (ValueError, OSError):
            raise InputError(f"{location.partition('://')[0]}://…: pyarrow cannot open this URI") from None
        #: Free of the credentials and options that a URI can hold.
        self.name: str = self._path if self.local else f"{location.partition('://')[0]}://{self._path}"

    def make(self, *subfolders: str) -> None:
        with self._errors(""):
            for name in (*subfolders, SCRATCH):
                self._fs.create_dir(f"{self._path}/{name}")

    def create(self, *subfolders: str) -> None:
        """Make the folders, and clear away what a killed writer left half done."""
        self.make(*subfolders)
        with self._errors(""):
            self._fs.delete_dir_contents(f"{self._path}/{SCRATCH}")

    def sizes(self, subfolder: str = "") -> dict[str, int]:
        """The files directly in a folder, with their sizes."""
        import pyarrow.fs

        selector = pyarrow.fs.FileSelector(f"{self._path}/{subfolder}".rstrip("/"), allow_not_found=True)
        with self._errors(subfolder):
            return {info.base_name: info.size for info in self._fs.get_file_info(selector) if info.is_file}

    def read(self, name: str) -> bytes | None:
        with self._errors(name), suppress(FileNotFoundError), self._open("input", name) as stream:
            return stream.read()
        return None

    def write(self, name: str, data: bytes) -> None:
        """A reader sees the old file, no file or the whole new one."""
        partial = f"{SCRATCH}/{uuid.uuid4().hex}"
        with self._errors(name):
            try:
                with self._open("output", partial) as stream:
                    stream.write(data)
                self._fs.move(f"{self._path}/{partial}", f"{self._path}/{name}")
            except OSError:
                with suppress(OSError):
                    self._fs.delete_file(f"{self._path}/{partial}")
                raise

    def delete(self, name: str) -> None:
        with self._errors(name), suppress(FileNotFoundError):
            self._fs.delete_file(f"{self._path}/{name}")

    def _open(self, direction: str, name: str) -> Any:
        return getattr(self._fs, f"open_{direction}_stream")(f"{self._path}/{name}", compression=None)

    @contextmanager
    def _errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else str(error)
            raise StorageError(f"{self.name}/{name}".rstrip("/") + f": {cause}") from None
