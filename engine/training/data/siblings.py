"""Find, for each step of a good path, the replies from the same point that led to failure."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from engine.core.messages import Call, Message, assistant
from engine.core.tools import Code, unwrapped
from engine.search.expand import INVENTED_NAME
from engine.toolbench.trees import read_tree


class Branches:
    """An answer file's tree. In one that is `wrong`, a branch has failed even if it ends in an answer."""

    def __init__(self, file: dict[str, Any], *, wrong: bool) -> None:
        self._entries = read_tree(file)
        self._wrong = wrong
        self._ranked = bool(file.get("forward_args", {}).get("with_filter"))
        self._children: dict[int | None, list[int]] = defaultdict(list)
        self._answers: set[int | None] = set()
        for index, entry in enumerate(self._entries):
            self._children[entry.parent].append(index)
        for index, entry in reversed(list(enumerate(self._entries))):
            if entry.code == Code.ANSWER or index in self._answers:
                self._answers |= {index, entry.parent}

    def failed_after(self, history: tuple[Message, ...]) -> Iterator[Message]:
        """Each holds one call: the file does not say where a reply of several ends."""
        points: list[int | None] = [None]
        for result in (message for message in history if message.answers):
            points = [index for point in points for index, _ in self._next(point) if self._gave(index, result)]
        for point in points:
            yield from (reply for index, reply in self._next(point) if self._failed(index))

    def _next(self, point: int | None, thoughts: tuple[str, ...] = ()) -> Iterator[tuple[int, Message]]:
        """The calls that follow a point, each with the thoughts before it. A malformed reply is no thought."""
        for index in self._children[point]:
            entry = self._entries[index]
            if entry.name is not None:
                yield index, assistant("\n".join(filter(None, thoughts)) or None, Call(entry.name, entry.text))
            else:
                yield from self._next(index, () if entry.code else (*thoughts, entry.text))

    def _gave(self, index: int, result: Message) -> bool:
        entry, call = self._entries[index], result.answers
        assert call
        made = Call(call.name if call.name == INVENTED_NAME else str(entry.name), entry.text)
        return same_call(made, call) and result.content in (entry.observation, unwrapped(entry.observation or ""))

    def _failed(self, index: int) -> bool:
        """A ranked search makes replies that it never visits. Those have not failed."""
        untried = self._ranked and not self._children[index] and self._entries[index].code == Code.OK
        return not untried and (self._wrong or index not in self._answers)


def same_call(one: Call, other: Call) -> bool:
    try:
        return one.name == other.name and one.values() == other.values()
    except ValueError:
        return (one.name, one.arguments) == (other.name, other.arguments)
