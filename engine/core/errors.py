"""Errors whose message is meant for the user: one line, with the place and the cause."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from engine.core.secrets import without_keys

MAX_CAUSE = 600

_Model = TypeVar("_Model", bound=BaseModel)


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
