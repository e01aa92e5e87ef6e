"""What the configs of OpenAPI services and MCP servers share: variables, headers, keys and a choice of tools."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, TypeVar
from urllib.parse import quote, quote_plus

import httpx
from pydantic import AfterValidator, BaseModel, ConfigDict, PrivateAttr

from engine.core.errors import LONG_SECRET, SECRET_NAME, InputError, keys_in_url, redact, validated

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
# As in `--auth none` or `USE_TOKEN=1`.
_NO_KEY = re.compile(r"|-.*|[01]|true|false|yes|no|on|off|none|basic|bearer|oauth2?", re.IGNORECASE)
_PUBLIC_HEADER = re.compile(r"accept.*|content-.*|user-agent|.*-(host|version)", re.IGNORECASE)

HEADER_NAME = re.compile(r"[!#$%&'*+.^`|~\w-]+", re.ASCII)


def check_headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name):
            raise ValueError("a header's name is not valid")
        if not (value.strip().isascii() and value.strip().isprintable()):
            raise ValueError(f"the header {name} can hold only printable ASCII characters")
    return {name: value.strip() for name, value in headers.items()}


def check_url(url: str) -> str:
    """The URL is never quoted: it may hold a key."""
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL:
        parts = httpx.URL()
    if parts.scheme not in ("http", "https") or not parts.host or not 0 < (parts.port or 80) < 1 << 16:
        raise ValueError("expected an http:// or https:// URL")
    return url


Url = Annotated[str, AfterValidator(check_url)]


def is_url(reference: str) -> bool:
    return reference.lower().startswith(("http://", "https://"))


def origin(url: str | httpx.URL) -> str:
    """Scheme, host and port: the part of a URL that is safe to show."""
    parts = httpx.URL(url)
    return f"{parts.scheme}://{parts.netloc.decode()}"


class ServerConfig(BaseModel):
    """`tools` and `read_only` hold names, or patterns with `*`."""

    model_config = ConfigDict(hide_input_in_errors=True, coerce_numbers_to_str=True)

    headers: Annotated[dict[str, str], AfterValidator(check_headers)] = {}
    tools: list[str] | None = None
    read_only: list[str] = []
    _variables: dict[str, str] = PrivateAttr(default_factory=dict)

    def __repr_args__(self) -> list[Any]:
        return []

    def offers(self, *names: str) -> bool:
        return self.tools is None or _matches(self.tools, names)

    def only_reads(self, *names: str) -> bool:
        return _matches(self.read_only, names)

    def check_names(self, names: Iterable[str]) -> None:
        """Raises ValueError for a pattern that fits none of the names, since it is likely misspelt."""
        known = list(names)
        for pattern in (*(self.tools or ()), *self.read_only):
            if not _matches([pattern], known):
                raise ValueError(f"no tool is named {pattern}")

    def public_headers(self) -> dict[str, str]:
        return {name: value for name, value in self.headers.items() if _PUBLIC_HEADER.fullmatch(name)}

    def keys(self) -> Iterator[str]:
        for name, value in self.headers.items():
            if not _PUBLIC_HEADER.fullmatch(name):
                yield from keys_in_header(name, value)
        yield from keys_among(self._variables)

    def secrets(self) -> list[str]:
        """Each key as it may come back in a reply, longest first."""
        forms = {f for key in self.keys() for f in (key, json.dumps(key)[1:-1], quote(key, safe=""), quote_plus(key))}
        return sorted(forms, key=lambda form: (-len(form), form))


def keys_among(values: Mapping[str, str]) -> Iterator[str]:
    """The values whose names say that they are keys, and the keys inside those that are URLs."""
    for name, value in values.items():
        if SECRET_NAME.search(name) and (len(value) >= LONG_SECRET or not _NO_KEY.fullmatch(value)):
            yield value
        yield from keys_in_url(value)


def keys_in_header(name: str, value: str) -> Iterator[str]:
    """A short value is a key only where its name says so: `en` or `2` would be blanked out of every result."""
    pairs = [(name, value), (name, value.rpartition(" ")[2]), *re.findall(r"([^;= ]*)=([^;=]+)", value)]
    for label, part in pairs:
        if len(part) >= LONG_SECRET or SECRET_NAME.search(label) or "sess" in label.lower():
            yield part


def _matches(patterns: Iterable[str], names: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns for name in names)


Config = TypeVar("Config", bound=ServerConfig)


def read_config(kind: type[Config], entry: Any, place: str) -> Config:
    """`${NAME}` and `${NAME:-default}` in any text come from the environment."""
    variables: dict[str, str] = {}

    def value_of(found: re.Match[str]) -> str:
        name, default = found.groups()
        value = os.environ.get(name) or default
        if value is None:
            raise InputError(f"{place}: the environment variable {name} is not set")
        variables[name] = value.strip()
        return value

    def expand(value: Any, depth: int = 2) -> Any:
        if isinstance(value, dict) and depth:
            return {key: expand(item, depth - 1) for key, item in value.items() if item is not None}
        if isinstance(value, list) and depth:
            return [expand(item, depth - 1) for item in value]
        return _VARIABLE.sub(value_of, value) if isinstance(value, str) else value

    config = validated(kind, expand(entry), place)
    config._variables = variables
    return config


class _Redactor(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self.secrets: dict[str, None] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = redact(record.getMessage(), list(self.secrets)), ()
        return True


_REDACTOR = _Redactor()


def keep_out_of_logs(secrets: Iterable[str]) -> None:
    """The HTTP clients log each URL, with any key that is in it."""
    _REDACTOR.secrets |= dict.fromkeys(secrets)
    for name in ("httpx", "httpx2"):
        logging.getLogger(name).addFilter(_REDACTOR)
