"""Read the Java and JavaScript values that BFCL has a model write as strings. What cannot be read stays a string.

Only the spellings that the leaderboard accepts are read, so that the verdicts agree.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

JAVA, JAVASCRIPT, PYTHON = "java", "javascript", "python"
#: No accepted value is near this long, and the patterns' cost grows faster than a text.
_MAX_READ = 4000
_WHOLE, _DECIMAL, _EXPONENT = r"(-?\d+)", r"(-?\d+(?:\.\d+)?)", r"(-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?)"
_Scalar = tuple[str, Callable[[str], Any]]
_BOOLEAN: _Scalar = (r"(true|false)\Z", "true".__eq__)
_SCALARS: dict[str, dict[str, _Scalar]] = {
    JAVA: {
        **dict.fromkeys(("byte", "short", "integer"), (_WHOLE, int)),
        "long": (_WHOLE + "[lL]", int),
        "float": (_EXPONENT + "[fF]", float),
        "double": (_EXPONENT, float),
        "boolean": _BOOLEAN,
    },
    JAVASCRIPT: {
        "integer": (_WHOLE, int),
        "float": (_DECIMAL, float),
        "Bigint": (_WHOLE + "n", int),
        "Boolean": _BOOLEAN,
    },
}
_LIST = r"new\s+ArrayList<\w*>"


def read_value(text: str, language: str, kind: str, item: str | None = None) -> Any:
    """`kind` is the parameter's type, and `item` that of a list's elements."""
    if len(text) > _MAX_READ:
        return text
    if scalar := _SCALARS[language].get(kind):
        found = re.match(scalar[0] + "$", text)
        return scalar[1](found[1]) if found else text
    return _java(text, kind, item) if language == JAVA else _javascript(text, kind, item)


def _java(text: str, kind: str, item: str | None) -> Any:
    def element(part: str) -> Any:
        return read_value(part, JAVA, item) if item else _untyped(part, JAVA)

    if kind == "Array" and (found := re.search(r"new\s+\w+\[\]\s*\{(.*?)\}", text)):
        return [element(part) for part in _parts(found[1]) if part]
    if kind == "ArrayList":
        if found := re.search(_LIST + r"\(Arrays\.asList\((.+?)\)\)", text):
            parts = _parts(found[1])
        elif found := re.search(_LIST + r"\(\)\s*\{\{(.+?)\}\}", text, re.DOTALL):
            parts = [part.strip() for part in re.findall(r"add\((.+?)\)", found[1])]
        else:
            return [] if re.search(_LIST + r"\(\)", text) else text
        return [part[1:-1] if item in ("String", "char") else element(part) for part in parts]
    if kind == "HashMap" and (found := re.search(r"new\s+HashMap<.*?>\s*\(\)(?:\s*\{([^}]*)\})?", text, re.DOTALL)):
        entries = re.findall(r'put\("(.*?)",(.*?)\)', found[1] or "")
        return {key: _untyped(value.strip(), JAVA) for key, value in entries}
    return text


def _javascript(text: str, kind: str, item: str | None) -> Any:
    if kind == "String":
        return _unquoted(text, "\"'")
    if kind not in ("array", "dict"):
        return text
    text = text.strip()
    if kind == "dict":
        found = re.match(r"\{(.*?)\}", text)
        entries = (entry.lstrip(":").partition(":") for entry in re.split(r",(?=[^,]+:)", found[1])) if found else ()
        return (
            {key.strip().strip("\"'"): _entry(value.strip()) for key, colon, value in entries if colon}
            if found
            else text
        )
    if rows := re.match(r"\[\s*(\[.*\])\s*\]|new\s+Array\(\s*(\[.*\])\s*\)", text, re.DOTALL):
        inner = re.findall(r"\[(.*?)\]", rows[1] or rows[2])
        return [[_untyped(part, JAVASCRIPT) for part in _parts(row)] for row in inner]
    if not (found := re.match(r"\[(.*?)\]|new\s+Array\((.*?)\)", text)):
        return text
    parts = _parts(inside) if (inside := found[1] or found[2] or "").strip() else []
    return [read_value(part, JAVASCRIPT, item) if item else _untyped(part, JAVASCRIPT) for part in parts]


def _entry(text: str) -> Any:
    is_list = text.startswith("[") and text.endswith("]")
    return _javascript(text, "array", None) if is_list else _untyped(text.strip("\"'"), JAVASCRIPT)


def _untyped(text: str, language: str) -> Any:
    """A value whose spelling alone tells its type."""
    if text in ("true", "false"):
        return text == "true"
    if (inside := _unquoted(text, '"' if language == JAVA else "\"'")) != text:
        return inside
    for kind in ("long", "float") if language == JAVA else ():
        if not isinstance(value := read_value(text, JAVA, kind), str):
            return value
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return text


def _unquoted(text: str, quotes: str) -> str:
    return text[1:-1] if text and text[0] in quotes and text[0] == text[-1] else text


def _parts(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]
