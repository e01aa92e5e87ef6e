"""Write solutions as `messages` with `tools`, for trainers that apply the model's chat template themselves."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from engine.core.literals import Json
from engine.core.model import Message, Request
from engine.core.tools import ToolSpec
from engine.data.examples import Item, Steps, numbered, offered
from engine.data.solutions import Dropped, Remark, Solution, Turn
from engine.formats.native import Habits

#: Chat templates take a call's arguments as an object.
_turn = Habits(reasoning_key="reasoning_content").turn
_UNWEIGHTED = "a given reply has weight 0, which TRL ignores; --layout steps keeps it out of TRL's loss"


def columns(layout: str, kind: str) -> tuple[str, ...]:
    if kind == "pairs":
        return "prompt", "chosen", "rejected", "tools"
    return ("messages", "tools") if layout == "messages" else ("prompt", "completion", "tools")


class Exports(Steps):
    def whole(self, solution: Solution) -> Iterator[Item]:
        """The conversation as one record. A trainer learns every reply in it, so an invalid one cannot stay.

        A call that was turned away did nothing, and goes with its error. Any other may have given a result that later
        replies rest on, so the conversation ends before it.
        """
        steps = {len(turn.history): (place, turn) for place, turn in numbered(solution)}
        yield from solution.left_out
        if not steps:
            return
        last = solution.turns[-1]
        messages: list[Message | None] = [*last.history, self._pack.written(last.reply)]
        for index, (place, turn) in steps.items():
            if index >= len(messages):
                yield Dropped(place, "the reply rests on an invalid call; --layout steps keeps it")
            elif reason := self._unfit(turn.reply, offered(solution, turn)):
                yield Dropped(place, reason)
                self._remove(messages, turn, offered(solution, turn))
        end = max((index + 1 for index in steps if index < len(messages) and messages[index]), default=0)
        kept = [(message, index in steps) for index, message in enumerate(messages[:end]) if message]
        if not kept:
            return
        lead = int(kept[0][0].role == "system")
        kept[lead:lead] = [(message, False) for example in self._shown for message in example]
        turns = [_turn(m) | ({"weight": 0} if m.role == "assistant" and not learned else {}) for m, learned in kept]
        yield {"messages": turns, "tools": [tool.wrapped() for tool in solution.tools]}
        yield from (Remark(solution.place, _UNWEIGHTED) for turn in turns if "weight" in turn)

    def _remove(self, messages: list[Message | None], turn: Turn, tools: Sequence[ToolSpec]) -> None:
        index, calls = len(turn.history), turn.reply.calls
        invalid = {place for place, call in enumerate(calls) if self._unfit(replace(turn.reply, calls=(call,)), tools)}
        if calls and not (invalid and invalid <= turn.refused):
            del messages[index:]
            return
        valid = tuple(call for place, call in enumerate(calls) if place not in invalid)
        messages[index] = replace(turn.reply, calls=valid) if valid else None
        # A malformed reply has no call, and is followed by a note that says so.
        for after in (index + 1 + place for place in invalid or {0}):
            messages[after : after + 1] = [None]

    def _unwritable(self, reply: Message, tools: Sequence[ToolSpec]) -> str | None:
        try:
            for call in reply.calls:
                call.values()
        except ValueError:
            return "the arguments are not a JSON object"
        return None

    def _write(self, place: str, solution: Solution, request: Request, *replies: Message) -> Iterator[Item]:
        names = ("completion",) if len(replies) == 1 else ("chosen", "rejected")
        record: Json = {"prompt": list(map(_turn, request.turns()))}
        for name, reply in zip(names, replies, strict=True):
            # A failed step has lost its id, and some chat templates insist on one.
            calls = (replace(call, id=call.id or f"fail{number:05}") for number, call in enumerate(reply.calls, 1))
            record[name] = [_turn(replace(reply, calls=tuple(calls)))]
        yield record | {"tools": [tool.wrapped() for tool in request.tools]}
