"""Check a call's arguments against its schema, in words that a model can act on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable

from engine.core.finish import finish
from engine.core.messages import Call
from engine.core.tools import FINISH, Code, ToolSpec

_MAX_PROBLEMS = 5
_MAX_PROBLEM_LENGTH = 200
_PATTERN_SECONDS = 0.1


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    """A client's pattern must not be able to stall the server. One that cannot be checked lets the value pass."""
    with suppress(TimeoutError, regex.error):
        if isinstance(value, str) and not regex.search(pattern, value, timeout=_PATTERN_SECONDS):
            yield ValidationError(f"{value!r} does not match {pattern!r}")


_Validator = validators.extend(Draft202012Validator, {"pattern": _pattern})


def check_arguments(tool: ToolSpec, arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Return the arguments to pass on, and what is wrong with them ("" if nothing).

    Null for an optional parameter that cannot be null means "not given": many models write it so.
    """
    schema = tool.parameters
    known = schema.get("properties", {})
    # An empty registry keeps a `$ref` from being fetched over the network.
    validator = _Validator(schema, registry=Registry())
    arguments = {
        name: value
        for name, value in arguments.items()
        if value is not None
        or name not in known
        or name in schema.get("required", ())
        or validator.evolve(schema=known[name]).is_valid(None)
    }
    problems = []
    if not schema.get("additionalProperties") and (unknown := [n for n in arguments if n not in known]):
        offered = ", ".join(known) or "none"
        problems.append(f"unknown parameter {', '.join(unknown)[:_MAX_PROBLEM_LENGTH]} (parameters: {offered})")
        arguments = {name: value for name, value in arguments.items() if name in known}
    for error in islice(validator.iter_errors(arguments), _MAX_PROBLEMS):
        place = ".".join(map(str, error.absolute_path))
        problems.append((f"{place}: " if place else "") + error.message[-_MAX_PROBLEM_LENGTH:])
    return arguments, "; ".join(problems)


def flaw(calls: Sequence[Call], tools: Sequence[ToolSpec]) -> str | None:
    """Why a search would refuse one of these calls, if it would. `Finish` is understood without being offered."""
    offered = {tool.name: tool for tool in tools}
    for call in calls:
        if call.name not in offered and call.name != FINISH:
            return "the reply calls a function that is not offered"
        try:
            arguments = call.values()
        except ValueError:
            return "the arguments are not a JSON object"
        try:
            if call.name == FINISH:
                unfit = finish(call).code == Code.BAD_INPUT
            else:
                unfit = bool(check_arguments(offered[call.name], arguments)[1])
        except (Unresolvable, RecursionError):
            unfit = True
        if unfit:
            return "the arguments do not fit the function's schema"
    return None
