"""Rate limits for each host, given as `PATTERN=N/s`, `/min` or `/h`."""

import asyncio
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Protocol

_RULE = re.compile(r"(?P<pattern>[^=\s]+)\s*=\s*(?P<calls>[0-9]{1,9}(\.[0-9]{1,9})?)\s*/\s*(?P<unit>s|min|h)")
_SECONDS = {"s": 1, "min": 60, "h": 3600}


def parse_rate(rule: str) -> tuple[str, float]:
    """The pattern, and the seconds between two calls. Raises ValueError."""
    match = _RULE.fullmatch(rule.strip())
    if not match or not float(match["calls"]):
        raise ValueError(f"{rule[:80]!r} is not HOST=N/s, HOST=N/min or HOST=N/h, with N above 0")
    return match["pattern"].lower(), _SECONDS[match["unit"]] / float(match["calls"])


class Pacer(Protocol):
    async def wait(self, host: str, interval: float) -> None:
        """Return no sooner than `interval` seconds after the last caller for `host` did."""
        ...


class LocalPacer:
    """Serves callers in the order of their coming. On Ray, one actor of this class paces the whole run."""

    def __init__(self) -> None:
        self._queues: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._free_at: dict[str, float] = {}

    async def wait(self, host: str, interval: float) -> None:
        async with self._queues[host]:
            await asyncio.sleep(self._free_at.get(host, 0) - time.monotonic())
            self._free_at[host] = time.monotonic() + interval


class RateLimits:
    """The first pattern that matches applies, and to each host apart. One without a port covers all ports together."""

    def __init__(self, rules: Iterable[str] = (), pacer: Pacer | None = None) -> None:
        self.rules = [parse_rate(rule) for rule in rules]
        self._pacer = pacer or LocalPacer()

    def find(self, host: str) -> tuple[str, float] | None:
        """The name under which the host is paced, and its interval."""
        names = (re.sub(r":[0-9]+$", "", host.lower()), host.lower())
        found = ((name, interval) for pattern, interval in self.rules for name in names if fnmatchcase(name, pattern))
        return next(found, None)

    async def wait(self, host: str) -> None:
        if limit := self.find(host):
            await self._pacer.wait(*limit)
