"""Fill a recording from StableToolBench's cache folder, and from the observations in answer files."""

import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

from engine.core.errors import InputError, one_line
from engine.core.files import read_records
from engine.core.literals import read_literal
from engine.core.messages import Call
from engine.core.tools import FINISH, Code, Observation
from engine.toolbench.replies import observe
from engine.toolbench.schemas import SOURCE
from engine.tools.recording.replies import reply_in
from engine.tools.recording.store import Key, Recording

ADDED, KNOWN, PASSING, UNREADABLE, OTHER = (
    "replies added",
    "already there",
    "failures left out",
    "calls with unreadable arguments left out",
    "empty or other JSON files passed over",
)
_WRITERS = 16
_LASTING = (Code.OK, Code.TOOL_ERROR)
# These come with the code of a success, and say that the service failed, not what the API replies.
_SERVICE_FAULTS = ("Function executing", "Failed to generate fake response")

#: A reply, or the reason why there is none to keep.
Found = tuple[Key, Observation] | str


def import_replies(paths: Iterable[str], recording: Recording) -> Counter[str]:
    """Each path is a file or a folder of them. A call keeps its first reply, so importing again adds nothing."""
    counts: Counter[str] = Counter()
    seen: set[str] = set()
    writes: deque[Future[bool]] = deque()

    def settle(leave: int) -> None:
        while len(writes) > leave:
            counts[ADDED if writes.popleft().result() else KNOWN] += 1

    with ThreadPoolExecutor(_WRITERS) as pool:
        for found in (found for path in paths for found in _replies_under(path)):
            if isinstance(found, str) or found[0].call in seen:
                counts[found if isinstance(found, str) else KNOWN] += 1
                continue
            if not seen:
                recording.open(create=True)
            seen.add(found[0].call)
            writes.append(pool.submit(recording.add, *found))
            settle(4 * _WRITERS)
        settle(0)
    recording.open(create=True)
    return counts


def _replies_under(location: str) -> Iterator[Found]:
    root = Path(os.path.abspath(location))
    files = sorted(root.rglob("*.json")) if root.is_dir() else [root]
    understood = False
    for path in (path for path in files if not path.name.startswith("._")):
        records = list(read_records(path))
        content = records[0] if len(records) == 1 and isinstance(records[0], dict) else None
        suffix = f"_for_{path.parent.parent.name}"
        if content and "answer_generation" in content:
            yield from _answer(content, path)
        elif records and path.parent.name.endswith(suffix):
            if content is None:
                raise InputError(f"{path}: expected one object, of arguments and their replies")
            address = (path.parent.parent.name, path.parent.name.removesuffix(suffix), path.stem)
            yield from (_cached(address, text, reply, path) for text, reply in content.items())
        else:
            yield OTHER
            continue
        understood = True
    if not understood:
        raise InputError(
            f"{location}: found no answer file, and no cache of <Category>/<tool>_for_<Category>/<api>.json"
        )


def _cached(address: tuple[str, ...], text: str, reply: Any, path: Path) -> Found:
    """A key is the text of a Python dict. A reply may be stored as JSON text."""
    reply = reply_in(reply) if isinstance(reply, str) else reply
    if not isinstance(reply, dict) or not reply.keys() & {"error", "response"}:
        raise InputError(f"{path}: the reply to {text[:80]!r} is not an object with `error` and `response`")
    try:
        arguments = read_literal(text or "{}")
    except ValueError:
        return UNREADABLE
    if not isinstance(arguments, dict):
        return UNREADABLE
    return (Key(SOURCE, address, arguments), observe(reply, compat=False)) if _lasts(reply) else PASSING


def _lasts(reply: dict[str, Any]) -> bool:
    return observe(reply, compat=False).code in _LASTING and not str(reply.get("error")).startswith(_SERVICE_FAULTS)


def _answer(answer: dict[str, Any], path: Path) -> Iterator[Found]:
    """An answer file names functions, not categories, so its replies are filed by the function's name."""
    try:
        for action, node in _calls(answer):
            if action["description"] == FINISH or "observation" not in node:
                continue
            text, code = str(node["observation"]), int(node.get("observation_code") or 0)
            # An observation that was cut short is no JSON, but it begins with its error.
            reply = reply_in(text) or {"error": text.removeprefix('{"error": "') if text.startswith('{"e') else ""}
            if code not in _LASTING or not _lasts(reply):
                yield PASSING
                continue
            try:
                key = Key(SOURCE, (), Call("", node["description"]).values()).by_name(action["description"])
            except ValueError:
                yield UNREADABLE
            else:
                yield key, Observation(text, Code(code), simulated=node.get("simulated") is True)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{path}: not a ToolBench answer file ({one_line(error)})") from None


def _calls(answer: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each Action node with its Action Input, in the order of the search."""
    pending = [] if "trys" in answer else [answer["tree"]["tree"]]
    while pending:
        node = pending.pop()
        pending += reversed(node["children"])
        yield from ((node, child) for child in node["children"] if node["node_type"] == "Action")
    for attempt in answer.get("trys", ()):
        yield from (pair for pair in pairwise(attempt["chain"]) if pair[0]["node_type"] == "Action")
