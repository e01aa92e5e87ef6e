"""Copy tools together with all that their writes can reach: objects, closures, globals and class attributes.

`copy.deepcopy` shares the last three with the original, and cloudpickle splits a `nonlocal` variable between
the functions that use it. A variable that no write can reach is not copied, nor is any other module's state.
"""

import dis
import inspect
import io
import pickle
import re
import sys
import threading
from abc import ABCMeta
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import cached_property
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_SHARED = (type, ModuleType, CodeType, Enum, cached_property)
_STATELESS = (*_SHARED, str, bytes, int, float, type(None), tuple, frozenset, FunctionType, type(len))
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_OF_THE_TYPE = ("__dict__", "__weakref__", "_abc_impl")
_DESCRIPTIONS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


class Scope:
    """The modules and classes in which some tools' `methods` were written, and the `state` that `writes` reach."""

    def __init__(self, methods: Sequence[Callable[..., Any]], writes: Sequence[Callable[..., Any]]) -> None:
        homes = [getattr(inspect.unwrap(method), "__globals__", {}) for method in methods]
        self.homes = set(map(id, homes))
        modules = {home.get("__name__") for home in homes}
        self.classes = {
            kind
            for method in filter(inspect.ismethod, writes)
            for kind in type(method.__self__).__mro__
            if kind.__module__ in modules and type(kind) in (type, ABCMeta) and "__slots__" not in vars(kind)
        }
        # A write may call any method of its class that is not a tool itself.
        others = {getattr(method, "__func__", None) for method in methods if method not in writes}
        members = [value for kind in self.classes for value in _members(kind).values()]
        members = [value for value in members if not (isinstance(value, FunctionType) and value in others)]
        self.state = self._state_of([writes, members]) | {id(kind): kind for kind in self.classes}

    def touches(self, value: Any) -> bool:
        """Whether `value` holds anything that a write can change."""
        return not self.state.keys().isdisjoint(self._state_of(value))

    def _state_of(self, value: Any) -> dict[object, Any]:
        survey = _Survey(self)
        survey.dump(value)
        return survey.state


class Snapshot:
    """Raises what pickle raises for a thing that cannot be copied, such as a socket."""

    def __init__(self, value: Any, scope: Scope) -> None:
        writer = _Writer(scope)
        writer.dump(value)
        self._data, self._shared = writer.buffer.getvalue(), writer.shared

    def copy(self) -> Any:
        return _Reader(self._data, self._shared).load()


class _Writer(pickle.Pickler):
    def __init__(self, scope: Scope) -> None:
        self.buffer = io.BytesIO()
        super().__init__(self.buffer, pickle.HIGHEST_PROTOCOL)
        self.shared: list[Any] = []
        self._scope = scope
        self._kept: dict[int, Any] = {}
        #: Each stands for one module's globals, and is filled as the module's functions are read back.
        self._namespaces: dict[int, dict[str, Any]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, FunctionType):
            shared = not value.__closure__ and id(value.__globals__) not in self._scope.homes
        elif isinstance(value, type):
            shared = value not in self._scope.classes
        else:
            shared = isinstance(value, _SHARED) or id(value) in self._kept
        if shared:
            self.shared.append(value)
        return len(self.shared) - 1 if shared else None

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        if isinstance(value, staticmethod | classmethod):
            return type(value), (value.__func__,)
        if isinstance(value, property):
            return property, (value.fget, value.fset, value.fdel)
        if isinstance(value, CellType):
            return (CellType, ()) if value == CellType() else (CellType, (), [value.cell_contents], None, None, _fill)
        if isinstance(value, type):
            facts = {name: item for name, item in vars(value).items() if name not in _OF_THE_TYPE}
            self._kept |= {id(item): item for name, item in facts.items() if name not in _members(value)}
            return _new_class, (type(value), value.__name__, value.__bases__), facts, None, None, _describe
        return self._reduce_function(value) if isinstance(value, FunctionType) else NotImplemented

    def _reduce_function(self, function: FunctionType) -> Any:
        home, used = function.__globals__, {}
        namespace: Any = sys.modules.get(home.get("__name__", ""))
        if id(home) in self._scope.homes or getattr(namespace, "__dict__", None) is not home:
            namespace = self._namespaces.setdefault(id(home), {})
            hinted = re.findall(r"\w+", str([h for h in function.__annotations__.values() if isinstance(h, str)]))
            used = {name: home[name] for name in (*hinted, *_globals_named(function.__code__)) if name in home}
        self._see(function, used)
        self._kept[id(function.__annotations__)] = function.__annotations__
        facts = {name: getattr(function, name) for name in (*_DESCRIPTIONS, "__annotations__")} | vars(function)
        start = function.__code__, namespace, home.get("__name__"), home.get("__package__"), function.__closure__
        return _new_function, start, (used, facts), None, None, _fill_function

    def _see(self, function: FunctionType, used: dict[str, Any]) -> None:
        for variable in (*used.values(), *(function.__closure__ or ())):
            if not (isinstance(variable, _STATELESS) or id(variable) in self._kept or self._scope.touches(variable)):
                self._kept[id(variable)] = variable


class _Survey(_Writer):
    """Notes each changeable thing by its identity. It stops at a class, and passes over what cannot be copied."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.state: dict[object, Any] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, type):
            self.state |= {id(value): value} if value in self._scope.classes else {}
            return 0
        if not isinstance(value, _STATELESS):
            self.state[id(value)] = value
        return super().persistent_id(value)

    def reducer_override(self, value: Any) -> Any:
        if (reduced := super().reducer_override(value)) is not NotImplemented:
            return reduced
        try:
            reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:
            return tuple, ()
        return NotImplemented if isinstance(reduced, str) else (tuple, (), list(map(_listed, reduced[1:5])))

    def _see(self, function: FunctionType, used: dict[str, Any]) -> None:
        variables = [name for name, value in used.items() if not (callable(value) or isinstance(value, ModuleType))]
        self.state |= {(id(function.__globals__), name): None for name in variables}


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, shared: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._shared = shared

    def persistent_load(self, place: int) -> Any:
        return self._shared[place]


def _listed(part: Any) -> Any:
    return list(part) if isinstance(part, Iterator) else part


def _members(kind: type) -> dict[str, Any]:
    """Its methods and attributes, less what Python and libraries note on a class."""
    own = vars(kind).items()
    return {name: item for name, item in own if isinstance(item, FunctionType) or not name.startswith(("__", "_abc_"))}


def _globals_named(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "_NAME")))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_named(constant)


def _fill(cell: CellType, contents: list[Any]) -> None:
    cell.cell_contents = contents[0]


def _new_class(metaclass: type, name: str, bases: tuple[type, ...]) -> type:
    return metaclass(name, bases, {})


def _describe(thing: object, facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        setattr(thing, name, value)


def _new_function(code: CodeType, namespace: Any, module: str, package: str, closure: Any) -> FunctionType:
    if isinstance(namespace, ModuleType):
        return FunctionType(code, vars(namespace), closure=closure)
    namespace |= {"__name__": module, "__package__": package, "__builtins__": __builtins__}
    return FunctionType(code, namespace, closure=closure)


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    function.__globals__.update(state[0])
    _describe(function, state[1])
