"""A search as the flat list of steps that the tree view draws, kept up to date while it runs."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Literal

from pydantic import BaseModel, Field

from engine.core.messages import Message
from engine.core.model import Request, Usage
from engine.core.tools import Code
from engine.core.tree import Node
from engine.search.observer import Observer
from engine.web.agent import Offer, Result

VERSION = 1


class Step(BaseModel):
    """One call, or a reply without one. A reply's thought, tokens and model time are on its first step."""

    id: int = Field(description="Its place in the list")
    parent: int | None = Field(description="An earlier step, or null below the question")
    state: Literal["thinking", "calling", "done"] = "thinking"
    reasoning: str | None = None
    thought: str | None = None
    name: str | None = None
    arguments: str | None = Field(None, description="As the model wrote them")
    observation: str | None = None
    code: int | None = Field(None, description="An answer file's observation_code")
    simulated: bool = False
    pruned: bool = Field(False, description="The path ends here without an answer")
    chosen: bool = Field(False, description="On the path to the answer")
    model_seconds: float | None = None
    tool_seconds: float | None = Field(None, description="For all the calls of the reply")
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None


class OfferedTool(BaseModel):
    name: str
    description: str
    parameters: dict[str, Any]
    score: float | None = Field(description="The retriever's, or null for a tool that is always offered")


class Tree(BaseModel):
    version: int = VERSION
    text: str
    method: str
    answer: str | None
    stop: str = Field(description="answer, exhausted, committed, or the budget that ran out")
    seconds: float
    counts: dict[str, int]
    tools: list[OfferedTool]
    steps: list[Step]


def offered_tools(offer: Offer) -> list[OfferedTool]:
    return [OfferedTool(**b.spec.schema(), score=offer.scores.get(b.spec.name)) for b in offer.task.bindings]


class Steps(Observer):
    """`changed` gets a step each time that it is new or has changed. `depth` is the search's limit."""

    def __init__(self, depth: int, changed: Callable[[Step], None] = lambda step: None) -> None:
        self._depth = depth
        self._changed = changed
        self._steps: list[Step] = []
        self._own: dict[Node, list[Step]] = {}
        self._since = 0.0

    def asking(self, node: Node, request: Request) -> None:
        self._lap()
        self._changed(self._append(self._own[node][-1].id if node.parent else None))

    def replied(self, reply: Message, usage: Usage) -> None:
        step = self._steps[-1]
        step.reasoning, step.thought, step.model_seconds = reply.reasoning, reply.content, self._lap()
        step.prompt_tokens, step.cached_tokens, step.completion_tokens = usage.prompt, usage.cached, usage.completion
        if reply.calls:
            step.state, step.name, step.arguments = "calling", reply.calls[0].name, reply.calls[0].arguments
            self._changed(step)

    def added(self, child: Node) -> None:
        assert child.reply
        own = self._own[child] = [self._steps[-1]]
        while len(own) < len(child.results):
            own.append(self._append(own[-1].id))
        for step, call in zip(own, child.reply.calls, strict=False):
            step.name, step.arguments = call.name, call.arguments
        for step, result in zip(own, child.results or [child.fault], strict=True):
            step.state = "done"
            if result:
                step.observation, step.code, step.simulated = result.text, int(result.code), result.simulated
        own[0].tool_seconds = self._lap() if child.results else None
        own[-1].pruned = child.pruned or (child.code != Code.ANSWER and child.depth >= self._depth)
        for step in own:
            self._changed(step)

    def tree(self, offer: Offer, result: Result) -> Tree:
        """A step that the search's end cut short is left out."""
        for node in result.outcome.answer.path()[1:] if result.outcome.answer else ():
            for step in self._own[node]:
                step.chosen = True
        return Tree(
            text=offer.task.query,
            method=offer.method,
            answer=result.answer,
            stop=result.outcome.stop,
            seconds=round(result.seconds, 4),
            counts=asdict(result.counts),
            tools=offered_tools(offer),
            steps=[step for step in self._steps if step.state == "done"],
        )

    def _append(self, parent: int | None) -> Step:
        self._steps.append(Step(id=len(self._steps), parent=parent))
        return self._steps[-1]

    def _lap(self) -> float:
        before, self._since = self._since, time.monotonic()
        return round(self._since - before, 4)
