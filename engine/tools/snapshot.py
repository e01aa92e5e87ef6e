"""Copy Python objects together with the state that their functions keep in closures and globals.

`copy.deepcopy` shares both with the original, and cloudpickle splits a `nonlocal` variable between the
functions that use it. Classes and modules are not copied, so neither is what a method keeps outside its object.
"""

import dis
import inspect
import io
import pickle
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_SHARED = (type, ModuleType, CodeType, Enum)
_STATELESS = (*_SHARED, str, bytes, int, float, type(None), tuple, frozenset, FunctionType, type(len))
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_DESCRIPTIONS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


class Snapshot:
    """The globals that are copied are those of the modules in which `functions` were written.

    Raises what pickle raises for a thing that cannot be copied, such as a socket.
    """

    def __init__(self, value: Any, functions: Iterable[Callable[..., Any]]) -> None:
        writer = _Writer(functions)
        writer.dump(value)
        self._data, self._shared = writer.buffer.getvalue(), writer.shared

    def copy(self) -> Any:
        return _Reader(self._data, self._shared).load()


def state_of(value: Any, functions: Iterable[Callable[..., Any]]) -> dict[object, Any]:
    """The changeable things that a snapshot would hold, by their identity."""
    writer = _Writer(functions, survey=True)
    with suppress(Exception):
        writer.dump(value)
    return writer.state


def keeps_state_outside(method: Callable[..., Any]) -> bool:
    """Whether a bound method names a container or a variable that a snapshot of its object would not hold."""
    if not inspect.ismethod(method) or not isinstance(function := inspect.unwrap(method.__func__), FunctionType):
        return False
    named = [function.__globals__.get(name) for name in _globals_named(function.__code__)]
    named += [value for kind in type(method.__self__).__mro__ for name, value in vars(kind).items() if name[0] != "_"]
    return (
        any(isinstance(value, list | dict | set) for value in named)
        or any(step.opname == "STORE_GLOBAL" for step in dis.get_instructions(function))
        or bool(set(function.__code__.co_freevars) - {"__class__"})
    )


class _Writer(pickle.Pickler):
    def __init__(self, functions: Iterable[Callable[..., Any]], *, survey: bool = False) -> None:
        self.buffer = io.BytesIO()
        super().__init__(self.buffer, pickle.HIGHEST_PROTOCOL)
        self.shared: list[Any] = []
        self.state: dict[object, Any] = {}
        self._survey = survey
        self._hints: dict[int, Any] = {}
        homes = [getattr(inspect.unwrap(function), "__globals__", None) for function in functions]
        # Each stands for one module's globals, and is filled as the module's functions are read back.
        self._namespaces: dict[int, dict[str, Any]] = {id(home): {} for home in homes}

    def persistent_id(self, value: Any) -> int | None:
        if self._survey and not isinstance(value, _STATELESS):
            self.state[id(value)] = value
        foreign = isinstance(value, FunctionType) and not (
            value.__closure__ or id(value.__globals__) in self._namespaces
        )
        if foreign or isinstance(value, _SHARED) or id(value) in self._hints:
            self.shared.append(value)
            return len(self.shared) - 1
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        if isinstance(value, CellType):
            with suppress(ValueError):
                return CellType, (), (value.cell_contents,), None, None, _fill_cell
            return CellType, ()
        return self._reduce_function(value) if isinstance(value, FunctionType) else NotImplemented

    def _reduce_function(self, function: FunctionType) -> Any:
        home, used = function.__globals__, {}
        scope: Any = sys.modules.get(home.get("__name__", ""))
        if id(home) in self._namespaces or getattr(scope, "__dict__", None) is not home:
            scope = self._namespaces.setdefault(id(home), {})
            hinted = re.findall(r"\w+", str(list(function.__annotations__.values())))
            names = ["__name__", "__package__", *hinted, *_globals_named(function.__code__)]
            used = {name: home[name] for name in names if name in home}
            variables = [name for name in names[2:] if name in used and not callable(used[name])]
            self.state |= {(id(home), name): None for name in variables if not isinstance(used[name], ModuleType)}
        facts = {name: getattr(function, name) for name in _DESCRIPTIONS} | vars(function)
        facts["__annotations__"] = self._hints[id(function.__annotations__)] = function.__annotations__
        state = used, facts
        return _new_function, (function.__code__, scope, function.__closure__), state, None, None, _fill_function


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, shared: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._shared = shared

    def persistent_load(self, place: int) -> Any:
        return self._shared[place]


def _globals_named(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "_NAME")))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_named(constant)


def _fill_cell(cell: CellType, contents: tuple[Any]) -> None:
    cell.cell_contents = contents[0]


def _new_function(code: CodeType, scope: Any, closure: tuple[CellType, ...] | None) -> FunctionType:
    namespace = vars(scope) if isinstance(scope, ModuleType) else scope
    namespace.setdefault("__builtins__", __builtins__)
    return FunctionType(code, namespace, closure=closure)


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    used, facts = state
    function.__globals__.update(used)
    for name, value in facts.items():
        setattr(function, name, value)
