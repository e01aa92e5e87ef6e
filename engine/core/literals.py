"""Read JSON and Python literals out of model text, within a nesting limit and without evaluating it."""

import ast
import json
import re
import warnings
from typing import Any

Json = dict[str, Any]

MAX_NESTING = 64

_PIECE = re.compile(r"""[\[\]{}]|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|["']""", re.DOTALL)


def literal_end(text: str, start: int) -> int:
    """Return the index just past the object or array that opens at `start`. Raises ValueError."""
    if text[start : start + 1] not in ("{", "["):
        raise ValueError("expected a JSON object")
    depth = 0
    for match in _PIECE.finditer(text, start):
        piece = match.group()
        if piece in ("{", "["):
            depth += 1
            if depth > MAX_NESTING:
                raise ValueError(f"the JSON is nested more than {MAX_NESTING} levels deep")
        elif piece in ("}", "]"):
            depth -= 1
            if depth == 0:
                return match.end()
        elif len(piece) == 1:
            raise ValueError("the JSON ends inside a string")
    raise ValueError("the JSON is not closed")


def read_literal(text: str) -> Any:
    """Return the one object or array that `text` holds, as plain JSON data. Raises ValueError."""
    text = text.strip()
    if literal_end(text, 0) != len(text):
        raise ValueError("there is text after the JSON")
    try:
        value = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise ValueError(f"not valid JSON: {error.msg} at character {error.pos}") from None
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        raise ValueError("a value has no JSON form") from None


def dump(value: Any) -> str:
    """JSON as models read and write it: one line, with letters unescaped."""
    return json.dumps(value, ensure_ascii=False)


def encodable(text: str) -> str:
    """Replace lone surrogates, which a JSON escape can produce and UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()
