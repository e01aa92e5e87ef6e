"""Read a spec, as JSON or YAML, from a file or a URL. Nothing is fetched but that URL."""

import json
import math
import re
import time
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin

import httpx
import yaml

from engine.core.errors import InputError, one_line
from engine.core.files import read_text
from engine.tools.foreign_schemas import References
from engine.tools.servers import is_url, origin

MAX_SPEC_BYTES = 64 << 20
MAX_NESTING = 200
FETCH_SECONDS = 60
_REDIRECTS = 5
#: Stands for the spec's folder, so that a reference reads the same wherever the spec lies.
_ROOT = "file:///.root/"


class _Loader(yaml.CSafeLoader):
    """OpenAPI is written in YAML 1.2, where `no`, `on`, `12:30` and `2024-01-31` are text."""


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern, _starts in (
    ("null", r"~|null|Null|NULL|", ["~", "n", "N", ""]),
    ("bool", r"true|True|TRUE|false|False|FALSE", "tTfF"),
    ("int", r"[-+]?(0|[1-9][0-9]*)", "-+0123456789"),
    ("float", r"[-+]?((\.[0-9]+|[0-9]+\.[0-9]*)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)", "-+.0123456789"),
    ("merge", r"<<", "<"),
):
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), list(_starts))


def shown(location: str) -> str:
    return origin(location) + httpx.URL(location).path if is_url(location) else location


def read_document(location: str, headers: dict[str, str]) -> dict[str, Any]:
    text = _fetch(location, headers) if is_url(location) else read_text(location, MAX_SPEC_BYTES)
    return _parse(text, shown(location), _uri(location))


def references_in(document: dict[str, Any], location: str) -> References:
    """A spec on disk may refer to files in its own folder and below it."""

    @cache
    def retrieve(uri: str) -> dict[str, Any]:
        if not is_url(location) and uri.startswith(_ROOT):
            folder = Path(location).parent.resolve()
            path = (folder / unquote(uri.removeprefix(_ROOT))).resolve()
            if path.is_relative_to(folder):
                return _parse(read_text(path, MAX_SPEC_BYTES), str(path), uri)
        raise ValueError("only files under the spec's own folder are read; bundle the spec into one file")

    return References(document, _uri(location), retrieve)


def _uri(location: str) -> str:
    return _ROOT + quote(Path(shown(location)).name or "spec")


def _fetch(url: str, headers: dict[str, str]) -> str:
    deadline = time.monotonic() + FETCH_SECONDS
    try:
        with httpx.Client(timeout=FETCH_SECONDS, headers=headers) as client:
            target = httpx.URL(url)
            for _ in range(_REDIRECTS + 1):
                with client.stream("GET", target) as reply:
                    if reply.next_request is None:
                        return _text_of(reply, deadline)
                    target = reply.next_request.url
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


def _parse(text: str, name: str, uri: str) -> dict[str, Any]:
    try:
        value = json.loads(text) if text.lstrip().startswith(("{", "[")) else _load_yaml(text)
        if not isinstance(value, dict):
            raise ValueError("expected an OpenAPI spec, as a JSON or YAML object")
        return _plain(value, uri, limit=100_000 + len(text))
    except json.JSONDecodeError as error:
        raise InputError(f"{name}: line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{name}: line {line}: not valid YAML: {error.problem}") from None
    except RecursionError:
        raise InputError(f"{name}: it is nested more than {MAX_NESTING} levels deep") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{name}: {error}") from None


def _load_yaml(text: str) -> Any:
    """Nesting is measured first, since the C loader may have no limit on its recursion."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise RecursionError
    return yaml.load(text, _Loader)


def _plain(document: dict[str, Any], uri: str, limit: int) -> dict[str, Any]:
    """Plain JSON data of at most `limit` values, aliases expanded, in which every `$ref` is absolute."""
    absolute = cache(lambda reference: urljoin(uri, reference))

    def copy(value: Any, depth: int) -> Any:
        nonlocal limit
        if (limit := limit - 1) < 0:
            raise ValueError("its aliases expand to many times its size")
        if depth > MAX_NESTING:
            raise RecursionError
        if isinstance(value, dict):
            result = {str(key): copy(item, depth + 1) for key, item in value.items()}
            return result | {"$ref": absolute(result["$ref"])} if isinstance(result.get("$ref"), str) else result
        if isinstance(value, list):
            return [copy(item, depth + 1) for item in value]
        plain = value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
        return value if plain else str(value)

    return copy(document, 0)
