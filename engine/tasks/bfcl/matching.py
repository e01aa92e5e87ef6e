"""Compare the calls of one reply with BFCL's accepted values, by the leaderboard's rules."""

import re
from collections.abc import Sequence
from typing import Any

from engine.core.literals import Json, dump
from engine.core.tools import clipped
from engine.tasks.bfcl.languages import PYTHON, read_value

#: Among a parameter's accepted values, this says that it may be left out.
OMISSIBLE = ""
#: A type that is not here is a string.
_TYPES: dict[str, type] = {
    **dict.fromkeys(("integer", "byte", "short", "long", "Bigint"), int),
    **dict.fromkeys(("float", "double"), float),
    **dict.fromkeys(("boolean", "Boolean"), bool),
    **dict.fromkeys(("array", "tuple", "Array", "ArrayList"), list),
    **dict.fromkeys(("dict", "HashMap"), dict),
}
_IGNORED = re.compile(r"[ ,./_*^-]")
_MAX_SHOWN = 200
_MAX_FLOAT_BITS = 1000


def mismatch(
    calls: Sequence[tuple[str, Json]], answers: Sequence[Json], functions: Sequence[Json], language: str
) -> str | None:
    """Why the calls are wrong, or None. Each expected call takes the first that fits and is not taken yet."""
    if len(calls) != len(answers):
        return f"It made {len(calls)} call(s), not {len(answers)}."
    left, schemas = list(calls), {function["name"]: function["parameters"] for function in reversed(functions)}
    for name, accepted in (pair for answer in answers for pair in answer.items()):
        # A few answers misspell the name of the only function.
        name = functions[0]["name"] if len(functions) == 1 else name
        faults = {
            place: _fault(given, schemas[name], accepted, language)
            for place, (called, given) in enumerate(left)
            if called == name
        }
        if not faults:
            return f"A call of {name} is missing."
        if (fitting := next((place for place, fault in faults.items() if not fault), None)) is None:
            return f"{name}: {next(iter(faults.values()))}"
        del left[fitting]
    return None


def _fault(given: Json, schema: Json, accepted: Json, language: str) -> str | None:
    needed = [*schema.get("required", ()), *(name for name, values in accepted.items() if OMISSIBLE not in values)]
    if missing := [name for name in needed if name not in given]:
        return f"{missing[0]} is missing."
    for name, value in given.items():
        if name not in schema["properties"] or name not in accepted:
            return f"{name} is not expected."
        if not _fits(value, schema["properties"][name], accepted[name], language):
            shown = (clipped(dump(each), _MAX_SHOWN) for each in (value, accepted[name]))
            return "{} is {}, and the accepted values are {}.".format(name, *shown)
    return None


def _fits(value: Any, schema: Json, accepted: list[Any], language: str) -> bool:
    wanted = _TYPES.get(schema["type"], str)
    item = schema.get("items", {}).get("type") if wanted is list else None
    if language != PYTHON:
        if not isinstance(value, str):
            return False
        value = read_value(value, language, schema["type"], item)
    elif wanted is float and type(value) is int and value.bit_length() < _MAX_FLOAT_BITS:
        value = float(value)
    element = _TYPES.get(item, str) if item else None
    if not _is_typed(value, wanted, accepted):
        return False
    # An omissible list, whose accepted values are not all lists, may have elements of any type.
    if element and type(value) is list and not any(_are_typed(value, element, each) for each in accepted):
        return False
    if _shown_type(accepted) not in (None, wanted):
        # The answer is of another type than the schema's, as the name of a variable is, and must be met exactly.
        return value in accepted
    if wanted is dict:
        return any(_dict_fits(value, each) for each in accepted)
    if wanted is not list:
        return _plain(value) in map(_plain, accepted)
    lists = [list(each) for each in accepted if isinstance(each, list | str) and len(each) == len(value)]
    if element is dict:
        return any(all(map(_dict_fits, value, each)) for each in lists)
    return any(list(map(_plain, value)) == list(map(_plain, each)) for each in lists)


def _shown_type(accepted: list[Any]) -> type | None:
    return next((type(each) for each in accepted if each != OMISSIBLE), None)


def _is_typed(value: Any, wanted: type, accepted: list[Any]) -> bool:
    return type(value) in (wanted, _shown_type(accepted))


def _are_typed(values: list[Any], wanted: type, accepted: Any) -> bool:
    return not isinstance(accepted, list) or all(_is_typed(value, wanted, accepted) for value in values)


def _dict_fits(value: Any, accepted: Any) -> bool:
    """Each key has its own accepted values."""
    if not (isinstance(value, dict) and isinstance(accepted, dict)):
        return False
    options = {key: each if isinstance(each, list | str) else [] for key, each in accepted.items()}
    known = all(_plain(each) in map(_plain, options.get(key, ())) for key, each in value.items())
    return known and all(OMISSIBLE in each for key, each in options.items() if key not in value)


def _plain(value: Any) -> Any:
    return _IGNORED.sub("", value).lower().replace("'", '"') if isinstance(value, str) else value
