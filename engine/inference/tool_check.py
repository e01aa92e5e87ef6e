"""Call one tool outside a search, and look for what would go wrong in one."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Literal

from jsonschema import Draft202012Validator, SchemaError

from engine.core.calls import check_arguments
from engine.core.errors import InputError, ToolgroveError, one_line, redact
from engine.core.task import Task
from engine.core.tools import CALLER, Binding, Code, Effect, Observation, ToolSpec
from engine.inference.plan import Plan
from engine.inference.sources import ToolRuntime, source_checker
from engine.inference.tasks import CaseTools, suite_tasks
from engine.tasks.suite import load_suite

_PROBES_IN_FLIGHT = 8
_MAX_CAUSE = 200


@dataclass(frozen=True, slots=True)
class Diagnosis:
    tool: str
    level: Literal["error", "warning", "ok"]
    text: str


class Caller(ToolRuntime):
    """Each call starts from a fresh state."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._suite = load_suite(plan.suite) if plan.suite else None
        self._case = suite_tasks(plan)[0].case if plan.suite else None

    async def call(self, binding: Binding, arguments: dict[str, Any]) -> Observation:
        if binding.source == CALLER:
            raise InputError(f"{binding.spec.name} is only a schema, and nothing runs it")
        task = Task("", "", (binding,), case=self._case)
        async with aclosing(self.toolbox(task, CaseTools(self._suite, task) if self._suite else None)) as toolbox:
            return await toolbox.call(binding.spec.name, arguments)


async def call_once(plan: Plan, binding: Binding, arguments: dict[str, Any]) -> Observation:
    """Raises `InputError` if the arguments do not fit, or nothing can run the tool."""
    source_checker(plan)(binding)
    arguments, problems = check_arguments(binding.spec, arguments)
    if problems:
        raise InputError(f"{binding.spec.name}: {problems}")
    async with aclosing(Caller(plan)) as caller:
        return await caller.call(binding, arguments)


async def check_tools(plan: Plan, bindings: Sequence[Binding], *, probe: bool) -> list[Diagnosis]:
    """With `probe`, each read is called once if its docs give values for the required parameters."""
    runnable, slots = source_checker(plan), asyncio.Semaphore(_PROBES_IN_FLIGHT)

    async def findings(binding: Binding, caller: Caller) -> AsyncIterator[Diagnosis]:
        spec = binding.spec
        if not spec.description.strip():
            yield Diagnosis(spec.name, "warning", "it has no description")
        if spec.effect == Effect.IRREVERSIBLE:
            yield Diagnosis(spec.name, "warning", "it is irreversible, so a search cannot go back past a call of it")
        try:
            Draft202012Validator.check_schema(spec.parameters)
            runnable(binding)
            if probe and spec.effect == Effect.READ and (arguments := _example(spec)) is not None:
                async with slots:
                    result = await caller.call(binding, arguments)
                failed = result.code != Code.OK
                yield Diagnosis(spec.name, "error" if failed else "ok", result.text[:_MAX_CAUSE])
        except SchemaError as error:
            yield Diagnosis(spec.name, "error", f"its schema is not valid: {error.message[:_MAX_CAUSE]}")
        except ToolgroveError as error:
            yield Diagnosis(spec.name, "error", redact(one_line(error), plan.secrets()))

    async def listed(binding: Binding, caller: Caller) -> list[Diagnosis]:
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
