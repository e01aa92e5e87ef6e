"""LangChain's tools as actions. Only code that holds such a tool imports this module, and so LangChain."""

import copy
import dis
import inspect
import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, get_args

import pydantic
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, BaseToolkit, InjectedToolCallId, StructuredTool, Tool, ToolException, base
from langchain_core.utils.pydantic import get_fields, model_json_schema

from engine.core.errors import InputError, ToolgroveError, one_line, private_name
from engine.core.literals import Json
from engine.core.terminal import note
from engine.core.tools import FINISH, Code, Effect, Observation, ToolSpec
from engine.tools.function import Function, effect_of, invoke, observed
from engine.tools.input_schema import parameters_of
from engine.tools.listing import Names
from engine.tools.tool import Action
from engine.tools.toolset import made

_is_injected = private_name(base, "_is_injected_arg_type")
_note_once = cache(note)


def functions_in(tool: BaseTool) -> list[Callable[..., Any]]:
    """The user's functions that the tool was made from."""
    names = ("func", "coroutine", "handle_tool_error", "handle_validation_error")
    return [value for name in names if callable(value := getattr(tool, name, None))]


def parts_of(objects: list[Any], classes: list[type], own: list[Any]) -> Iterator[Any]:
    """What a module need not offer beside these objects and classes of its own, since they offer it already.

    That includes a function with the name of a tool, which the tool most likely calls, and a toolkit whose tools the
    module has taken out, perhaps to leave some behind.
    """
    tools = [item for item in objects if isinstance(item, BaseTool)]
    named = {tool.name: tool for tool in tools}
    unused = [kind for kind in classes if not any(isinstance(item, kind) for item in objects)]
    kits = [item for item in objects if isinstance(item, BaseToolkit)]
    for kit in (*kits, *(kind for kind in unused if issubclass(kind, BaseToolkit))):
        packed = made([kit])
        yield from [kit] if any(named.get(tool.name, tool) is not tool for tool in packed) else packed
        tools += packed
    yield from (kind for item in (*kits, *tools) for kind in type(item).__mro__)
    for tool in tools:
        for function in functions_in(tool):
            yield from (function, inspect.unwrap(function), getattr(function, "__self__", None))
        yield from (item for item in own if inspect.isroutine(item) and item.__name__ == tool.name)


class LangChainAction(Action):
    """It is irreversible unless the tool or its function is marked, or it came from an MCP tool that only reads."""

    def __init__(self, tool: BaseTool) -> None:
        self.tool = tool
        method = _method_of(tool)
        reads = (tool.metadata or {}).get("readOnlyHint") is True
        effect = effect_of(tool) or effect_of(method) or (Effect.READ if reads else Effect.IRREVERSIBLE)
        plain = tool.name.isidentifier() and tool.name != FINISH
        super().__init__(tool.name if plain else Names().claim(tool.name), method, effect)

    @cached_property
    def function(self) -> Function:
        try:
            return _Invoker(self.tool, self.name, self.effect)
        except ToolgroveError:
            raise
        except Exception as error:
            raise InputError(f"tool {self.name}: {one_line(error).removeprefix('ValueError: ')}") from None


