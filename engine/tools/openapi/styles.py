"""Write one value in a style of OpenAPI's, most of which are RFC 6570's. Raises ValueError, in words for the model."""

import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from engine.tools.openapi.routes import Slot

DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|", "tabDelimited": "\t"}
Write = Callable[[str], str]


def text_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json_of(value)


def json_of(value: Any, *, ascii_only: bool = False) -> str:
    return json.dumps(value, ensure_ascii=ascii_only, separators=(",", ":"))


def escape(text: str) -> str:
    return quote(text, safe="")


def escape_unreserved(text: str) -> str:
    """For `allowReserved`. What a query cannot hold, or would read as a delimiter or a space, is still escaped."""
    return quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", text), safe=":/?@!$'()*,;%")


def is_given(slot: Slot, value: Any) -> bool:
    """As in RFC 6570, an empty array or object is no value."""
    return value is not None and (slot.style in ("json", "text") or value not in ([], {}))


def segment(slot: Slot, value: Any) -> str:
    """The value in a path."""
    if slot.style == "matrix":
        return "".join(f";{name}={text}" if text else f";{name}" for name, text in pairs(slot, value, escape))
    if slot.style == "label":
        return "." + joined(slot, value, escape, "." if slot.explode else ",")
    return joined(slot, value, escape)


def joined(slot: Slot, value: Any, write: Write, comma: str = ",") -> str:
    """The value as one text."""
    if slot.style == "json":
        return write(json_of(value, ascii_only=slot.place == "header"))
    if slot.style == "text" or not isinstance(value := _members(slot, value), dict | list):
        return write(text_of(value))
    entries = list(value.items()) if isinstance(value, dict) else [(item,) for item in value]
    texts = [[write(text_of(part)) for part in entry] for entry in entries]
    delimiter = write(DELIMITERS[slot.style]) if slot.style in DELIMITERS else comma
    if slot.reserved:
        texts = [[text.replace(",", "%2C") for text in entry] for entry in texts]
    # A header may quote its commas, and RFC 6570 leaves the dots of a label alone.
    if slot.style in DELIMITERS or slot.place == "field":
        _check_apart(slot, [text for entry in texts for text in entry], delimiter, DELIMITERS.get(slot.style, comma))
    return delimiter.join(("=" if slot.explode else delimiter).join(entry) for entry in texts)


def pairs(slot: Slot, value: Any, write: Write) -> list[tuple[str, str]]:
    """Names and values, for a query, a form, a cookie or a matrix."""
    write_value = escape_unreserved if slot.reserved and write is escape else write
    if not is_given(slot, value):
        return []
    if slot.style == "deepObject":
        found = _nested(slot.name, value)
    elif slot.explode and slot.style not in ("json", "text") and isinstance(value, dict | list):
        members = _members(slot, value)
        found = list(members.items()) if isinstance(members, dict) else [(slot.name, members)]
        found = [(name, item) for name, each in found for item in (each if isinstance(each, list) else [each])]
    else:
        return [(write(slot.name), joined(slot, value, write_value))]
    return [(write(name), write_value(text_of(item))) for name, item in found]


def _members(slot: Slot, value: Any) -> Any:
    """Without the members that are null, which no style can write, and with Swagger's inner arrays as text."""

    def flat(item: Any, delimiters: tuple[str, ...]) -> Any:
        if not (delimiters and isinstance(item, list)):
            return item
        texts = [text_of(flat(each, delimiters[1:])) for each in item]
        _check_apart(slot, texts, delimiters[0], delimiters[0])
        return delimiters[0].join(texts)

    if isinstance(value, dict):
        return {key: item for key, item in value.items() if item is not None}
    return [flat(item, slot.inner) for item in value if item is not None] if isinstance(value, list) else value


def _check_apart(slot: Slot, texts: list[str], written: str, delimiter: str) -> None:
    if any(written in text for text in texts):
        raise ValueError(f"an item of {slot.name} cannot hold {delimiter!r}, which parts the items")


def _nested(name: str, value: Any) -> list[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        return [] if value is None else [(name, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [pair for key, item in items for pair in _nested(f"{name}[{key}]", item)]
