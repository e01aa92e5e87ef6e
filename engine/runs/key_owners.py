"""A key goes only to the endpoint that it was given for."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

_KEYS_OF = {"base_url": ("openai_key", "api_pool_file"), "service_url": ("toolbench_key",)}
#: Whose key `OPENAI_API_KEY` is, unless `OPENAI_BASE_URL` names another. Nothing is sent there unasked.
OPENAI = "https://api.openai.com"


def overlaid(
    lower: Mapping[str, Any], upper: Mapping[str, Any], owners: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Settings laid over others. Where `upper` names another server, the keys of `lower` stay behind.

    `owners` has the servers that those keys are for where `lower` names none.
    """
    values = dict(lower)
    for url, keys in _KEYS_OF.items():
        owner = lower.get(url) or (owners or {}).get(url)
        if owner and upper.get(url) and server_of(upper[url]) != server_of(owner):
            values = {name: value for name, value in values.items() if name not in keys}
    return values | dict(upper)


def server_of(url: object) -> object:
    """Scheme, host and port."""
    with suppress(ValueError):
        parts = urlsplit(str(url))
        return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    return url
