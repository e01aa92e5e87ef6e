"""A recording: a folder with one small file for each reply, named by a hash of the call.

There is no index and no lock, so any number of processes can write at once and a look-up costs the same at any size.

    recording.json                        the version
    replies/<tool>/<call>.json            a real reply, for anyone who makes that call
    simulated/<tool>/<call>.json          one that a model wrote
    queries/<query>/<call>-<n>.json       what one query got the n-th time that it made the call, failures too
    tools/<source>/<references>.json      the tools that a source listed
    servers/<server>.json                 a hash of where a server was
"""

import hashlib
import heapq
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from engine.core.errors import InputError, one_line, redact
from engine.core.folder import Folder
from engine.core.tools import Binding, Code, Observation

VERSION = 1
MANIFEST = "recording.json"


@dataclass(frozen=True)
class Key:
    """A call, and the `writes` before it on its path. The order of an object's keys, and 2 or 2.0, do not matter."""

    source: str
    address: tuple[str, ...]
    arguments: dict[str, Any]
    writes: Sequence[Any] = field(default=())

    @cached_property
    def tool(self) -> str:
        return digest([self.source, self.address])

    @cached_property
    def call(self) -> str:
        return digest([self.source, self.address, self.arguments, self.writes])

    def by_name(self, function: str) -> "Key":
        """The key for a reply from a file that names the function but not its address."""
        return Key(self.source, ("", function), self.arguments, self.writes)


class Damaged(InputError):
    """A file of the recording cannot be read."""


class Entry(BaseModel):
    source: str
    address: tuple[str, ...]
    arguments: Any
    text: str
    code: Code
    simulated: bool
    #: What the docs said of an API that is known only by its function's name.
    about: str = ""

    @property
    def observation(self) -> Observation:
        return Observation(self.text, self.code, simulated=self.simulated)


_Value = TypeVar("_Value")
_ENTRY, _BINDINGS, _MANIFEST = TypeAdapter(Entry), TypeAdapter(list[Binding]), TypeAdapter(dict[str, Any])


class Recording:
    """Every method blocks, and may be called from several threads."""

    def __init__(self, folder: Folder) -> None:
        self.name = folder.name
        self._folder = folder

    def open(self, *, create: bool = False) -> None:
        manifest = self._read(MANIFEST, _MANIFEST)
        if manifest is None and create:
            self._write(MANIFEST, {"version": VERSION})
        elif manifest is None:
            raise InputError(f"{self.name}: not a recording; make one with --record or `toolgrove tools import`")
        elif manifest.get("version") != VERSION:
            raise InputError(f"{self.name}: a recording of version {manifest.get('version')}; expected {VERSION}")

    def find(
        self, key: Key, function: str, visit: tuple[str, int] | None = None, description: str | None = None
    ) -> Observation | None:
        """What the `visit` (a query and a count) got, or else a real reply, or else a simulated one.

        APIs of two categories can share a function's name, so a reply under that name must fit the `description`.
        """
        names = [_visit_name(key, visit)] if visit else []
        names += [_name(each, simulated) for simulated in (False, True) for each in (key, key.by_name(function))]
        entries = filter(None, (self._read(name, _ENTRY) for name in names))
        fitting = (entry for entry in entries if description is None or _letters(entry.about) in _letters(description))
        return next((entry.observation for entry in fitting), None)

    def add(self, key: Key, reply: Observation, secrets: Sequence[str] = (), about: str = "") -> bool:
        """Keep a reply for everyone. Returns False if the call has one already, which stays unless it is damaged."""
        name, entry = _name(key, reply.simulated), _entry(key, reply, secrets) | ({"about": about} if about else {})
        if self._folder.write_new(name, _encoded(entry)):
            return True
        with suppress(Damaged):
            if self._read(name, _ENTRY):
                return False
        self._write(name, entry)
        return True

    def check_server(self, name: str, place: str, *, moved: bool) -> None:
        """One recording must not mix the replies of two servers of one name, unless that server has only `moved`."""
        file, now = f"servers/{digest(name)}.json", {"place": digest(place)}
        stored = self._read(file, _MANIFEST)
        if stored and stored != now and not moved:
            raise InputError(
                f"{self.name}: its replies of {name} came from another address; record to another folder, "
                "or pass `--unchanged tool_servers` if the server has only moved"
            )
        if stored != now:
            self._write(file, now)

    def add_visit(self, key: Key, visit: tuple[str, int], reply: Observation, secrets: Sequence[str] = ()) -> None:
        self._write(_visit_name(key, visit), _entry(key, reply, secrets))

    def examples(self, key: Key, function: str, count: int) -> list[Entry]:
        """Up to `count` real replies of the call's tool. This lists that tool's files, so keep the result."""
        folders = [f"replies/{key.tool}", f"replies/{key.by_name(function).tool}"]
        names = [
            f"{folder}/{name}" for folder in folders for name in heapq.nsmallest(count, self._folder.sizes(folder))
        ]
        return [entry for name in names[:count] if (entry := self._read(name, _ENTRY))]

    def save_tools(self, source: str, references: Sequence[str], bindings: Sequence[Binding]) -> None:
        """`references` say where the tools came from. They may hold keys, so only their hash is kept."""
        self._write(f"tools/{source}/{digest(references)}.json", _BINDINGS.dump_python(list(bindings), mode="json"))

    def tools(self, source: str, references: Sequence[str]) -> list[Binding]:
        """If only one list was saved for the source, it serves any references: paths and ports change."""
        saved, name = list(self._folder.sizes(f"tools/{source}")), f"{digest(references)}.json"
        if name not in saved and len(saved) != 1:
            found = f"{len(saved)} lists of {source} tools, none for this --{source}" if saved else f"no {source} tools"
            raise InputError(f"{self.name}: the recording has {found}")
        return self._read(f"tools/{source}/{name if name in saved else saved[0]}", _BINDINGS) or []

    def _read(self, name: str, kind: TypeAdapter[_Value]) -> _Value | None:
        """A file that a power cut left empty counts as absent."""
        if not (data := self._folder.read(name)):
            return None
        try:
            return kind.validate_python(json.loads(data))
        except (ValidationError, ValueError, RecursionError) as error:
            raise Damaged(f"{self.name}/{name}: the file is damaged: {one_line(error)}") from None

    def _write(self, name: str, value: Any) -> None:
        self._folder.write(name, _encoded(value))


def _encoded(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text))


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(_canonical(value), sort_keys=True).encode()).hexdigest()[:32]


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _name(key: Key, simulated: bool) -> str:
    return f"{'simulated' if simulated else 'replies'}/{key.tool}/{key.call}.json"


def _visit_name(key: Key, visit: tuple[str, int]) -> str:
    return f"queries/{digest(visit[0])}/{key.call}-{visit[1]}.json"


def _entry(key: Key, reply: Observation, secrets: Sequence[str]) -> dict[str, Any]:
    """The arguments are there for people and for the simulator. No look-up reads them."""
    return {
        "source": key.source,
        "address": key.address,
        "arguments": _redacted(key.arguments, secrets),
        "text": redact(reply.text, secrets),
        "code": int(reply.code),
        "simulated": reply.simulated,
    }


def _redacted(value: Any, secrets: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item, secrets) for item in value]
    return redact(value, secrets) if isinstance(value, str) else value
