"""Errors for the user: one line with the place and the cause. No text that is shown or stored holds a key."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import unquote, unquote_plus

from pydantic import BaseModel, ValidationError

#: A name that says that its value is a key.
SECRET_NAME = re.compile(r"key|token|secret|pass|pwd|auth|credential|signature|(?<![a-z])(pat|sig)(?![a-z])", re.I)
#: From this length on, a key is blanked out wherever it stands. A shorter one could be part of an ordinary word.
LONG_SECRET = 8
# Azure's abfs URIs have the container where others have a user. A URI that was taken for a path has one slash.
_USER = re.compile(
    r"(?<!abfs)(?<!abfss)(://?+)(?:[^\s/?#@:]{0,256}+:(?!\d+/)[^\s?#]{0,512}|[^\s/?#]{1,512})@(?=[\w\[])"
)
_QUERY = re.compile(r"\?([^\s#\"']+)")
MAX_CAUSE = 600
_Model = TypeVar("_Model", bound=BaseModel)


def redact(text: str, secrets: Iterable[str]) -> str:
    """Blank out these keys. A short one counts where it stands as a word of its own."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        if len(secret) >= LONG_SECRET:
            text = text.replace(secret, "[key]")
        elif secret in text:
            alone = rf"(?:(?<![^\W_])|(?<=\\[nrt])|(?<=%20)){re.escape(secret)}(?![^\W_])"
            text = re.sub(alone, "[key]", text)
    return text


def without_keys(text: str) -> str:
    """The text with each URL in it free of its user, its password and the parameters that hold keys."""
    if ":/" not in text:
        return text

    def kept(found: re.Match[str]) -> str:
        pairs = [pair for pair in found[1].split("&") if not _holds_key(pair)]
        return "?" + "&".join(pairs) if pairs else ""

    return _QUERY.sub(kept, _USER.sub(r"\1", text))


def _holds_key(pair: str) -> bool:
    name, equals, _ = pair.partition("=")
    return bool(equals and SECRET_NAME.search(name))


def keys_in_url(text: str) -> Iterator[str]:
    """What `without_keys` takes out and may come back in a reply, as written and as decoded."""
    for found in _USER.finditer(text):
        user, colon, password = found[0][len(found[1]) : -1].partition(":")
        if colon or len(user) >= LONG_SECRET:
            yield from {password or user, unquote(password or user)}
    for pair in filter(_holds_key, (pair for query in _QUERY.findall(text) for pair in query.split("&"))):
        yield from {value := pair.partition("=")[2], unquote_plus(value)}


class ToolgroveError(Exception):
    """The base of every expected error. A URL in its message loses its keys."""

    def __init__(self, message: str = "") -> None:
        super().__init__(without_keys(message))


class InputError(ToolgroveError):
    """A file, flag or reference that the user has to correct."""


class Outage(ToolgroveError):
    """A model or tool service did not serve a request. The query fails, and a rerun retries it."""


class ContextOverflow(ToolgroveError):
    """The prompt does not fit the model's context."""


def one_line(error: BaseException) -> str:
    """Describe any exception in one bounded line."""
    if isinstance(error, ValidationError):
        return "; ".join(
            ": ".join(filter(None, [".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")]))
            for e in error.errors()[:5]
        )
    text = without_keys(" ".join(str(error).split()))
    if isinstance(error, ToolgroveError):
        return text
    return f"{type(error).__name__}: {text}".removesuffix(": ")[:MAX_CAUSE]


def validated(kind: type[_Model], value: object, place: object = "") -> _Model:
    """Raises `InputError`, which starts with the `place` if there is one."""
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        raise InputError(f"{place}: {one_line(error)}" if place else one_line(error)) from None


@contextmanager
def expecting(place: str, kind: str) -> Iterator[None]:
    """Turn the errors of walking JSON of another shape into one that names the place."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{place}: not {kind}: it has no {error}") from None
    except (IndexError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise InputError(f"{place}: not {kind} ({one_line(error)})") from None


@contextmanager
def prefixed(place: object) -> Iterator[None]:
    """Put the place in front of the message of an `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def private_name(owner: object, name: str) -> Any:
    """A library's private attribute. Its absence is an error, since going on without it could be unsafe."""
    if not hasattr(owner, name):
        library = getattr(owner, "__name__", type(owner).__module__)
        raise ToolgroveError(f"{library} has no {name}; install a version of it that Toolgrove supports")
    return getattr(owner, name)
