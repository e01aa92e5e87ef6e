"""ToolBench's rules for turning titles into identifiers."""

import re
from collections.abc import Container

MAX_FUNCTION_NAME = 64
_RESERVED = frozenset({"from", "class", "return", "false", "true", "id", "and"})
_OTHER = re.compile(r"[^\u4e00-\u9fa5^a-zA-Z0-9]+")


def standardize(title: str) -> str:
    """A tool's name, and the first step for the name of an API or a parameter."""
    name = _OTHER.sub("_", title).lower().strip("_")
    return f"get_{name}" if name[:1].isdigit() else name


def identifier(title: str) -> str:
    """The name of an API or a parameter."""
    name = standardize(title)
    return f"is_{name}" if name in _RESERVED else name


def category_folder(title: str) -> str:
    return re.sub(r"[ ,/]", "_", title).replace("__", "_")


def function_name(api: str, tool: str, taken: Container[str] = ()) -> str:
    """The last 64 characters of `<api>_for_<tool>`; if those are taken, the first 64, then a number too."""
    full = f"{api}_for_{tool}"
    name = full[-MAX_FUNCTION_NAME:]
    return name if name not in taken else unique(full[:MAX_FUNCTION_NAME], taken)


def unique(name: str, taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name[: MAX_FUNCTION_NAME - 1 - len(str(number))]}_{number}"
    return candidate
