"""Check a call against its tool's schema, and read the `Finish` call, which ends an attempt.

A tree records every ending as this call, also where the model wrote plain text or called `give_up`.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable

from engine.core.literals import dump
from engine.core.model import Call, Message
from engine.core.tools import FINISH, GIVE_ANSWER, GIVE_UP, GIVE_UP_TOOL, Code, Observation, ToolSpec

_MAX_PROBLEMS = 5
_MAX_PROBLEM_LENGTH = 200
_PATTERN_SECONDS = 0.1
# These two texts are part of the answer file format.
_ANSWERED = Observation('{"response":"successfully giving the final answer."}', Code.ANSWER)
_GAVE_UP = Observation('{"response":"chose to give up and restart"}', Code.GAVE_UP)
_RETURN_TYPE = re.compile(r'"return_type"\s*:\s*"(\w+)"')
_FINAL_ANSWER = re.compile(r'"final_answer"\s*:\s*"(.*)', re.DOTALL)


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


def answering(text: str) -> Call:
    return Call(FINISH, dump({"return_type": GIVE_ANSWER, "final_answer": text}))


def giving_up() -> Call:
    return Call(FINISH, dump({"return_type": GIVE_UP}))


def without_finish(reply: Message) -> Message:
    """A reply that is one accepted `Finish` call, as a model's own protocol writes it. Any other stays as it is."""
    if [call.name for call in reply.calls] != [FINISH]:
        return reply
    (call,) = reply.calls
    code = finish(call, salvage=not call.values_or_empty()).code
    if code == Code.ANSWER:
        return replace(reply, content=final_answer(call), calls=())
    return replace(reply, calls=(Call(GIVE_UP_TOOL, id=call.id),)) if code == Code.GAVE_UP else reply


def finish(call: Call, *, salvage: bool = False) -> Observation:
    fields = _salvage(call.arguments) if salvage else call.values()
    if fields.get("return_type") == GIVE_UP:
        return _GAVE_UP
    if fields.get("return_type") != GIVE_ANSWER:
        return Observation.failure(f"return_type must be {GIVE_ANSWER} or {GIVE_UP}.", Code.BAD_INPUT)
    if fields.get("final_answer") is None:
        return Observation.failure(f"{GIVE_ANSWER} needs final_answer.", Code.BAD_INPUT)
    return _ANSWERED


def final_answer(call: Call) -> str:
    """The text of an accepted answer."""
    answer = (call.values_or_empty() or _salvage(call.arguments))["final_answer"]
    return answer if isinstance(answer, str) else dump(answer)


def partial_answer(call: Call) -> bool:
    """Whether a call that was cut short still holds an answer worth keeping."""
    return call.name == FINISH and bool(call.values_or_empty().get("final_answer"))


def _salvage(text: str) -> dict[str, Any]:
    kind, answer = _RETURN_TYPE.search(text), _FINAL_ANSWER.search(text)
    return {
        "return_type": kind and kind[1],
        "final_answer": answer and answer[1].rstrip().removesuffix("}").rstrip().removesuffix('"'),
    }
