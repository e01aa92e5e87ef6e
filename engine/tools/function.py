"""One Python function as a tool. The schema comes from the type hints, and the descriptions from the docstring."""

import inspect
import json
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import docstring_parser
import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from engine.core.errors import InputError, one_line
from engine.core.literals import dump
from engine.core.tools import FINISH, Code, Effect, Observation, ToolSpec
from engine.tools.invoking import invoke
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
        try:
            self._arguments, description, parameters = _describe(_Signature.of(function))
        except Exception as error:
            raise InputError(f"tool {name}: its signature has no JSON schema: {one_line(error)}") from None
        self.spec = ToolSpec(name, description, parameters, effect or effect_of(function) or Effect.IRREVERSIBLE)

    def keywords(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as their hinted types. Raises `pydantic.ValidationError`."""
        values = self._arguments.model_validate(arguments)
        fields = self._arguments.model_fields
        return (values.model_extra or {}) | {info.alias or key: getattr(values, key) for key, info in fields.items()}

    async def call(self, arguments: dict[str, Any]) -> Observation:
        try:
            keywords = self.keywords(arguments)
        except pydantic.ValidationError as error:
            return Observation.failure(f"Invalid arguments: {one_line(error)}", Code.BAD_INPUT)
        try:
            result = await invoke(self._function, keywords)
            response = json.loads(
                pydantic_core.to_json(result, fallback=_as_data, inf_nan_mode="strings"), parse_constant=str
            )
        except Exception as error:
            return Observation.failure(one_line(error), Code.TOOL_ERROR)
        return Observation(dump({"error": "", "response": response}))


def _as_data(value: Any) -> Any:
    """The numbers and arrays of NumPy, torch and pandas are data. Any other object is shown as its text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


@dataclass(frozen=True, slots=True)
class _Signature:
    """Equal for the fresh copies of one function, which then share a schema: making one takes a millisecond."""

    doc: str
    text: str
    classes: tuple[int, ...]
    parameters: tuple[inspect.Parameter, ...] = field(compare=False)

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "_Signature":
        hints = typing.get_type_hints(function, include_extras=True)
        listed = inspect.signature(function).parameters.values()
        parameters = tuple(parameter.replace(annotation=hints.get(parameter.name, Any)) for parameter in listed)
        classes = tuple(id(kind) for parameter in parameters for kind in _classes_in(parameter.annotation))
        return cls(inspect.getdoc(function) or "", repr(parameters), classes, parameters)


def _classes_in(hint: Any) -> list[type]:
    return [hint] if isinstance(hint, type) else [kind for part in typing.get_args(hint) for kind in _classes_in(part)]


@lru_cache(maxsize=1024)
def _describe(signature: _Signature) -> tuple[type[pydantic.BaseModel], str, dict[str, Any]]:
    """The model of the arguments, the description, and the JSON Schema of the parameters."""
    model = _arguments_model(signature.parameters)
    schema = model.model_json_schema(schema_generator=_Untitled)
    docstring = docstring_parser.parse(signature.doc)
    for parameter in docstring.params:
        if parameter.arg_name in schema["properties"] and parameter.description:
            schema["properties"][parameter.arg_name].setdefault("description", parameter.description)
    parameters = {"type": "object", "properties": schema["properties"], "required": schema.get("required", [])}
    parameters |= {key: schema[key] for key in ("additionalProperties", "$defs") if key in schema}
    return model, (docstring.description or "").strip(), parameters


def _arguments_model(parameters: Iterable[inspect.Parameter]) -> type[pydantic.BaseModel]:
    """Fields go by alias, so that a parameter may be called `schema`, `json` or `_private`."""
    fields: dict[str, Any] = {}
    config = pydantic.ConfigDict()
    for index, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_KEYWORD:
            config["extra"] = "allow"
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"{parameter.name} cannot be passed by name")
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            hint = typing.Annotated[parameter.annotation, pydantic.Field(alias=parameter.name)]  # type: ignore[name-defined]
            fields[f"field_{index}"] = hint, ... if parameter.default is parameter.empty else parameter.default
    return pydantic.create_model("Arguments", __config__=config, **fields)
