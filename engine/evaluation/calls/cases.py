"""Read cases of `{question, tool_calls}`, and the functions that they are offered."""

import datetime
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from referencing.exceptions import Unresolvable

from engine.core.errors import InputError
from engine.core.files import read_records
from engine.core.literals import dump, read_literal
from engine.core.messages import Call
from engine.core.tools import FINISH, ToolSpec
from engine.core.validation import check_arguments
from engine.formats.calls import read_call

BUNDLED_CASES = Path(__file__).with_name("suite") / "cases.jsonl"
BUNDLED_FUNCTIONS = BUNDLED_CASES.with_name("functions.jsonl")
#: The day from which the bundled cases count their dates.
TODAY = datetime.date(2025, 3, 12)
MAX_CALLS = 64
KINDS = ("single", "parallel", "none")


@dataclass(frozen=True, slots=True)
class CallCase:
    """`calls` may come in any order. If there are none, no call is right."""

    id: str
    question: str
    calls: tuple[Call, ...]
    tools: tuple[ToolSpec, ...]

    @property
    def kind(self) -> str:
        return "parallel" if len(self.calls) > 1 else "single" if self.calls else "none"


def read_functions(path: str | Path) -> tuple[ToolSpec, ...]:
    """Function schemas, with or without OpenAI's wrapper."""
    try:
        return _functions(read_records(path))
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def read_cases(path: str | Path, tools: Sequence[ToolSpec]) -> list[CallCase]:
    """A case without `tools` of its own is offered these. Each expected call must fit its function's schema."""
    cases: dict[str, CallCase] = {}
    for number, record in enumerate(read_records(path), 1):
        try:
            case = _case(record, number, tuple(tools))
        except ValueError as error:
            raise InputError(f"{path}: case {number}: {error}") from None
        if cases.setdefault(case.id, case) is not case:
            raise InputError(f"{path}: case {number}: an earlier case has the id {case.id}")
    if not cases:
        raise InputError(f"{path}: there are no cases")
    return list(cases.values())


def _case(record: Any, number: int, tools: tuple[ToolSpec, ...]) -> CallCase:
    if not isinstance(record, dict) or not isinstance(record.get("question"), str) or not record["question"].strip():
        raise ValueError("expected an object with a `question`")
    if not isinstance(record.get("tool_calls"), list):
        raise ValueError("`tool_calls` must be a list; write [] where no call is right")
    if len(record["tool_calls"]) > MAX_CALLS:
        raise ValueError(f"it has more than {MAX_CALLS} calls")
    if (own := record.get("tools")) is not None:
        tools = _functions(own if isinstance(own, list) else [own])
    if not tools:
        raise ValueError("it has no `tools`, and no functions are given")
    offered = {tool.name: tool for tool in tools}
    calls = tuple(map(read_call, read_literal(dump(record["tool_calls"]))))
    for call in calls:
        if call.name not in offered:
            raise ValueError(f"it expects {call.name}, which is not among the functions: {', '.join(offered)[:200]}")
        try:
            problems = check_arguments(offered[call.name], call.values())[1]
        except Unresolvable as error:
            raise ValueError(f"the schema of {call.name} refers to {error.ref}, which it does not hold") from None
        if problems:
            raise ValueError(f"the expected call of {call.name} does not fit its schema: {problems}")
    return CallCase(str(number if record.get("id") is None else record["id"]), record["question"], calls, tools)


def _functions(records: Iterable[Any]) -> tuple[ToolSpec, ...]:
    found: dict[str, ToolSpec] = {}
    for number, record in enumerate(records, 1):
        if isinstance(record, dict):
            record = record.get("function", record)
        name = record.get("name") if isinstance(record, dict) else None
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"function {number}: expected an object with a `name`")
        if name in found or name == FINISH:
            raise ValueError(f"function {number}: the name {name} is taken")
        schema = record.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(schema, dict) or schema.get("type") != "object":
            raise ValueError(f"function {name}: `parameters` must be a JSON Schema of type object")
        try:
            Draft202012Validator.check_schema(read_literal(dump(schema)))
        except SchemaError as error:
            raise ValueError(f"function {name}: not a valid schema at {error.json_path}: {error.message}") from None
        except ValueError as error:
            raise ValueError(f"function {name}: {error}") from None
        found[name] = ToolSpec(name, str(record.get("description") or ""), schema)
    return tuple(found.values())
