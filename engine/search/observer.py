"""Follow a search while it runs."""

from engine.core.messages import Message
from engine.core.model import Request, Usage
from engine.core.tree import Node


class Observer:
    """Is told of each step, in this order. A step that ends the search may stop short. This one does nothing."""

    def asking(self, node: Node, request: Request) -> None:
        """The model is asked for a child of `node`."""

    def replied(self, reply: Message, usage: Usage) -> None:
        """The reply's calls are about to run."""

    def added(self, child: Node) -> None:
        """The step is in the tree."""
