"""Compare a reply with the calls that a case expects: exactly first, and then by a judge if there is one."""

import unicodedata
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Sequence
from itertools import takewhile
from typing import Any, Literal

from engine.core.messages import Call
from engine.core.model import Completion
from engine.core.tools import FINISH, ToolSpec
from engine.core.validation import check_arguments
from engine.evaluation.calls.cases import CallCase
from engine.formats.dialects import parse_calls

Outcome = Literal[
    "exact",
    "semantic",
    "malformed",
    "cut",
    "no_call",
    "unwanted_call",
    "invented_tool",
    "wrong_tools",
    "invalid_arguments",
    "wrong_arguments",
    "failed",
    "judge_error",
]
RIGHT: tuple[Outcome, ...] = ("exact", "semantic")
UNDECIDED: tuple[Outcome, ...] = ("failed", "judge_error")
#: Whether the second call would serve the case as well as the first, the expected one.
Equivalent = Callable[[CallCase, Call, Call], Awaitable[bool]]


def made_calls(completion: Completion) -> tuple[Call, ...]:
    """Finish is how a reply makes no call, and a search would run nothing after it."""
    return tuple(takewhile(lambda call: call.name != FINISH, completion.message.calls))


async def match(case: CallCase, completion: Completion, equivalent: Equivalent | None = None) -> Outcome:
    """Only arguments are ever judged: the names and the number of calls must be right, and each call valid."""
    if completion.cut:
        return "cut"
    if _is_malformed(completion, case.tools):
        return "malformed"
    calls, tools = made_calls(completion), {tool.name: tool for tool in case.tools}
    if any(call.name not in tools for call in calls):
        return "invented_tool"
    if Counter(call.name for call in calls) != Counter(call.name for call in case.calls):
        return "wrong_tools" if calls and case.calls else "unwanted_call" if calls else "no_call"
    if any(check_arguments(tools[call.name], call.values())[1] for call in calls):
        return "invalid_arguments"
    wanted, given = _without(case.calls, calls, tools), _without(calls, case.calls, tools)
    if not wanted:
        return "exact"
    if equivalent is None:
        return "wrong_arguments"
    fits = [[a.name == b.name and await equivalent(case, a, b) for b in given] for a in wanted]
    return "semantic" if _can_pair(fits) else "wrong_arguments"


def _is_malformed(completion: Completion, tools: Sequence[ToolSpec]) -> bool:
    """A call that a model of the user's own left as text must not pass for making no call."""
    message = completion.message
    try:
        for call in message.calls:
            call.values()
    except ValueError:
        return True
    if completion.problem or message.calls:
        return bool(completion.problem)
    read = parse_calls(message.content or "", tools)
    return bool(read.problem or read.message.calls or not read.message.content)


def _without(calls: Sequence[Call], others: Sequence[Call], tools: dict[str, ToolSpec]) -> list[Call]:
    """The calls that are left when each of the others cancels one equal call."""
    spare = Counter(_identity(call, tools[call.name]) for call in others)
    left = []
    for call in calls:
        identity = _identity(call, tools[call.name])
        spare[identity] -= 1
        if spare[identity] < 0:
            left.append(call)
    return left


def _identity(call: Call, tool: ToolSpec) -> Hashable:
    """An argument that is left out, or null where it cannot be, stands for its default."""
    properties = tool.parameters.get("properties", {})
    defaults = {name: p["default"] for name, p in properties.items() if isinstance(p, dict) and "default" in p}
    return call.name, _frozen(defaults | check_arguments(tool, call.values())[0])


def _frozen(value: Any) -> Hashable:
    """Equal as JSON: 1 is 1.0 and is not true, keys have no order, and an accent may be a character of its own."""
    if isinstance(value, dict):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    return isinstance(value, bool), value


def _can_pair(fits: list[list[bool]]) -> bool:
    from scipy.optimize import linear_sum_assignment

    return all(fits[row][column] for row, column in zip(*linear_sum_assignment(fits, maximize=True), strict=True))
