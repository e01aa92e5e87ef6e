"""Keep a model's arguments from moving the URL that a function of an `api.py` builds.

ToolBench's generated functions put arguments into an f-string unescaped, and send the user's key there. The
f-strings are read from the source; a URL that is built in any other way is the function's own affair.
"""

import ast
import re
from collections.abc import Iterator
from typing import Any, Literal
from urllib.parse import unquote

#: `start` is straight after the host, as in `https://host{rest}`.
Place = Literal["host", "start", "path"]


def url_places(source: str) -> dict[str, dict[str, Place]]:
    """For each function, the parameters that go into a URL before its query, and where."""
    places: dict[str, dict[str, Place]] = {}
    for function in ast.parse(source).body:
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            names = {argument.arg for argument in (*function.args.args, *function.args.kwonlyargs)}
            texts = [node for node in ast.walk(function) if isinstance(node, ast.JoinedStr)]
            places[function.name] = dict(found for text in texts for found in _places(text, names))
    return places


def _places(text: ast.JoinedStr, parameters: set[str]) -> Iterator[tuple[str, Place]]:
    before = ""
    for part in text.values:
        if isinstance(part, ast.Constant):
            before += str(part.value)
            continue
        name = part.value.id if isinstance(part, ast.FormattedValue) and isinstance(part.value, ast.Name) else ""
        url = re.fullmatch(r"https?://([^/?#]*)(/[^?#]*)?", before)
        if url and name in parameters:
            yield name, "path" if url[2] else "start" if url[1][-1:].isalnum() else "host"
        # A leading name that is no parameter is taken for a base URL.
        before += "x" if before or name in parameters else "https://base"


def confined(arguments: dict[str, Any], places: dict[str, Place]) -> dict[str, Any]:
    """Escapes what would end the path. Raises ValueError for what would leave it, or name another host."""
    safe = dict(arguments)
    for name in places.keys() & arguments.keys():
        value, place = str(arguments[name]), places[name]
        if place == "host" and not re.fullmatch(r"[A-Za-z0-9-]+", value):
            raise ValueError(f"{name} is part of a host name, and can hold only letters, digits and hyphens")
        if place == "start" and value[:1] not in ("", "/"):
            raise ValueError(f"{name} must start with /")
        # Some clients drop tabs and line breaks, and some servers decode twice or ignore what follows a `;`.
        plain = re.sub(r"\s", "", unquote(unquote(value)))
        if re.search(r"(^|[/\\])\.\.?($|[/\\;])", plain):
            raise ValueError(f"{name} is part of a path, and cannot hold . or .. as a step")
        if "?" in value or "#" in value:
            safe[name] = value.replace("?", "%3F").replace("#", "%23")
    return safe
