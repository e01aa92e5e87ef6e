"""The versions of an adapter that is being trained, in a running vLLM."""

import asyncio
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import httpx

from engine.core.folder import Folder
from engine.core.model import Weights
from engine.models.servers.process import Process


@dataclass(slots=True)
class _Version:
    """vLLM may read the `folder` again for as long as a request names the version. `process` has loaded it."""

    files: ExitStack = field(default_factory=ExitStack)
    folder: str | None = None
    process: Process | None = None


class Adapters:
    """Each version has its own name, which is part of every key in vLLM's prefix cache.

    One thread loads and unloads, so neither overtakes the other, and a cancelled request interrupts neither.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._thread = ThreadPoolExecutor(1, "toolgrove-adapters")
        self._versions: defaultdict[Weights, _Version] = defaultdict(_Version)
        self._lock = threading.Lock()
        self._users: Counter[Weights] = Counter()
        self._latest: Weights | None = None

    @contextmanager
    def held(self, weights: Weights | None) -> Iterator[Weights | None]:
        """The version for one whole reply: the one that is named, or else the latest that was loaded, if any."""
        with self._lock:
            weights = weights or self._latest
            use = Counter([weights] if weights else [])
            self._users += use
        try:
            yield weights
        finally:
            with self._lock:
                self._users -= use
            if weights:
                with suppress(RuntimeError):
                    self._thread.submit(self._unload_unused)

    async def load(self, weights: Weights, process: Process) -> httpx.Response | None:
        """Make sure that the process has a version that is `held`. Returns the reply of one that refuses it."""
        return await asyncio.wrap_future(self._thread.submit(self._load, weights, process))

    def _load(self, weights: Weights, process: Process) -> httpx.Response | None:
        version = self._versions[weights]
        if version.process is process:
            return None
        if not version.folder:
            version.folder = version.files.enter_context(Folder(weights.location).reading(weights.subfolder))
        reply = self._post(process, "/v1/load_lora_adapter", lora_name=weights.name, lora_path=version.folder)
        # The reply to an earlier try may have been lost.
        if not (reply.is_success or "has already been loaded" in reply.text):
            return reply
        if not version.process:
            self._latest = weights
        version.process = process
        return None

    def _unload_unused(self) -> None:
        with self._lock:
            unused = self._versions.keys() - {*self._users, self._latest}
        for weights in unused:
            version = self._versions.pop(weights)
            with version.files, suppress(httpx.HTTPError):
                if version.process and not version.process.has_ended(0):
                    self._post(version.process, "/v1/unload_lora_adapter", lora_name=weights.name)

    def _post(self, process: Process, route: str, **body: str) -> httpx.Response:
        with httpx.Client(**process.client_options(self._timeout)) as client:
            return client.post(route, json=body)

    def close(self) -> None:
        """Delete the local copies, once the server has stopped."""
        self._thread.shutdown()
        for version in self._versions.values():
            version.files.close()
