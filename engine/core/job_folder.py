"""The folder of a job that can be resumed: a versioned manifest, settings that a rerun must keep, and one writer.

On a disk the claim is a lock, which the system frees. In an object store it is a file that its writer renews. A
rival watches that file: if it changes the writer lives, and if it stays the same for long enough the rival takes
over. No two clocks are compared.
"""

import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from engine.core.errors import InputError
from engine.core.folder import CLAIM, Folder, StorageError
from engine.core.stores import Objects
from engine.core.terminal import note

RENEW_SECONDS, EXPIRY_SECONDS = 3.0, 45.0
#: The tokens of the claims that this process holds.
_HELD: set[str] = set()


class JobFolder(Folder):
    """A subclass names its manifest's file, and the marker of its version.

    `flag` names the folder in messages, and is None for one that is only read.
    """

    MANIFEST = MARKER = ""
    VERSION = 1

    def __init__(self, location: str, flag: str | None = "--output") -> None:
        super().__init__(location)
        # `ray job submit` runs in a copy of the working folder, which Ray deletes afterwards.
        if flag and "/runtime_resources/working_dir_files/" in self.name:
            raise InputError(
                f"{flag} is inside Ray's temporary copy of the working folder; give an absolute path or a URI"
            )

    def claimed(self) -> AbstractContextManager[Callable[[], None]]:
        """Keep other writers out for a block. It gives a check that raises once the claim is lost."""
        return claimed(self)

    def load(self, name: str) -> dict[str, Any]:
        """A file's JSON object, which is empty if the file is missing or damaged."""
        with suppress(ValueError, TypeError, RecursionError):
            return {**json.loads(self.read(name) or b"{}")}
        return {}

    def save(self, name: str, fields: Mapping[str, Any]) -> None:
        """Write a JSON object under the folder's marker."""
        self.write(name, json.dumps({self.MARKER: self.VERSION, **fields}, indent=2).encode())

    def manifest(self) -> dict[str, Any] | None:
        """None if there is none. Raises `InputError` for one of another program or of a later release."""
        if not (data := self.read(self.MANIFEST)):
            return None
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            if (version := (manifest := json.loads(data))[self.MARKER]) == self.VERSION:
                return manifest
            raise InputError(f"{self.name}/{self.MANIFEST}: format {version} needs a later release")
        raise InputError(f"{self.name}/{self.MANIFEST}: this command did not write it; choose another folder")

    def refuse_changes(
        self, stored: Mapping[str, Any], now: Mapping[str, Any], way_out: str, unchanged: Collection[str] | None = None
    ) -> None:
        """Raises `InputError` if a setting differs. One that only one side knows is no difference.

        A job that takes `--unchanged` passes the names that the user vouches for.
        """
        if unknown := set(unchanged or ()) - now.keys():
            raise InputError(f"--unchanged: there is no {min(unknown)}; a refused rerun names what differs")
        if names := [
            name for name, was in stored.items() if now.get(name, was) != was and name not in (unchanged or ())
        ]:
            changes = "; ".join(f"{name} was {stored[name]}, now {now[name]}" for name in names)
            if unchanged is not None:
                harmless = f"resume with `--unchanged {' '.join(names)}`"
                way_out = f"if that cannot change the answers, {harmless}; if it can, {way_out}"
            raise InputError(f"{self.name}: it holds work with other settings ({changes}); {way_out}")


@contextmanager
def claimed(folder: Folder) -> Iterator[Callable[[], None]]:
    """Raises `InputError` if another command is writing there. Gives a check that raises once the claim is lost."""
    if isinstance(folder.store, Objects):
        lease = _Lease(folder, folder.store)
        with lease.held():
            yield lease.check
    else:
        with _locked(folder):
            yield lambda: None


