"""`Tool` offers actions and observations as ToolFuse's class does, and can be made from any function or object."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from types import FunctionType
from typing import Any

from pydantic import ValidationError

from engine.core.errors import one_line
from engine.core.tools import Effect
from engine.tools.function import Function, effect_of

_FOR_SCORING = "read_state"


class Action:
    """One function of a tool. Calling it directly checks nothing."""

    def __init__(self, name: str, method: Callable[..., Any], effect: Effect) -> None:
        self.name = name
        self.method = method
        self.effect = effect

    @cached_property
    def function(self) -> Function:
        return Function(self.method, self.name, self.effect)

    @property
    def description(self) -> str:
        return self.function.spec.description

    @property
    def schema(self) -> dict[str, Any]:
        return {key: copy.deepcopy(value) for key, value in self.function.spec.schema().items() if value}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.method(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "function"}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}: {self.effect}>"


class Observation(Action):
    """An action that only reads."""


def as_action(method: Callable[..., Any], name: str | None = None, effect: Effect | None = None) -> Action:
    """What declares no effect is irreversible."""
    effect = effect or effect_of(method) or Effect.IRREVERSIBLE
    return (Observation if effect == Effect.READ else Action)(name or getattr(method, "__name__", ""), method, effect)


def adopted(action: Any, *, reads: bool) -> Action:
    """An entry of a tool's `actions()` or `observations()`, whether the tool is ours or ToolFuse's."""
    if isinstance(action, Action):
        return action
    return as_action(action.method, action.name, Effect.READ if reads else None)


def all_actions(tool: Any) -> list[Action]:
    """The actions, then the observations. A name that is listed again keeps its first meaning."""
    found: dict[str, Action] = {}
    for reads, listed in ((False, tool.actions()), (True, tool.observations())):
        for action in listed:
            found.setdefault(action.name, adopted(action, reads=reads))
    return list(found.values())


def members(kind: type) -> dict[str, Any]:
    """A class's attributes as they were defined, base classes first. No property is evaluated."""
    return {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}


class Tool:
    """Subclass it, and mark methods with `@action` or `@observation`. `wraps` adds those of another tool."""

    wraps: "Tool | None" = None

    def __init__(self, wraps: "Tool | None" = None) -> None:
        self.wraps = wraps

    @cached_property
    def _offered(self) -> dict[str, Action]:
        marked = [name for name, value in members(self.__class__).items() if effect_of(value)]
        return {name: as_action(getattr(self, name), name) for name in marked}

    def _all(self) -> dict[str, Action]:
        wrapped = all_actions(self.wraps) if self.wraps else []
        return self._offered | {action.name: action for action in wrapped if action.name not in self._offered}

    def actions(self) -> list[Action]:
        return [action for action in self._all().values() if not isinstance(action, Observation)]

    def observations(self) -> list[Observation]:
        return [action for action in self._all().values() if isinstance(action, Observation)]

    def find_action(self, name: str) -> Action | None:
        """An action or an observation."""
        return self._all().get(name)

    def json_schema(self, actions_only: bool = False, exclude_names: Collection[str] = ()) -> list[dict[str, Any]]:
        listed = self.actions() if actions_only else all_actions(self)
        return [action.schema for action in listed if action.name not in exclude_names]

    def use(self, action: Action, /, *args: Any, **kwargs: Any) -> Any:
        """Check the arguments, and call. Raises ValueError if they do not fit. Await the result of an `async` one."""
        try:
            signature = inspect.signature(action.method)
            given = signature.bind(*args, **kwargs).arguments
            named = {n: v for n, v in given.items() if signature.parameters[n].kind != inspect.Parameter.VAR_KEYWORD}
            keywords = adopted(action, reads=False).function.keywords(kwargs | named)
        except (TypeError, ValidationError) as error:
            raise ValueError(f"{action.name}: {one_line(error).removeprefix('TypeError: ')}") from None
        return action(**keywords)

    def observe(self, observation: Action, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(observation, Observation):
            raise ValueError(f"{observation.name} is an action; call it with `use`")
        return Tool.use(self, observation, *args, **kwargs)

    def add_action(self, method: Callable[..., Any]) -> None:
        """It is irreversible unless it is marked."""
        action = as_action(method)
        self._offered[action.name] = action

    def add_observation(self, method: Callable[..., Any]) -> None:
        action = as_action(method, effect=Effect.READ)
        self._offered[action.name] = action

    def add_actions(self, methods: Iterable[Callable[..., Any]]) -> None:
        for method in methods:
            self.add_action(method)

    def add_observations(self, methods: Iterable[Callable[..., Any]]) -> None:
        for method in methods:
            self.add_observation(method)

    def merge(self, other: "Tool") -> None:
        """Take over another tool's functions. A name that is here already keeps its meaning."""
        for action in all_actions(other):
            self._offered.setdefault(action.name, action)

    def context(self) -> str | None:
        return self.__doc__

    def close(self) -> None:
        """Release what the tool holds. A run calls it on each copy that it made."""

    @classmethod
    def type(cls) -> str:
        return cls.__name__


class MultiTool(Tool):
    """Several tools as one. Of two functions with one name, the earlier wins."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.tools = list(tools)
        for tool in self.tools:
            self.merge(tool)

    def close(self) -> None:
        for tool in self.tools:
            close_tool(tool)


def close_tool(tool: Any) -> Any:
    """A `close` that the tool offers to the model is not called. The result of an `async` one is to be awaited."""
    return None if any(action.name == "close" for action in all_actions(tool)) else tool.close()


def tool(source: Any) -> Any:
    """A class or a function gives a `Tool` class, and any other object a `Tool`."""
    if inspect.isclass(source):
        return tool_from_cls(source)
    return tool_from_function(source) if inspect.isroutine(source) else tool_from_object(source)


def tool_from_cls(cls: type) -> type[Tool]:
    """A subclass that offers the public methods."""
    if issubclass(cls, Tool):
        return cls
    offered = cached_property(lambda self: _public_methods(self, cls))
    return type(f"{cls.__name__}Tool", (cls, Tool), {"_offered": offered, **_origin(cls)})


class _OneFunction(Tool):
    function: Callable[..., Any]

    def __init__(self) -> None:
        self.add_action(self.function)


def tool_from_function(function: Callable[..., Any]) -> type[Tool]:
    facts = {"function": staticmethod(function), **_origin(function)}
    return type(f"{function.__name__}_tool", (_OneFunction,), facts)


def function_of(source: Any) -> Callable[..., Any] | None:
    """The function that `tool` made a class of. Its state is the function's, which a new object would not renew."""
    return source.function if inspect.isclass(source) and issubclass(source, _OneFunction) else None


def tool_from_object(source: Any) -> Tool:
    """Offers the public methods, which act on `source` itself."""
    if isinstance(source, Tool):
        return source
    made = Tool()
    made._offered.update(_public_methods(source, type(source)))
    return made


def _public_methods(source: Any, kind: type) -> dict[str, Action]:
    method = FunctionType | staticmethod | classmethod
    names = [name for name, value in members(kind).items() if isinstance(value, method) and not name.startswith("_")]
    return {name: as_action(getattr(source, name), name) for name in names if name != _FOR_SCORING}


def _origin(source: Any) -> dict[str, Any]:
    return {"__module__": source.__module__, "__doc__": source.__doc__}
