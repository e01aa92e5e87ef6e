"""The environment of a multi-turn case: BFCL's own classes, as tools that a search can fork.

Calls go to a method by its name, and no text of a model's is evaluated.
"""

import ast
import builtins
import copy
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from types import CodeType, SimpleNamespace
from typing import Any

from engine.core.literals import Json
from engine.tools.function import action, observation
from engine.tools.tool import Tool

#: Each class, with the stem of its module and of its file of schemas.
CLASSES = {
    "GorillaFileSystem": "gorilla_file_system",
    "MathAPI": "math_api",
    "MessageAPI": "message_api",
    "TwitterAPI": "posting_api",
    "TicketAPI": "ticket_api",
    "TradingBot": "trading_bot",
    "TravelAPI": "travel_booking",
    "VehicleControlAPI": "vehicle_control",
}
FILLER = "long_context"
_READ_PREFIXES = ("get_", "list_", "search_", "view_", "display", "estimate_", "find", "check_", "compute_", "filter_")
_READS = {"pwd", "ls", "cat", "wc", "sort", "grep", "du", "tail", "diff", "retrieve_invoice"}
#: These look like reads, but draw a random number or fill a cache that later calls depend on.
_HIDDEN_WRITES = {"get_outside_temperature_from_google", "get_current_speed", "get_flight_cost"}


class World(Tool):
    """`sources` has the text of each module. They are run anew, since instances would else share their tables."""

    def __init__(self, sources: Mapping[str, str], setup: Json) -> None:
        super().__init__()
        self._objects: dict[str, Any] = {}
        self._methods: dict[str, Callable[..., Any]] = {}
        for name in setup["involved_classes"]:
            made = self._objects[name] = getattr(_module(sources, CLASSES[name]), name)()
            if hasattr(made, "_load_scenario"):
                made._load_scenario(copy.deepcopy(setup["initial_config"].get(name, {})), long_context=setup[FILLER])
            for method, bound in inspect.getmembers(made, inspect.ismethod):
                if not method.startswith("_"):
                    self._methods[method] = bound
                    self.add_action(self._offer(method, reads=name == "MathAPI" or _only_reads(method)))

    def _offer(self, name: str, *, reads: bool) -> Callable[..., str]:
        def call(**arguments: Any) -> str:
            return self.call(name, arguments)

        call.__name__ = name
        return observation(call) if reads else action(irreversible=False)(call)

    def call(self, name: str, arguments: Json) -> str:
        """The result as the leaderboard shows and compares it, an error included."""
        try:
            result = self._methods[name](**copy.deepcopy(arguments))
            with suppress(TypeError, ValueError):
                result = json.dumps(result) if isinstance(result, dict) else result
            return str(result)
        except Exception as error:
            return f"Error during execution: {error}"

    def reference_call(self, text: str) -> tuple[str, Json]:
        """The name and the named arguments of a call that is written in Python, with literals alone."""
        call = ast.parse(text.strip(), mode="eval").body
        if not isinstance(call, ast.Call):
            raise ValueError(f"{text} is no call")
        name = ast.unparse(call.func)
        arguments = dict(
            zip(inspect.signature(self._methods[name]).parameters, map(ast.literal_eval, call.args), strict=False)
        )
        return name, arguments | {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}

    def read_state(self) -> Json:
        """Every public attribute of each object, as plain data."""
        return _plain(self._objects, ())


def _only_reads(name: str) -> bool:
    return (name in _READS or name.startswith(_READ_PREFIXES)) and name not in _HIDDEN_WRITES


def _plain(value: Any, above: tuple[int, ...]) -> Any:
    """A folder's link to its parent is no part of the state. A folder that was moved into itself ends there."""
    if id(value) in above:
        return "..."
    above = (*above, id(value))
    if isinstance(value, dict):
        return {key: _plain(each, above) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each, above) for each in value]
    if hasattr(value, "__dict__"):
        return {key: _plain(each, above) for key, each in vars(value).items() if key[0] != "_" and key != "parent"}
    return value


def _module(sources: Mapping[str, str], stem: str) -> SimpleNamespace:
    def imported(name: str, *more: Any) -> Any:
        if name.endswith(f".{FILLER}"):
            return _module(sources, FILLER)
        module = builtins.__import__(name, *more)
        # The maths class sets mpmath's precision, so each instance gets a context of its own.
        return SimpleNamespace(mp=(own := module.mp.clone()), log=own.log) if name == "mpmath" else module

    scope = {"__name__": stem, "__builtins__": vars(builtins) | {"__import__": imported}}
    exec(_compiled(sources[stem], stem), scope)
    return SimpleNamespace(**scope)


@cache
def _compiled(text: str, stem: str) -> CodeType:
    return compile(text, f"{stem}.py", "exec")
