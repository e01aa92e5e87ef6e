"""Python functions as tools. The schema comes from the type hints, and the descriptions from the docstring."""

import asyncio
import inspect
import threading
import typing
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from types import ModuleType
from typing import Any

import docstring_parser
import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from engine.core.errors import InputError, one_line
from engine.core.literals import dump
from engine.core.tools import FINISH, Code, Observation, ToolSpec
from engine.tools.loading import Reference

SOURCE = "python"


class _Untitled(GenerateJsonSchema):
    """Titles repeat the names, and cost prompt tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        name = getattr(function, "__name__", "")
        if not name.isidentifier() or name == FINISH:
            raise InputError(f"{name or function!r} cannot be the name of a tool")
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        try:
            self._arguments = _arguments_model(function)
            schema = self._arguments.model_json_schema(schema_generator=_Untitled)
        except Exception as error:
            raise InputError(f"tool {name}: its signature has no JSON schema: {one_line(error)}") from None
        for parameter in docstring.params:
            if parameter.arg_name in schema["properties"] and parameter.description:
                schema["properties"][parameter.arg_name].setdefault("description", parameter.description)
        parameters = {
            "type": "object",
            "properties": schema["properties"],
            "required": schema.get("required", []),
        }
        parameters |= {key: schema[key] for key in ("additionalProperties", "$defs") if key in schema}
        self.spec = ToolSpec(name, (docstring.description or "").strip(), parameters)

    async def call(self, arguments: dict[str, Any]) -> Observation:
        try:
            values = self._arguments.model_validate(arguments)
        except pydantic.ValidationError as error:
            return Observation.failure(f"Invalid arguments: {one_line(error)}", Code.BAD_INPUT)
        fields = self._arguments.model_fields
        keywords = {field.alias or key: getattr(values, key) for key, field in fields.items()}
        try:
            result = await invoke(self._function, (values.model_extra or {}) | keywords)
            response = pydantic_core.to_jsonable_python(result, fallback=str, inf_nan_mode="strings")
        except Exception as error:
            return Observation.failure(one_line(error), Code.TOOL_ERROR)
        return Observation(dump({"error": "", "response": response}))


def _arguments_model(function: Callable[..., Any]) -> type[pydantic.BaseModel]:
    """Fields go by alias, so that a parameter may be called `schema`, `json` or `_private`."""
    hints = typing.get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    config = pydantic.ConfigDict()
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            config["extra"] = "allow"
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"{parameter.name} cannot be passed by name")
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            hint = typing.Annotated[hints.get(parameter.name, Any), pydantic.Field(alias=parameter.name)]  # type: ignore[valid-type]
            fields[f"field_{index}"] = (
                hint,
                ... if parameter.default is parameter.empty else parameter.default,
            )
    return pydantic.create_model("Arguments", __config__=config, **fields)


async def invoke(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """Run a plain function on a thread of its own: one that hangs then holds up neither a pool nor the exit."""
    if inspect.iscoroutinefunction(function):
        return await function(**keywords)
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(**keywords))
        except (SystemExit, StopIteration) as error:
            future.set_exception(RuntimeError(one_line(error)))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result


class PythonTools:
    """The address of a tool is its name. A module offers its `__all__`, or else its public functions."""

    def __init__(self, sources: Iterable[Reference | Callable[..., Any]]) -> None:
        self.functions: dict[str, Function] = {}
        for source in sources:
            for function in map(Function, _functions_of(source)):
                if self.functions.setdefault(function.spec.name, function) is not function:
                    raise InputError(f"--tools: two tools are named {function.spec.name}")

    async def call(self, address: tuple[str, ...], arguments: dict[str, Any], timeout: float) -> Observation:
        async with asyncio.timeout(timeout):
            return await self.functions[address[0]].call(arguments)


def _functions_of(source: Reference | Callable[..., Any]) -> list[Callable[..., Any]]:
    if not isinstance(source, Reference):
        return [source]
    value = source.load()
    if isinstance(value, ModuleType):
        own = [n for n, item in vars(value).items() if getattr(item, "__module__", None) == value.__name__]
        names = getattr(value, "__all__", [name for name in own if not name.startswith("_")])
        functions = [getattr(value, name) for name in names if inspect.isroutine(getattr(value, name, None))]
    else:
        functions = list(value) if isinstance(value, list | tuple) else [value]
    if not functions or not all(map(inspect.isroutine, functions)):
        raise InputError(f"{source.location}: expected functions to use as tools")
    return functions
