"""How long to wait before asking a server again."""

import email.utils
import math
import random
import time
from collections.abc import Mapping

MAX_WAIT = 120.0


def backoff(attempt: int, headers: Mapping[str, str] | None = None) -> float:
    """The server's `Retry-After` if it gave one, else a jittered delay that doubles from half a second."""
    asked = _retry_after(headers or {})
    if asked is not None and math.isfinite(asked):
        return max(asked, 0.0)
    return min(0.5 * 2**attempt, 30.0) * random.uniform(0.75, 1.0)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            return float(headers[name]) * unit
        except (KeyError, ValueError):
            continue
    date = email.utils.parsedate_tz(headers.get("retry-after"))
    return email.utils.mktime_tz(date) - time.time() if date else None
