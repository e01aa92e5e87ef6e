"""Check a call's arguments against its schema, in words that a model can act on."""

from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator
from referencing import Registry

from engine.core.tools import ToolSpec

_MAX_PROBLEMS = 5
_MAX_PROBLEM_LENGTH = 200


def check_arguments(tool: ToolSpec, arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Return the arguments to pass on, and what is wrong with them ("" if nothing).

    Null for an optional parameter that cannot be null means "not given": many models write it so.
    """
    schema = tool.parameters
    known = schema.get("properties", {})
    # An empty registry keeps a `$ref` from being fetched over the network.
    validator = Draft202012Validator(schema, registry=Registry())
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
