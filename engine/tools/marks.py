"""The decorators by which a function or a method declares its effect."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

from engine.core.tools import Effect

F = TypeVar("F", bound=Callable[..., Any])


def observation(function: F) -> F:
    """Mark a tool that changes nothing. Its calls may run together, be shared and be repeated."""
    return _mark(function, Effect.READ)


@overload
def action(function: F, /) -> F: ...
@overload
def action(*, irreversible: bool = True) -> Callable[[F], F]: ...
def action(function: F | None = None, /, *, irreversible: bool = True) -> F | Callable[[F], F]:
    """Mark a tool that changes something. A search never repeats its calls, and never goes back past one.

    With `irreversible=False` the tool promises to change only its own memory: its object, its closure or its
    module's variables. A search may then fork it, by making it afresh and repeating the earlier calls.
    """
    effect = Effect.IRREVERSIBLE if irreversible else Effect.WRITE
    return (lambda later: _mark(later, effect)) if function is None else _mark(function, effect)


def effect_of(function: object) -> Effect | None:
    """None if it is unmarked. ToolFuse's own `@action` does not say what it changes, so it is irreversible."""
    marks = getattr(getattr(function, "__func__", function), "__dict__", {})
    if "_effect" in marks:
        return marks["_effect"]
    if "_is_action" in marks:
        return Effect.IRREVERSIBLE
    return Effect.READ if "_is_observation" in marks else None


def _mark(function: F, effect: Effect) -> F:
    # ToolFuse's flag too, so that its `Tool` finds the method.
    flag = "_is_observation" if effect == Effect.READ else "_is_action"
    vars(getattr(function, "__func__", function)).update({"_effect": effect, flag: True})
    return function
