"""Read the values of `--mcp`: a URL, a command line, or a JSON file of `mcpServers`."""

import os
import re
import shlex
from collections.abc import Iterator
from typing import Self

from pydantic import Field, model_validator

from engine.core.errors import SECRET_NAME, InputError, redact, without_keys
from engine.core.files import read_object
from engine.tools.servers import ServerConfig, Url, is_url, keys_among, keys_in_header, origin, read_config

# As `mcp-remote` and `curl` take one.
_HEADER = re.compile(r"([\w-]+): ?(?!//)(\S.*)")


class Server(ServerConfig):
    """Unknown fields are allowed, since other clients keep their own in the same file."""

    command: str | None = None
    args: list[str] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)
    cwd: str | None = None
    url: Url | None = None
    type: str | None = None

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("expected either a `command` or a `url`")
        if self.type == "sse":
            raise ValueError("the SSE transport is not supported; use the server's streamable HTTP URL")
        return self

    @property
    def label(self) -> str:
        """Says which server it is, without the arguments or path that may hold a key."""
        return origin(self.url) if self.url else os.path.basename(self.command or "")

    def keys(self) -> Iterator[str]:
        yield from super().keys()
        yield from keys_among({"url": self.url or "", **self.env})
        for before, argument in zip(["", *self.args], self.args, strict=False):
            flag, _, value = argument.partition("=")
            yield from keys_among({before if before.startswith("-") and "=" not in before else "": argument})
            yield from keys_among({flag: value})
            header = _HEADER.fullmatch(value if flag.startswith("-") else argument)
            if header and (SECRET_NAME.search(header[1]) or {before, flag} & {"-H", "--header"}):
                yield from keys_in_header(*header.groups())

    @property
    def place(self) -> str:
        """Its URL or its command line, without keys."""
        return redact(
            without_keys(self.url) if self.url else shlex.join([self.command or "", *self.args]), self.secrets()
        )


def read_servers(reference: str) -> Iterator[tuple[str | None, Server]]:
    """Each server with its name in the config, if it has one."""
    if is_url(reference):
        yield None, read_config(Server, {"url": reference}, "--mcp")
    elif reference.lower().endswith(".json") and (os.path.exists(reference) or " " not in reference):
        yield from _configured(reference)
    else:
        try:
            command, *arguments = shlex.split(reference)
        except ValueError:
            raise InputError("--mcp: expected a URL, a JSON file, or a command line with its quotes closed") from None
        yield None, read_config(Server, {"command": command, "args": arguments}, "--mcp")


def _configured(path: str) -> Iterator[tuple[str, Server]]:
    config = read_object(path)
    entries = config.get("mcpServers", config.get("servers"))
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise InputError(f"{path}: expected `mcpServers`, which maps each server's name to its settings")
    enabled = {name: entry for name, entry in entries.items() if str(entry.get("disabled")).lower() != "true"}
    if not enabled:
        raise InputError(f"{path}: it enables no server")
    for name, entry in enabled.items():
        server = read_config(Server, entry, f"{path}: {name}")
        if server.cwd and not os.path.isdir(server.cwd):
            raise InputError(f"{path}: {name}: cwd: {server.cwd} is not a folder")
        yield name, server
