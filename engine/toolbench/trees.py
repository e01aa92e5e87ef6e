"""Read an answer file's tree, or its attempts, as one flat list."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Entry:
    """A thought, whose `name` is None, or a call with its arguments as `text`. `parent` is an earlier index."""

    parent: int | None
    name: str | None
    text: str
    observation: str | None = None
    code: int | None = None
    simulated: bool = False


def read_tree(answer: Json) -> list[Entry]:
    """Parents come first, and siblings in the order in which they were made."""
    tops = list(answer["tree"]["tree"].get("children", ())) if "tree" in answer else []
    for attempt in answer.get("trys", ()):
        children: list[Json] = []
        for node in reversed(attempt["chain"]):
            children = [{**node, "children": children}]
        tops += children
    entries: list[Entry] = []
    stack: list[tuple[Json, int | None, str | None]] = [(node, None, None) for node in reversed(tops)]
    while stack:
        node, parent, name = stack.pop()
        if node["node_type"] == "Action":
            name = str(node["description"])
        else:
            seen = None if node.get("observation") is None else str(node["observation"])
            code, simulated = node.get("observation_code"), node.get("simulated") is True
            entries.append(Entry(parent, name, str(node["description"]), seen, code, simulated))
            parent, name = len(entries) - 1, None
        stack += [(child, parent, name) for child in reversed(node.get("children", ()))]
    return entries


def path_to(entries: list[Entry], end: int | None) -> list[int]:
    path = []
    while end is not None:
        path.append(end)
        end = entries[end].parent
    return path[::-1]


def deepest(entries: list[Entry]) -> int | None:
    """The end of the longest path, and of several the first."""
    depths: list[int] = []
    for entry in entries:
        depths.append(1 if entry.parent is None else depths[entry.parent] + 1)
    return depths.index(max(depths)) if depths else None
