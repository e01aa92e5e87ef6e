"""One Python function as a tool. The schema comes from the type hints, and the descriptions from the docstring."""

import asyncio
import inspect
import threading
import typing
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import docstring_parser
import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from engine.core.errors import InputError, one_line
from engine.core.literals import dump
from engine.core.tools import FINISH, Code, Effect, Observation, ToolSpec
from engine.tools.marks import effect_of


class _Untitled(GenerateJsonSchema):
    """Titles repeat the names, and cost prompt tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Function:
    """The name and the effect default to the function's own."""

    def __init__(self, function: Callable[..., Any], name: str | None = None, effect: Effect | None = None) -> None:
        self._function = function
        name = name or getattr(function, "__name__", "")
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
        effect = effect or effect_of(function) or Effect.IRREVERSIBLE
        self.spec = ToolSpec(name, (docstring.description or "").strip(), parameters, effect)

    def keywords(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as their hinted types. Raises `pydantic.ValidationError`."""
        values = self._arguments.model_validate(arguments)
        fields = self._arguments.model_fields
        return (values.model_extra or {}) | {field.alias or key: getattr(values, key) for key, field in fields.items()}

    async def call(self, arguments: dict[str, Any]) -> Observation:
        try:
            keywords = self.keywords(arguments)
        except pydantic.ValidationError as error:
            return Observation.failure(f"Invalid arguments: {one_line(error)}", Code.BAD_INPUT)
        try:
            result = await invoke(self._function, keywords)
            response = pydantic_core.to_jsonable_python(result, fallback=str, inf_nan_mode="strings")
        except (Exception, SystemExit) as error:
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
