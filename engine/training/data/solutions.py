"""A path from a query to its end, as steps to learn from; and what makes a step unfit for that."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from engine.core.finish import finish
from engine.core.messages import Call, Message
from engine.core.tools import FINISH, Code, ToolSpec


@dataclass(frozen=True, slots=True)
class Dropped:
    """A row, a pair or a whole tree that is left out. `reason` is one of a few texts, and `detail` may add to it."""

    place: str
    reason: str
    detail: str = ""
    tree: bool = False


@dataclass(frozen=True, slots=True)
class Turn:
    """A reply, after its `history` and the `hint` that the search added for this reply alone."""

    history: tuple[Message, ...]
    reply: Message
    hint: Message | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Solution:
    """`passed` is a scorer's or a judge's word, where there is one. `file` is the answer file, if it came from one."""

    place: str
    query_id: str
    query: str
    tools: tuple[ToolSpec, ...]
    turns: tuple[Turn, ...]
    passed: bool | None
    file: dict[str, Any] | None = None

    @property
    def answered(self) -> bool:
        last = self.turns[-1].reply.calls if self.turns else ()
        return bool(last) and last[-1].name == FINISH and finish(last[-1], salvage=True).code == Code.ANSWER


def as_searched(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Number the calls as a search does, and join a reply of thought alone to the reply that follows it."""
    joined: list[Message] = []
    unanswered: list[Call] = []
    count = 0
    for message in messages:
        if message.role == "tool":
            message = replace(message, answers=unanswered.pop(0))
        elif message.role == "assistant":
            unanswered = [replace(call, id=f"call{count + i:05}") for i, call in enumerate(message.calls, 1)]
            count += len(unanswered)
            thought = joined.pop().content if joined and joined[-1].role == "assistant" else None
            content = "\n".join(filter(None, (thought, message.content))) or None
            message = replace(message, content=content, calls=tuple(unanswered))
        joined.append(message)
    return tuple(joined)
