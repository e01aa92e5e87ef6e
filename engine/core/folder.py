"""A folder on any pyarrow filesystem, in which every write is atomic."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from engine.core.errors import InputError

#: Emptied whenever a run starts.
SCRATCH = ".partial"
#: These show an object only once it is whole, and a rename costs them a copy.
_OBJECT_STORES = ("s3", "gcs")
_REQUESTS_IN_FLIGHT = 32

Item = TypeVar("Item")
Result = TypeVar("Result")


class StorageError(InputError):
    """The folder cannot be read or written."""


def below(location: str, name: str) -> str:
    """The location of a subfolder. A URI keeps its options."""
    path, mark, options = location.partition("?") if "://" in location else (location, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{options}"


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

    def entries(self, subfolder: str = "") -> list[Any]:
        """pyarrow's `FileInfo` of each file and folder that is directly in a folder."""
        import pyarrow.fs

        with self._errors(subfolder):
            return self._fs.get_file_info(pyarrow.fs.FileSelector(self._at(subfolder), allow_not_found=True))

    def sizes(self, subfolder: str = "") -> dict[str, int]:
        """The files directly in a folder, with their sizes."""
        return {info.base_name: info.size for info in self.entries(subfolder) if info.is_file}

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterable[Result]:
        """`map`, for work that reads or writes here. On a remote store many requests are in flight."""
        if self.local:
            return map(work, items)
        with ThreadPoolExecutor(_REQUESTS_IN_FLIGHT) as pool:
            return list(pool.map(work, items))

    def read(self, name: str) -> bytes | None:
        with self._errors(name), suppress(FileNotFoundError), self._open("input", name) as stream:
            return stream.read()
        return None

    def write(self, name: str, data: bytes) -> None:
        """A reader sees the old file, no file or the whole new one."""
        if self._fs.type_name in _OBJECT_STORES:
            with self._errors(name), self._open("output", name) as stream:
                stream.write(data)
            return
        partial = f"{SCRATCH}/{uuid.uuid4().hex}"
        with self._errors(name):
            try:
                with self._open("output", partial) as stream:
                    stream.write(data)
                self._fs.move(self._at(partial), self._at(name))
            except OSError:
                with suppress(OSError):
                    self._fs.delete_file(self._at(partial))
                raise

    def delete(self, name: str) -> None:
        with self._errors(name), suppress(FileNotFoundError):
            self._fs.delete_file(self._at(name))

    def delete_folder(self, subfolder: str) -> None:
        with self._errors(subfolder), suppress(FileNotFoundError, NotADirectoryError):
            self._fs.delete_dir(self._at(subfolder))

    def download(self, name: str, target: str) -> None:
        """Copy a file, or the contents of a subfolder, to this machine."""
        import pyarrow.fs

        with self._errors(name):
            pyarrow.fs.copy_files(self._at(name), target, source_filesystem=self._fs)

    @contextmanager
    def writing(self, subfolder: str = "") -> Iterator[str]:
        """A local folder, whose files are in `subfolder` afterwards. It is for libraries, and is not atomic."""
        import pyarrow.fs

        target = self._at(subfolder)
        with self._errors(subfolder):
            if self.local:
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
        if self.local:
            yield self._at(subfolder)
            return
        with tempfile.TemporaryDirectory(prefix="toolgrove-") as staged:
            self.download(subfolder, staged)
            yield staged

    def _at(self, name: str) -> str:
        return f"{self._path}/{name}".rstrip("/")

    def _open(self, direction: str, name: str) -> Any:
        return getattr(self._fs, f"open_{direction}_stream")(self._at(name), compression=None)

    @contextmanager
    def _errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else str(error)
            raise StorageError(f"{self.name}/{name}".rstrip("/") + f": {cause}") from None
