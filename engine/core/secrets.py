"""Keep keys out of every text that is shown or stored."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote, unquote_plus

#: A name that says that its value is a key.
SECRET_NAME = re.compile(r"key|token|secret|pass|pwd|auth|credential|signature|(?<![a-z])(pat|sig)(?![a-z])", re.I)
#: From this length on, a key is blanked out wherever it stands. A shorter one could be part of an ordinary word.
LONG_SECRET = 8

# Azure's abfs URIs have the container where others have a user. A URI that was taken for a path has one slash.
_USER = re.compile(
    r"(?<!abfs)(?<!abfss)(://?+)(?:[^\s/?#@:]{0,256}+:(?!\d+/)[^\s?#]{0,512}|[^\s/?#]{1,512})@(?=[\w\[])"
)
_QUERY = re.compile(r"\?([^\s#\"']+)")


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
