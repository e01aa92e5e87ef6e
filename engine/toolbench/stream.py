"""The events of ToolBench's web server, for every method: one JSON object a line, and no newline after the last."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from engine.core.literals import Json
from engine.core.model import Message, Request
from engine.core.tools import ToolSpec
from engine.core.trajectory import Node
from engine.search.expand import Observer
from engine.toolbench.answers import message_json

ROUTE = "/stream"
_RETRIEVAL = "recommendation-1"


def error_event(message: str) -> Json:
    return {"method_name": "error", "error": message}


class StreamEvents(Observer):
    """A step's `on_chain_end` and `on_agent_end` follow its subtree, and so come when the search leaves it."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit = emit
        self._descriptions: dict[str, str] = {}
        self._replies = self._calls = 0
        self._asked: Json = {}
        self._announced: list[Json] = []
        #: For each step that is not closed yet, from the top: its node once it has one, and its closing events.
        self._open: list[tuple[Node | None, list[Json]]] = []

    def retrieving(self) -> None:
        self._send("on_tool_retrieval_start", block_id=_RETRIEVAL)

    def started(self, text: str, method: str, tools: Sequence[ToolSpec]) -> None:
        self._descriptions = {tool.name: tool.description for tool in tools}
        self._send("on_tool_retrieval_end", block_id=_RETRIEVAL, recommendations=[tool.schema() for tool in tools])
        self._send("on_request_start", block_id="start", user_input=text, method=method)

    def asking(self, node: Node, request: Request) -> None:
        self._close(keep=node.path())
        self._replies += 1
        self._asked, self._announced = {"block_id": f"llm-{self._replies}", "depth": node.depth // 3}, []
        messages = _listed(request.messages)
        self._send("on_chain_start", **self._asked, messages=messages)
        self._send("on_llm_start", **self._asked, messages=messages)
        self._open.append((None, [{"method_name": "on_chain_end", **self._asked}]))

    def replied(self, child: Node) -> None:
        reply = child.reply
        assert reply
        self._send("on_llm_end", **self._asked, response=_listed([reply])[0])
        self._asked = self._asked | {"block_id": None}
        for call in reply.calls:
            self._calls += 1
            block = self._asked | {"block_id": f"tool-{self._calls}"}
            about = self._descriptions.get(call.name, "")
            self._send("on_agent_action", **block, action=call.name, action_input=call.arguments)
            self._send("on_tool_start", **block, tool_name=call.name, tool_description=about, tool_input=call.arguments)
            self._announced.append(block)
            self._open[-1][1].append({"method_name": "on_agent_end", **block})

    def added(self, child: Node) -> None:
        if self._asked["block_id"]:
            self._send("on_llm_end", **self._asked, response=_listed([Message("assistant", "")])[0])
        # A call that follows Finish is never run.
        results = [(result.text, int(result.code)) for result in child.results]
        for index, block in enumerate(self._announced):
            output, status = results[index] if index < len(results) else ("", None)
            self._send("on_tool_end", **block, output=output, status=status)
        self._open[-1] = child, self._open[-1][1]

    def ended(self, answer: Node | None, stop: str | None) -> None:
        """Without an answer, `output` and `chain` are empty. `stop` says why; ToolBench's event lacks it."""
        self._close(keep=())
        output = answer.finish.arguments if answer else ""
        chain = _listed(answer.history()[:-1]) if answer else []
        event = {"method_name": "on_request_end", "block_id": "end", "output": output, "chain": chain, "stop": stop}
        self._emit(json.dumps(event))

    def _close(self, keep: Sequence[Node]) -> None:
        while self._open and self._open[-1][0] not in keep:
            for event in self._open.pop()[1]:
                self._send(**event)

    def _send(self, method_name: str, **fields: Any) -> None:
        self._emit(json.dumps({"method_name": method_name, **fields}) + "\n")


def _listed(messages: Sequence[Message]) -> list[Json]:
    parallel = any(len(message.calls) > 1 for message in messages)
    return [message_json(message, parallel) for message in messages]