class _Invoker(Function):
    """Calls the tool through LangChain, so that its validators, handlers and callbacks apply."""

    def __init__(self, tool: BaseTool, name: str, effect: Effect) -> None:
        self._tool = tool
        self._async = _is_async(tool)
        self._model: Any = None
        injected: Json = {}
        if isinstance(tool.args_schema, dict):
            schema = tool.args_schema
        elif isinstance(tool, Tool) and tool.args_schema is None:
            schema = {"properties": tool.args, "required": list(tool.args)}
        else:
            self._model = tool.args_schema or base.create_schema_from_function(name, _method_of(tool))
            hints = base.get_all_basemodel_annotations(self._model)
            injected = {key: hint for key, hint in hints.items() if _is_injected(hint) or _is_config(hint)}
            schema = _schema_without(self._model, injected)
        self._hidden = {each for key in injected for each in (key, get_fields(self._model)[key].alias)}
        self._ids = [key for key, hint in injected.items() if _is_injected(hint, InjectedToolCallId)]
        self._lacking = ", ".join(
            key
            for key, hint in injected.items()
            if key not in self._ids and not _is_config(hint) and _is_required(get_fields(self._model)[key])
        )
        self.spec = ToolSpec(name, inspect.cleandoc(tool.description).strip(), parameters_of(schema), effect)
        offered = self.spec.parameters["properties"]
        # These are in the function's signature, and need not be in its schema.
        self._hidden |= set(getattr(tool, "_injected_args_keys", ())).difference(offered)
        if "config" in offered and isinstance(tool, StructuredTool):
            raise ValueError("LangChain never passes on an argument named config; give it another name")
        if self._lacking:
            _note_once(f"Every call of {name} will fail, since nothing injects {self._lacking}. Give it a default.")

    async def call(self, arguments: Json) -> Observation:
        """The arguments are checked first, since an error from inside the tool may come after it has written."""
        call_id = uuid.uuid4().hex
        if self._lacking:
            return Observation.failure(f"The tool cannot run, since nothing injects {self._lacking}.", Code.BAD_INPUT)
        if problem := await invoke(self._problem, {"arguments": arguments, "call_id": call_id}):
            return Observation.failure(f"Invalid arguments: {problem}", Code.BAD_INPUT)
        # With an id, LangChain turns the result into text. Without one, it gives a handled error as a result.
        tool = self._tool
        needs_id = self._ids or "tool_call_id" in self._hidden or tool.handle_tool_error or tool.handle_validation_error
        call = {"type": "tool_call", "name": tool.name, "args": arguments, "id": call_id if needs_id else None}
        return await observed(self._run_async if self._async else self._run, {"call": copy.deepcopy(call)})

    def _problem(self, arguments: Json, call_id: str) -> str:
        if hidden := self._hidden & arguments.keys():
            return f"unknown parameter {min(hidden)}"
        try:
            if self._model and self._tool.args_schema:
                check = getattr(self._model, "model_validate", None) or self._model.parse_obj
                check(copy.deepcopy(arguments) | dict.fromkeys(self._ids, call_id))
        except Exception as error:
            handler: Any = self._tool.handle_validation_error
            with suppress(Exception):
                handler = str(handler(error)) if callable(handler) else handler
            return handler if handler and isinstance(handler, str) else one_line(error)
        return ""

    def _run(self, call: Any) -> Any:
        return _result(self._tool.invoke(call))

    async def _run_async(self, call: Any) -> Any:
        return _result(await self._tool.ainvoke(call))


def _method_of(tool: BaseTool) -> Callable[..., Any]:
    given = tool.func or tool.coroutine if isinstance(tool, StructuredTool | Tool) else None
    return given or (tool._arun if _is_async(tool) else tool._run)


def _is_config(hint: Any) -> bool:
    return RunnableConfig in (hint, *get_args(hint))


def _is_async(tool: BaseTool) -> bool:
    """Whether it has no other way to run. A subclass must have a `_run`, which then only raises, or is empty."""
    if isinstance(tool, StructuredTool | Tool):
        return tool.func is None and tool.coroutine is not None
    if type(tool)._arun is BaseTool._arun:
        return False
    steps = list(dis.get_instructions(inspect.unwrap(type(tool)._run)))
    empty = all(step.argval is None for step in steps if step.opname.startswith(("LOAD_", "RETURN_")))
    return empty or not any(step.opname.startswith("RETURN_") for step in steps)


def _schema_without(model: Any, hidden: Json) -> Json:
    """LangChain's own schema for a model loses the fields' aliases and examples. A hidden type may have no schema."""
    if hidden and issubclass(model, pydantic.BaseModel):
        untyped: Json = dict.fromkeys(hidden, (Any, None))
        model = pydantic.create_model(model.__name__, __base__=model, **untyped)
    schema = {key: value for key, value in model_json_schema(model).items() if key != "description"}
    names = {get_fields(model)[key].alias or key for key in hidden}
    if names:
        schema["properties"] = {key: value for key, value in schema["properties"].items() if key not in names}
        schema["required"] = [key for key in schema.get("required", ()) if key not in names]
    return schema


def _is_required(field: Any) -> bool:
    return field.is_required() if hasattr(field, "is_required") else bool(field.required)


def _result(output: Any) -> Any:
    """An artifact is by LangChain's definition not for the model."""
    if not isinstance(output, ToolMessage):
        return _shown(output)
    content = _shown(output.content)
    if output.status == "error":
        raise ToolException(content)
    with suppress(ValueError, RecursionError):
        return json.loads(content) if isinstance(content, str) and content.startswith(("{", "[")) else content
    return content


def _shown(content: Any) -> Any:
    """A list of content blocks is its text, with images and files named."""
    texts = [_text(block) for block in content] if isinstance(content, list) else []
    return "\n".join(filter(None, texts)) if texts and None not in texts else content


def _text(block: Any) -> str | None:
    match block:
        case {"type": "text", "text": str(text), **rest} if rest.keys() <= {"id", "index"}:
            return text
        case {"type": "image" | "audio" | "video" | "file" as kind} if "base64" in block or "source_type" in block:
            labels = [str(block[key]) for key in ("filename", "url", "mime_type") if block.get(key)]
            return f"({kind}: {', '.join(labels)})\n{block.get('text', '')}".strip()
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return f"(image: {url.partition(';base64,')[0].removeprefix('data:')})"
    return None
