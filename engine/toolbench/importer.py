"""Import ToolBench's answer files as trajectories. Release 0.1.0 stored its trees in that form too.

The file's tree does not say where a reply ends. Its `train_messages` do, for the one path that they cover. Elsewhere
a thought joins the call below it, and each further call counts as a reply of its own.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from engine.core.calls import finish
from engine.core.errors import expecting
from engine.core.files import read_object
from engine.core.literals import Json
from engine.core.model import Call, Message, Request
from engine.core.tools import FINISH, Code, Observation, ToolSpec
from engine.core.trajectory import Node, Trajectory, messages_of
from engine.models.remote.replies import read_message
from engine.toolbench.answers import TOOLS, histories

_ENDS = {Code.ANSWER: "answer", Code.GAVE_UP: "gave_up"}


def import_answer(file: Json, query_id: str = "", method: str = "") -> Trajectory:
    """Raises what walking JSON of another shape raises; see `expecting`."""
    generation, root = file["answer_generation"], Node()
    if not isinstance(generation["query"], str) or not isinstance(generation["final_answer"] or "", str):
        raise ValueError("query and final_answer must be text")
    tops = list(file["tree"]["tree"].get("children", ())) if "tree" in file else []
    for attempt in file.get("trys", ()):
        children: list[Json] = []
        for entry in reversed(attempt["chain"]):
            children = [{**entry, "children": children}]
        tops += children
    _grow(root, tops, ranked=bool(file.get("forward_args", {}).get("with_filter")))
    chosen = _graft(root, generation["train_messages"]) if generation["valid_data"] else None
    for node in root.walk():
        if node.reply and not node.messages:
            _join_thought(node)
    calls = [pair for node in root.walk() for pair in node.calls]
    counts = {
        "model_calls": generation.get("query_count"),
        "tokens": generation.get("total_tokens"),
        "invented_calls": sum(result.code == Code.UNKNOWN_TOOL for _, result in calls),
        "malformed": sum(not call.values_or_empty() and call.arguments.strip("{} \n") != "" for call, _ in calls),
    }
    return Trajectory(
        query_id=query_id,
        query=generation["query"],
        method=method,
        tools=import_tools(generation["function"] or ()),
        sources=file.get(TOOLS, {}),
        nodes=list(root.walk()),
        chosen=chosen,
        counts={name: int(count) for name, count in counts.items() if count is not None},
    )


def import_tools(entries: Iterable[Json]) -> tuple[ToolSpec, ...]:
    functions = [entry.get("function", entry) for entry in entries]
    if not all(function["name"] for function in functions):
        raise ValueError("a tool has no name")
    return tuple(ToolSpec(str(f["name"]), f.get("description") or "", f.get("parameters") or {}) for f in functions)


def _grow(root: Node, tops: list[Json], *, ranked: bool) -> None:
    """Each thought and each call becomes a node. A ranked search has leaves that it never visited."""
    stack = [(entry, root) for entry in reversed(tops)]
    while stack:
        entry, parent = stack.pop()
        reply = Message("assistant", str(entry["description"]), reasoning=entry.get("reasoning"))
        if entry["node_type"] == "Action":
            entry = entry["children"][0]
            reply = replace(reply, content=None, calls=(Call(str(reply.content), str(entry["description"])),))
        seen, code = entry.get("observation"), Code(int(entry.get("observation_code") or 0))
        result = Observation("" if seen is None else str(seen), code, simulated=entry.get("simulated") is True)
        node = (
            Node(reply=reply, results=(result,)) if reply.calls else Node(reply=reply, fault=result if code else None)
        )
        if not entry.get("children"):
            node.end = _ENDS.get(code, "left" if ranked and code == Code.OK else "pruned")
        parent.adopt(node)
        stack += [(child, node) for child in reversed(entry.get("children", ()))]


def _join_thought(node: Node) -> None:
    """A thought with nothing but one call below it was most likely part of that call's reply."""
    below = node.children[0] if len(node.children) == 1 and not (node.results or node.fault) else None
    if node.reply and below and below.reply and below.results:
        node.reply, node.results = replace(node.reply, calls=below.reply.calls), below.results
        node.children, node.end, node.depth = below.children, below.end, below.depth
        for child in node.children:
            child.parent = node
    node.messages = messages_of(node, "finish", compat=False)


