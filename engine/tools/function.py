"""One Python function as a tool. Its hints give the schema, its docstring the description, and a mark the effect.

It runs away from the searches' event loop, so that a call that hangs holds up no other search.
"""

import asyncio
import inspect
import json
import threading
import typing
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar, overload

import docstring_parser
import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from engine.core.errors import InputError, one_line
from engine.core.literals import dump
from engine.core.tools import FINISH, Code, Effect, Observation, ToolSpec

F = TypeVar("F", bound=Callable[..., Any])


class _ToolLoop:
    """One loop for all `async` tools, since what they keep between calls, such as a client, is tied to a loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def run(self, work: Awaitable[Any]) -> Any:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, daemon=True).start()
        result, error = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_outcome(work), self._loop))
        if error:
            raise error
        return result


async def _outcome(work: Awaitable[Any]) -> tuple[Any, Exception | None]:
    """An exit would stop the loop, and a cancellation from inside the tool would pass for the caller's own."""
    try:
        return await work, None
    except (SystemExit, asyncio.CancelledError) as error:
        return None, RuntimeError(one_line(error))


_TOOL_LOOP = _ToolLoop()


async def invoke(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """A plain function runs on a thread of its own: one that hangs then holds up neither a pool nor the exit."""
    result = function(**keywords) if inspect.iscoroutinefunction(function) else await _on_thread(function, keywords)
    return await _TOOL_LOOP.run(result) if inspect.isawaitable(result) else result


async def _on_thread(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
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
    return await asyncio.wrap_future(future)


def observation(function: F) -> F:
    """Mark a tool that changes nothing. Its calls may run together, be shared and be repeated."""
    return _mark(function, Effect.READ)


@overload
def action(function: F, /) -> F: ...
@overload
def action(*, irreversible: bool = True) -> Callable[[F], F]: ...
def action(function: F | None = None, /, *, irreversible: bool = True) -> F | Callable[[F], F]:
    """Mark a tool that changes something. A search never repeats its calls, and never goes back past one.

    With `irreversible=False` the tool promises to change only its own memory: its object, its closure or its
    module's variables. A search may then fork it, by making it afresh and repeating the earlier calls.
    """
    effect = Effect.IRREVERSIBLE if irreversible else Effect.WRITE
    return (lambda later: _mark(later, effect)) if function is None else _mark(function, effect)


def effect_of(function: object) -> Effect | None:
    """None if it is unmarked. ToolFuse's own `@action` does not say what it changes, so it is irreversible."""
    marks = getattr(getattr(function, "__func__", function), "__dict__", {})
    if "_effect" in marks:
        return marks["_effect"]
    if "_is_action" in marks:
        return Effect.IRREVERSIBLE
    return Effect.READ if "_is_observation" in marks else None


def _mark(function: F, effect: Effect) -> F:
    # ToolFuse's flag too, so that its `Tool` finds the method.
    flag = "_is_observation" if effect == Effect.READ else "_is_action"
    vars(getattr(function, "__func__", function)).update({"_effect": effect, flag: True})
    return function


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
        return await observed(self._function, keywords)


async def observed(function: Callable[..., Any], keywords: dict[str, Any]) -> Observation:
    """Call the user's function. Its result becomes JSON, and its exception an error that the model sees."""
    try:
        text = pydantic_core.to_json(await invoke(function, keywords), fallback=_as_data, inf_nan_mode="strings")
    except Exception as error:
        return Observation.failure(one_line(error), Code.TOOL_ERROR)
    return Observation(dump({"error": "", "response": json.loads(text, parse_constant=str)}))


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
