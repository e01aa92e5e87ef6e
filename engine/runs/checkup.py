"""Call one tool outside a search, and look for what would go wrong in one."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Literal

from jsonschema import Draft202012Validator, SchemaError

from engine.core.errors import InputError, ToolgroveError, one_line
from engine.core.secrets import redact
from engine.core.task import Binding, Task
from engine.core.tools import Code, Effect, Observation, ToolSpec
from engine.core.validation import check_arguments
from engine.runs.cases import CaseTools, suite_tasks
from engine.runs.equipment import Equipment
from engine.runs.plan import Plan
from engine.runs.sources import source_checker
from engine.tasks.registry import load_suite

_PROBES_IN_FLIGHT = 8
_MAX_CAUSE = 200


@dataclass(frozen=True, slots=True)
class Finding:
    tool: str
    level: Literal["error", "warning", "ok"]
    text: str


class Caller:
    """Each call starts from a fresh state."""

    def __init__(self, plan: Plan) -> None:
        self._equipment = Equipment(plan)
        self._suite = load_suite(plan.suite) if plan.suite else None
        self._case = suite_tasks(plan)[0].case if plan.suite else None

    async def call(self, binding: Binding, arguments: dict[str, Any]) -> Observation:
        task = Task("", "", (binding,), case=self._case)
        case = CaseTools(self._suite, task) if self._suite else None
        async with aclosing(self._equipment.toolbox(task, case)) as toolbox:
            return await toolbox.call(binding.spec.name, arguments)

    async def aclose(self) -> None:
        await self._equipment.aclose()


async def call_once(plan: Plan, binding: Binding, arguments: dict[str, Any]) -> Observation:
    """Raises `InputError` if the arguments do not fit, or nothing can run the tool."""
    source_checker(plan)(binding)
    arguments, problems = check_arguments(binding.spec, arguments)
    if problems:
        raise InputError(f"{binding.spec.name}: {problems}")
    async with aclosing(Caller(plan)) as caller:
        return await caller.call(binding, arguments)


async def check_tools(plan: Plan, bindings: Sequence[Binding], *, probe: bool) -> list[Finding]:
    """With `probe`, each read is called once if its docs give values for the required parameters."""
    runnable, slots = source_checker(plan), asyncio.Semaphore(_PROBES_IN_FLIGHT)

    async def findings(binding: Binding, caller: Caller) -> AsyncIterator[Finding]:
        spec = binding.spec
        if not spec.description.strip():
            yield Finding(spec.name, "warning", "it has no description")
        if spec.effect == Effect.IRREVERSIBLE:
            yield Finding(spec.name, "warning", "it is irreversible, so a search cannot go back past a call of it")
        try:
            Draft202012Validator.check_schema(spec.parameters)
            runnable(binding)
            if probe and spec.effect == Effect.READ and (arguments := _example(spec)) is not None:
                async with slots:
                    result = await caller.call(binding, arguments)
                failed = result.code != Code.OK
                yield Finding(spec.name, "error" if failed else "ok", result.text[:_MAX_CAUSE])
        except SchemaError as error:
            yield Finding(spec.name, "error", f"its schema is not valid: {error.message[:_MAX_CAUSE]}")
        except ToolgroveError as error:
            yield Finding(spec.name, "error", redact(one_line(error), plan.secrets()))

    async def listed(binding: Binding, caller: Caller) -> list[Finding]:
        return [finding async for finding in findings(binding, caller)]

    async with aclosing(Caller(plan)) as caller:
        found = await asyncio.gather(*(listed(binding, caller) for binding in bindings))
    return [finding for findings_of_one in found for finding in findings_of_one]


def _example(spec: ToolSpec) -> dict[str, Any] | None:
    arguments = {}
    for name in spec.parameters.get("required", ()):
        schema = spec.parameters.get("properties", {}).get(name)
        schema = schema if isinstance(schema, dict) else {}
        values = [schema[key] for key in ("example_value", "example", "default", "const") if key in schema]
        values += [value for key in ("examples", "enum") if isinstance(schema.get(key), list) for value in schema[key]]
        if not values:
            return None
        arguments[name] = values[0]
    return arguments
