"""Read a spec, as JSON or YAML, from a file or a URL, and the files that it refers to in its folder or origin."""

import json
import math
import time
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx
import yaml

from engine.core.errors import InputError, one_line
from engine.core.files import read_text
from engine.tools.openapi.yaml_text import load_yaml
from engine.tools.references import MAX_NESTING, References
from engine.tools.servers import check_url, is_url, origin

#: Of all the files of one spec together.
MAX_SPEC_BYTES = 64 << 20
MAX_FILES = 20_000
FETCH_SECONDS = 60
_REDIRECTS = 5
_OUTSIDE = "only files under the spec's own folder are read; bundle the spec into one file"
_ssl_context = cache(httpx.create_ssl_context)


class Document:
    """`url` is where a fetched spec was found, after any redirect. `headers` go only to that origin."""

    def __init__(self, location: str, headers: dict[str, str]) -> None:
        self._location, self._headers = location, headers
        self._files = self._size = 0
        self.url, text = _fetch(location, headers) if is_url(location) else ("", read_text(location, MAX_SPEC_BYTES))
        self.content = self._parsed(text, shown(location))
        if not isinstance(self.content, dict):
            raise InputError(f"{shown(location)}: expected an OpenAPI spec, as a JSON or YAML object")

    def references(self) -> References:
        if self.url:
            return References(self.content, _without_keys(self.url).partition("?")[0], self._fetched)
        file = Path(self._location)
        return References(self.content, (file.parent.resolve() / file.name).as_uri(), self._on_disk)

    def _fetched(self, uri: str) -> Any:
        if not is_url(uri) or origin(check_url(uri)) != origin(self.url):
            raise ValueError("only files at the spec's own origin are fetched; bundle the spec into one file")
        asked = str(httpx.URL(uri).copy_with(userinfo=httpx.URL(self.url).userinfo))
        found, text = _fetch(asked, self._headers)
        content = self._parsed(text, shown(uri))
        # The references of a file that has moved are relative to its new place.
        return content if found == asked else {"$ref": _without_keys(found)}

    def _on_disk(self, uri: str) -> Any:
        if not uri.startswith("file:///") or "://" in self._location:
            raise ValueError(_OUTSIDE)
        path = Path(url2pathname(urlsplit(uri).path)).resolve()
        if not path.is_relative_to(Path(self._location).parent.resolve()):
            raise ValueError(_OUTSIDE)
        return self._parsed(read_text(path, MAX_SPEC_BYTES), str(path))

    def _parsed(self, text: str, name: str) -> Any:
        self._files, self._size = self._files + 1, self._size + len(text)
        if self._files > MAX_FILES or self._size > MAX_SPEC_BYTES:
            raise InputError(f"{name}: the spec is over the limit of {MAX_SPEC_BYTES >> 20} MiB or {MAX_FILES:,} files")
        return _parse(text, name)


def shown(location: str) -> str:
    return origin(location) + httpx.URL(location).path if is_url(location) else location


def _without_keys(url: str) -> str:
    return str(httpx.URL(url).copy_with(userinfo=b"", fragment=None))


def _fetch(url: str, headers: dict[str, str]) -> tuple[str, str]:
    """The URL that answered, with the first one's password, and its text."""
    deadline = time.monotonic() + FETCH_SECONDS
    try:
        with httpx.Client(timeout=FETCH_SECONDS, headers=headers, verify=_ssl_context()) as client:
            target = httpx.URL(url)
            for _ in range(_REDIRECTS + 1):
                with client.stream("GET", target) as reply:
                    if reply.next_request is None:
                        return str(target), _text_of(reply, deadline)
                    target = reply.next_request.url.copy_with(userinfo=target.userinfo)
                if origin(target) != origin(url):
                    raise InputError(f"it redirects to {origin(target)}; give the final URL instead")
        raise InputError("it redirects too many times")
    except (httpx.HTTPError, InputError) as error:
        raise InputError(f"{shown(url)}: {one_line(error)}") from None


def _text_of(reply: httpx.Response, deadline: float) -> str:
    if not reply.is_success:
        raise InputError(f"HTTP {reply.status_code}")
    content = bytearray()
    for chunk in reply.iter_bytes():
        content += chunk
        if len(content) > MAX_SPEC_BYTES or time.monotonic() > deadline:
            raise InputError(f"the spec is over the limit of {MAX_SPEC_BYTES >> 20} MiB or {FETCH_SECONDS} s")
    return content.decode("utf-8-sig", errors="replace")


def _parse(text: str, name: str) -> Any:
    try:
        value = json.loads(text, object_pairs_hook=_unique) if text.lstrip().startswith(("{", "[")) else load_yaml(text)
        return _plain(value, limit=100_000 + len(text))
    except json.JSONDecodeError as error:
        raise InputError(f"{name}: line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{name}: line {line}: not valid YAML: {error.problem}") from None
    except RecursionError:
        raise InputError(f"{name}: it is nested more than {MAX_NESTING} levels deep") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{name}: {error}") from None


def _unique(entries: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(entries)
    if len(result) < len(entries) and (twice := [key for key, value in entries if value != result[key]]):
        raise ValueError(f"the key {twice[0][:100]!r} is given twice in one object")
    return result


def _plain(document: Any, limit: int) -> Any:
    """Plain JSON data of at most `limit` values, with its aliases expanded."""

    def copy(value: Any, depth: int) -> Any:
        nonlocal limit
        if (limit := limit - 1) < 0:
            raise ValueError("its aliases expand to many times its size")
        if depth > MAX_NESTING:
            raise RecursionError
        if isinstance(value, dict):
            return {key: copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [copy(item, depth + 1) for item in value]
        plain = value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
        return value if plain else str(value)

    return copy(document, 0)
