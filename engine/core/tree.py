"""The search tree. A node holds one reply and its results; a history is a walk over parent links."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from engine.core.messages import Message
from engine.core.tools import Change, Code, Observation


@dataclass(eq=False, slots=True)
class Node:
    """`messages` are this node's share of the history, and `results` has one entry for each call.

    `hint` asked for a reply unlike the siblings'; no later request sees it. `fault` is why a reply without
    calls was of no use. `depth` counts a thought as one level and a call as two, as ToolBench does.
    `changes` are the calls that were more than reads.
    """

    parent: "Node | None" = None
    messages: tuple[Message, ...] = ()
    reply: Message | None = None
    results: tuple[Observation, ...] = ()
    changes: tuple[Change, ...] = ()
    hint: Message | None = None
    fault: Observation | None = None
    children: list["Node"] = field(default_factory=list)
    depth: int = 0
    visit: int = 0
    pruned: bool = False
    score: float | None = None

    @property
    def code(self) -> Code | None:
        """How the step ended."""
        last = self.results[-1] if self.results else self.fault
        return last.code if last else None

    def path(self) -> list["Node"]:
        """The nodes from the root to this one."""
        nodes = [self]
        while nodes[-1].parent:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]

    def address(self) -> tuple[int, ...]:
        return tuple(node.parent.children.index(node) for node in self.path() if node.parent)

    def history(self) -> tuple[Message, ...]:
        return tuple(message for node in self.path() for message in node.messages)

    def state(self) -> tuple[Change, ...]:
        """All that was changed on the way to here."""
        return tuple(change for node in self.path() for change in node.changes)

    def walk(self) -> Iterator["Node"]:
        """This node and all below it, parents first."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.children))