def _this_writer() -> dict[str, Any]:
    """`space` is equal only for processes that see each other's ids."""
    space = [socket.gethostname(), str(uuid.getnode())]
    with suppress(OSError):
        space += [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")]
    since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
    digest = uuid.uuid5(uuid.NAMESPACE_OID, str(space)).hex
    return {"host": space[0], "pid": os.getpid(), "since": since, "space": digest}


def _writer_in(data: bytes) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return {**json.loads(data)}
    return {}


def _taken(folder: Folder, writer: dict[str, Any]) -> InputError:
    who = "process {pid} on {host}, since {since},".format_map(writer) if "since" in writer else "another command"
    return InputError(f"{folder.name}: {who} is writing here; wait for it, or stop it")


@contextmanager
def _locked(folder: Folder) -> Iterator[None]:
    folder.make()
    path = Path(folder.name, CLAIM)
    while True:
        with folder.errors(CLAIM):
            stream = path.open("a+b", buffering=0)
        with stream:
            with folder.errors(CLAIM):
                try:
                    fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    time.sleep(0.1)
                    raise _taken(folder, _writer_in(os.pread(stream.fileno(), 4096, 0))) from None
                # The last writer may have deleted the file between our opening and locking it.
                if not os.fstat(stream.fileno()).st_nlink:
                    continue
                stream.truncate(0)
                stream.write(json.dumps(_this_writer()).encode())
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
            return


class _Lease:
    def __init__(self, folder: Folder, store: Objects) -> None:
        self._folder = folder
        self._store = store
        self._writer = _this_writer() | {"token": uuid.uuid4().hex}
        self._ended = threading.Event()
        self._lost = False

    def check(self) -> None:
        if self._lost:
            raise StorageError(f"{self._folder.name}: another command has taken this folder over")

    @contextmanager
    def held(self) -> Iterator[None]:
        renewer = threading.Thread(target=self._renew, name="toolgrove-claim", daemon=True)
        _HELD.add(self._writer["token"])
        try:
            with self._folder.errors(CLAIM):
                self._take()
            renewer.start()
            yield
        finally:
            _HELD.discard(self._writer["token"])
            self._ended.set()
            if renewer.is_alive():
                renewer.join()
            with suppress(OSError):
                if self._is_ours(self._store.read(CLAIM)):
                    self._store.delete(CLAIM)

    def _content(self) -> bytes:
        return json.dumps(self._writer | {"renewed": time.time()}).encode()

    def _is_ours(self, data: bytes) -> bool:
        return _writer_in(data).get("token") == self._writer["token"]

    def _take(self) -> None:
        """Each try is read back, since a write may have arrived though its reply did not."""
        while True:
            try:
                data, version = self._store.read_version(CLAIM)
            except FileNotFoundError:
                with suppress(FileExistsError):
                    self._store.write(CLAIM, self._content(), new=True)
                continue
            if self._is_ours(data):
                return
            with suppress(FileExistsError, FileNotFoundError):
                self._outlast(data)
                self._store.swap(CLAIM, self._content(), version)

    def _outlast(self, data: bytes) -> None:
        """Return once the claim's writer is known to be gone. Raises FileNotFoundError if it lets go."""
        writer = _writer_in(data)
        if writer.get("token") in _HELD:
            raise _taken(self._folder, writer)
        if writer.get("space") == self._writer["space"] and (writer["pid"] == os.getpid() or not _lives(writer["pid"])):
            return
        started, told = time.monotonic(), False
        while (waited := time.monotonic() - started) < EXPIRY_SECONDS:
            time.sleep(RENEW_SECONDS / 6)
            if (now := self._store.read(CLAIM)) != data:
                raise _taken(self._folder, _writer_in(now))
            if waited > 2 * RENEW_SECONDS and not told:
                note(f"{self._folder.name}: its last writer is silent; its claim ends within {EXPIRY_SECONDS:.0f} s")
                told = True

    def _renew(self) -> None:
        while not self._lost and not self._ended.wait(RENEW_SECONDS):
            try:
                data, version = self._store.read_version(CLAIM)
                self._lost = not self._is_ours(data)
                if not self._lost:
                    self._store.swap(CLAIM, self._content(), version)
            except FileNotFoundError:
                self._lost = True
            except OSError:
                continue


def _lives(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
