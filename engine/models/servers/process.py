"""One life of a server: on loopback, with a key of its own, and no longer than its owner's."""

import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from engine.core.errors import MAX_CAUSE, InputError, one_line, redact
from engine.models.checkpoint import cache_folder
from engine.models.servers import keeper
from engine.models.servers.choice import further_flags
from engine.models.servers.program import Program, Room, flags

_HOST = "127.0.0.1"
#: A server may have to download a large model first.
START_SECONDS = 3600.0
HEALTH_SECONDS = 30.0
_GRACE_SECONDS = 5.0
_KEPT_LINES = 1000
_PRIVATE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NCCL_SOCKET_IFNAME": socket.if_indextoname(1),
    "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
}
# vLLM's last exceptions only point to the "root cause" above them.
_EXCEPTION = re.compile(r"\b\w*(?:Error|Exception): (?!.*root cause).*")
_COMPLAINT = re.compile(r"\berror\b|^[\d.]* ?E ", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class Process:
    """Raises `InputError` if there is no such program."""

    def __init__(self, program: Program) -> None:
        settings = program.settings
        name = settings.server_program or settings.runtime
        if not (executable := shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))):
            raise InputError(f"{name}: no such program on {socket.gethostname()}; install it, or give --server_program")
        arguments = [executable, *program.arguments(), *further_flags(settings)]
        # The first letter keeps it from being read as a flag or a number.
        self._key = f"k{secrets.token_hex(24)}"
        self._program = program
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._stopping = threading.Lock()
        self._private = tempfile.TemporaryDirectory(prefix="toolgrove-")
        with socket.socket() as probe:
            probe.bind((_HOST, 0))
            self._port = probe.getsockname()[1]
        arguments += [*flags(host=_HOST, port=self._port), *program.key_arguments(self._key, Path(self._private.name))]
        # A server in a virtual environment of its own calls the compilers that are installed beside it.
        path = os.pathsep.join([os.path.dirname(executable), *os.get_exec_path()])
        self._child = subprocess.Popen(
            [sys.executable, "-I", "-S", keeper.__file__, *arguments],
            env=program.environment(os.environ | _PRIVATE | {"PATH": path}, self._key),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, name="toolgrove-server-output", daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self._child.stdout
        with self._child.stdout as output:
            for line in output:
                self._lines.append(self.without_key(_COLOUR.sub("", line).strip()))

    def without_key(self, text: str) -> str:
        return redact(text, [self._key])

    def client_options(self, timeout: float) -> dict[str, Any]:
        """No proxy of the environment sees the key. There is no TLS, so no time goes into loading certificates."""
        url, headers = f"http://{_HOST}:{self._port}", {"Authorization": f"Bearer {self._key}"}
        return {"base_url": url, "headers": headers, "timeout": timeout, "trust_env": False, "verify": False}

    def wait_until_ready(self) -> Room:
        """Raises `InputError` with the cause, and stops the server, if it cannot serve."""
        name, deadline = self._program.settings.runtime, time.monotonic() + START_SECONDS
        try:
            while not self.is_healthy():
                if self.has_ended(0.1):
                    raise InputError(f"{name} did not start: {self.cause()}")
                if time.monotonic() > deadline:
                    raise InputError(f"{name} was not ready after {START_SECONDS:.0f} s{self._saved_output()}")
            return self._examined()
        except BaseException:
            self.stop()
            raise
        finally:
            self._private.cleanup()

    def _examined(self) -> Room:
        name, context = self._program.settings.runtime, self._program.context
        try:
            with httpx.Client(**self.client_options(HEALTH_SECONDS)) as client:
                room = self._program.examine(client)
        except (httpx.HTTPError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{name} started, but does not say what it holds ({one_line(error)})") from None
        if room.context < context:
            raise InputError(
                f"{name} has room for {room.context} tokens, less than one context of {context}; "
                "give it more memory, or lower --max_sequence_length"
            )
        return room

    def is_healthy(self) -> bool:
        with suppress(httpx.HTTPError), httpx.Client(**self.client_options(HEALTH_SECONDS)) as client:
            return self._child.poll() is None and client.get("/health").is_success
        return False

    def has_ended(self, wait: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(wait)
        return self._child.returncode is not None

    def stop(self) -> None:
        """End the server with all its workers, which would otherwise keep their GPUs."""
        with self._stopping:
            assert self._child.stdin
            if self._child.stdin.closed:
                return
            # The keeper's watcher outlives SIGTERM, so the group's id cannot have gone to another process.
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGTERM)
                self.has_ended(_GRACE_SECONDS)
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()
            self._child.stdin.close()
            self._reader.join(_GRACE_SECONDS)

    def cause(self) -> str:
        """Why the server ended, in one line: its last exception, or else its first complaint."""
        self.stop()
        lines, code = list(filter(None, self._lines.copy())), self._child.returncode
        exceptions = (found[0] for line in reversed(lines) if (found := _EXCEPTION.search(line)))
        said = next(exceptions, None) or next(filter(_COMPLAINT.search, lines), None)
        ending = f"signal {-code}" if code < 0 else f"exit code {code}"
        said = said or (lines[-1] if lines and code >= 0 else None)
        return (f"{said[:MAX_CAUSE]} ({ending})" if said else f"it ended with {ending}") + self._saved_output()

    def _saved_output(self) -> str:
        file = cache_folder("servers") / f"{self._program.settings.runtime}.log"
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch(0o600)
            file.write_text("\n".join(self._lines.copy()) + "\n", encoding="utf-8")
            return f"; its output is in {file}"
        return ""