def _graft(root: Node, recorded: list[list[Json]]) -> Node:
    """Put the recorded conversation in the place of the same path in the tree, and return its end."""
    hints: dict[int, Message] = {}
    for history in recorded:
        messages = read_history(history)
        if messages[0].role not in ("system", "user"):
            raise ValueError("a history must begin with the system text or the query")
        marked = [place for place, entry in enumerate(history) if entry.get("valid") is False]
        hints |= {sum(each.role == "assistant" for each in messages[:place]): messages[place] for place in marked}
    kept = read_history([entry for entry in recorded[-1] if entry.get("valid") is not False])
    starts = [place for place, message in enumerate(kept) if message.role == "assistant"]
    made = [call.arguments for message in kept for call in message.calls]
    ends = [n for n in root.walk() if not n.children and [c.arguments for s in n.path() for c, _ in s.calls] == made]
    old, parent = ends[-1].path()[1:] if ends else [], root
    root.messages = tuple(kept[: starts[0]])
    for number, (start, stop) in enumerate(pairwise([*starts, len(kept)])):
        node = Node(reply=kept[start], messages=tuple(kept[start:stop]), hint=hints.get(number))
        _take_place(node, parent, old)
        parent = node
    return parent


def _take_place(node: Node, parent: Node, old: list[Node]) -> None:
    """The reply takes over the first nodes of the `old` path, which hold its calls, and whatever is below them."""
    assert node.reply
    taken: list[Node] = []
    while old and (sum(len(each.results) for each in taken) < len(node.reply.calls) or not (taken or old[0].results)):
        taken.append(old.pop(0))
    parent.adopt(node)
    node.children = [child for each in taken for child in each.children if child not in taken] if taken else old[:1]
    for first in (taken or old)[:1]:
        parent.children[parent.children.index(first)] = parent.children.pop()
    if taken:
        node.fault, node.end = taken[-1].fault, taken[-1].end
    for child in node.children:
        child.parent = node
    pairs = [pair for each in taken for pair in each.calls]
    shown = [message.content or "" for message in node.messages if message.answers]
    for call in node.reply.calls[len(pairs) :]:
        text = shown[len(pairs)] if len(pairs) < len(shown) else ""
        pairs.append(
            (call, finish(call, salvage=not call.values_or_empty()) if call.name == FINISH else Observation(text))
        )
    node.reply = replace(node.reply, calls=tuple(call for call, _ in pairs))
    node.results = tuple(result for _, result in pairs)


def read_history(history: list[dict[str, Any]]) -> list[Message]:
    """Results pair with calls by their order, since stored call ids may repeat."""
    messages: list[Message] = []
    unanswered = []
    for entry in history:
        if entry["role"] == "assistant":
            message = read_message(entry, {})
            unanswered = [replace(c, id=f"c{len(messages):05}{i:03}") for i, c in enumerate(message.calls)]
            messages.append(replace(message, calls=tuple(unanswered)))
        elif entry["role"] in ("function", "tool"):
            messages.append(Message("tool", str(entry["content"]), answers=unanswered.pop(0)))
        elif entry["role"] in ("system", "user"):
            messages.append(Message(entry["role"], str(entry["content"])))
        else:
            raise ValueError(f"unknown role {entry['role']!r}")
    if len(messages) < 2 or all(message.role != "user" for message in messages):
        raise ValueError("a history has no query")
    return messages


def read_steps(path: str, *, compat: bool = False) -> list[tuple[Request, Message]]:
    """The request and the reply of each step on an answer file's path.

    With `compat`, text that came with a call is dropped, as ToolBench's preprocessing drops it.
    """
    with expecting(path, "a ToolBench answer file"):
        tree = import_answer(read_object(path))
    recorded = histories(tree.chosen) if tree.chosen else ()
    shown = ([replace(m, content=None) if compat and m.calls else m for m in history] for history in recorded)
    return [(Request(tuple(before), tree.tools), reply) for *before, reply in shown]
